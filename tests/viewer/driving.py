"""Running the command and the screen as a user does."""

import asyncio
import json
from contextlib import asynccontextmanager

from click.testing import CliRunner

from agent_trace.cli import main
from agent_trace.sources.loader import Loader
from agent_trace.ui.app import ViewerApp


def run(*arguments, status=0):
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def stats(*arguments):
    return json.loads(run("stats", *arguments, "--json").stdout)


def tree(*arguments):
    (trace,) = json.loads(run("tree", *arguments, "--json").stdout)
    return trace


def listed(*arguments):
    return json.loads(run("list", *arguments, "--json").stdout)


def shown(*arguments):
    return json.loads(run("show", *arguments, "--json").stdout)


def findings(*arguments):
    return {finding["kind"]: finding["summary"] for finding in tree(*arguments)["findings"]}


def replay(*arguments):
    return json.loads(run("export", *arguments, "--format", "replay").stdout)


class Viewer:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def lines(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def selected(self):
        return next((line for line in self.lines if line.startswith("▌")), "")

    def row_of(self, text):
        return next(number for number, line in enumerate(self.lines) if text in line)

    async def until(self, holds):
        for _ in range(1000):
            if holds():
                return
            await asyncio.sleep(0.02)
        raise AssertionError("the screen never got there:\n" + "\n".join(filter(None, map(str.rstrip, self.lines))))

    async def shows(self, *texts, without=()):
        await self.until(lambda: all(t in self.text for t in texts) and not any(t in self.text for t in without))

    async def selects(self, text):
        await self.until(lambda: text in self.selected)

    async def press(self, *keys):
        await self.pilot.press(*keys)


@asynccontextmanager
async def viewing(*paths, size=(120, 60), trace=None, where="", sources=()):
    loader = Loader([str(path) for path in paths])
    loader.sources += sources
    app = ViewerApp(loader, trace=trace, where=where)
    async with app.run_test(size=size, notifications=True) as pilot:
        yield Viewer(pilot)
