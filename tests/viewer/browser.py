"""Chromium, driven through the DevTools protocol over a pipe."""

import fcntl
import itertools
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-pipe --window-size=1400,900"
)


class Tab:
    def __init__(self, commands, replies):
        self._commands, self._replies, self._unread = commands, replies, b""
        self._numbers, self._session = itertools.count(1), {}
        self.events = []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            data = os.read(self._replies, 2**20)
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        number = next(self._numbers)
        os.write(
            self._commands, json.dumps({"id": number, "method": method, "params": params, **self._session}).encode()
        )
        os.write(self._commands, b"\0")
        while (reply := self._receive()).get("id") != number:
            pass
        return reply["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path):
        self.events.clear()
        self.send("Page.navigate", url=path.as_uri())
        while self.evaluate("location.href + document.readyState") != path.as_uri() + "complete":
            pass

    def evaluate(self, expression):
        outcome = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).innerText")

    def click(self, selector, containing=""):
        """With the mouse, so that an element that is covered or out of view is not hit."""
        x, y = self.evaluate(
            f"""(() => {{
                const all = [...document.querySelectorAll({selector!r})];
                const box = all.find((each) => each.textContent.includes({containing!r})).getBoundingClientRect();
                return [box.x + box.width / 2, box.y + box.height / 2];
            }})()"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, key):
        self.send("Input.dispatchKeyEvent", type="keyDown", key=key)


@contextmanager
def chromium(executable):
    (their_commands, commands), (replies, their_replies) = os.pipe(), os.pipe()

    def hand_over_pipes():
        moved = [fcntl.fcntl(each, fcntl.F_DUPFD, 10) for each in (their_commands, their_replies)]
        os.dup2(moved[0], 3)
        os.dup2(moved[1], 4)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        # Chromium does not start as root with its sandbox on.
        command = [executable, *FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        with subprocess.Popen(
            command, preexec_fn=hand_over_pipes, close_fds=False, stderr=subprocess.DEVNULL
        ) as process:
            os.close(their_commands)
            os.close(their_replies)
            try:
                yield Tab(commands, replies)
            finally:
                process.terminate()
                os.close(commands)
                os.close(replies)
