"""The `agent-trace` command."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import click

from agent_trace import text
from agent_trace.analysis.comparison import Comparison, RunSet
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.dataset import Dataset
from agent_trace.analysis.diff import Diff
from agent_trace.analysis.replay import fixture
from agent_trace.analysis.runs import Run
from agent_trace.analysis.selection import Selection, worst_first
from agent_trace.analysis.totals import Totals
from agent_trace.analysis.tree import Tree
from agent_trace.nodes import Node
from agent_trace.pages import detail, transcripts
from agent_trace.pages.blocks import Block
from agent_trace.reports import comparisons, documents, markdown, plain
from agent_trace.sources.files import TRACE_FILE
from agent_trace.sources.loader import DEFAULT_DIRECTORY, Loader
from agent_trace.sources.store import Store, newest_ids
from agent_trace.spans import Kind, Trace, ViewerError


class _Trouble(click.ClickException):
    exit_code = 2  # 1 is for the verdicts of `diff` and `compare`


class _Commands(click.Group):
    """Runs `view` unless the first argument names another command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, "-h", "--help", "--version")
        return super().parse_args(ctx, args if named else ["view", *args])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (ViewerError, OSError) as error:
            raise _Trouble(text.printable(str(error))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="spanwise")
def main() -> None:
    """Find out why an agent run was wrong, slow or expensive.

    \b
    agent-trace [PATH ...]      open files, directories or - (default: .traces)
    agent-trace --listen [PORT] also receive OTLP, over HTTP and gRPC
    agent-trace --jaeger URL    read from Jaeger's query API
    """


def _source_options(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option(
            "--limit", type=click.IntRange(1), default=200, show_default=True, help="Traces per Jaeger service."
        ),
        click.option("--jaeger", metavar="URL", help="Read from Jaeger's query API."),
        click.argument("paths", nargs=-1, metavar="[PATH]..."),
    ):
        command = decorate(command)
    return command


_trace_option = click.option("--trace", metavar="ID", help="One trace: the start of its id, or 'last'.")
_where_option = click.option(
    "--where", metavar="FILTER", multiple=True, help="Only the traces that pass, such as 'status:error since:1h'."
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _loader(paths: Sequence[str], jaeger: str | None = None, limit: int = 0, trace: str | None = None) -> Loader:
    loader = Loader(paths or ([] if jaeger else [DEFAULT_DIRECTORY]))
    if jaeger:
        from agent_trace.sources.jaeger import JaegerSource

        loader.sources.append(JaegerSource(jaeger, loader.store, limit, trace))
    return loader


def _load(loader: Loader) -> Store:
    store = loader.load()

    @click.get_current_context().call_on_close
    def warn() -> None:
        for warning in store.final_warnings:
            click.echo(text.printable(f"Warning: {warning}"), err=True)

    return store


class _Chosen:
    """The traces that the common options ask for, oldest first."""

    def __init__(self, trace: str | None, where: Sequence[str], **source: Any) -> None:
        self._selection = Selection(" ".join(where))
        self.store = _load(_loader(**source, trace=trace))
        self._only_last = (trace or "").lower() == "last"
        self._candidates = self.store.select(None if self._only_last else trace)

    def traces(self) -> Iterator[Trace]:
        found = self._selection.traces(self._candidates, self._only_last)
        if first := next(found, None):
            return chain([first], found)
        click.echo("No trace matches the filter.", err=True)
        return iter(())

    def at_least_one(self) -> list[Trace]:
        if traces := list(self._selection.traces(self._candidates, self._only_last)):
            return traces
        raise ViewerError("no trace matches the filter")

    def brief_trees(self, traces: Iterable[Trace]) -> Iterator[Tree]:
        return map(self._selection.brief_tree, traces)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        sys.stdout.buffer.write(text.printable(line).rstrip(" ").encode() + b"\n")
    sys.stdout.buffer.flush()


def _only(traces: list[Trace], how_to_choose: str = "--trace ID or --trace last") -> Trace:
    if len(traces) > 1:
        raise ViewerError(
            f"found {len(traces)} traces; choose one with {how_to_choose}. The newest: {newest_ids(traces)}"
        )
    return traces[0]


@main.command()
@_source_options
@_trace_option
@_where_option
@click.option(
    "--listen",
    type=click.IntRange(0, 65535),
    is_flag=False,
    flag_value=4318,
    metavar="[PORT]",
    help="Receive OTLP over HTTP on PORT (4318) and over gRPC on the port below. "
    "What arrives is saved in the first directory given, which may be new, or in .traces.",
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--theme", type=click.Choice(["dark", "light"]), default="dark", envvar="AGENT_TRACE_THEME")
@click.pass_context
def view(ctx: click.Context, /, listen: int | None, host: str, theme: str, where: Sequence[str], **source: Any) -> None:
    """Open the viewer and follow new spans (the default command).

    When the output is not a terminal, prints the tree instead; with --listen, only receives.
    """
    if listen is None and not sys.stdout.isatty():
        ctx.invoke(tree, where=where, **source)
        return
    Selection(" ".join(where))  # a bad filter is refused before the screen opens
    with ExitStack() as stack:
        listening = ""
        if listen is not None:
            from agent_trace.sources.receiver import Receiver

            directory = next(filter(_can_receive, source["paths"]), DEFAULT_DIRECTORY)
            source["paths"] = list(dict.fromkeys([*source["paths"], directory]))
            listening = stack.enter_context(Receiver(Path(directory), host, listen, max(listen - 1, 0))).address
            if not sys.stdout.isatty():
                _print([f"Receiving {listening}; saving to {directory}"])
                with suppress(KeyboardInterrupt):
                    threading.Event().wait()
                return
        loader = _loader(**source)
        if source["paths"] and all(map(os.path.isfile, source["paths"])) and not source["jaeger"]:
            loader.load(first_only=True)
        if not sys.stdin.isatty():
            os.dup2(os.open(os.ctermid(), os.O_RDONLY), 0)  # the spans came down the pipe; keys come from here
        from agent_trace.ui.app import ViewerApp

        app = ViewerApp(loader, theme, listening, source["trace"], " ".join(where))
        app.run()
        ctx.exit(app.return_code or 0)


def _can_receive(path: str) -> bool:
    """A directory, or a name that is free for one."""
    is_free = path != "-" and not os.path.lexists(path) and not TRACE_FILE.fullmatch(Path(path).name)
    return is_free or os.path.isdir(path)


@main.command("list")
@_source_options
@_trace_option
@_where_option
@_json_option
@click.option("--sort", metavar="FIGURE", help="Worst first, by duration, tokens, cost, score or score:NAME.")
def list_traces(as_json: bool, sort: str | None, **options: Any) -> None:
    """Print one row for each trace, oldest first.

    With --json, each has the fields of `show --json`, with long texts and lists cut.
    """
    chosen = _Chosen(**options)
    traces = chosen.traces() if sort is None else worst_first(chosen.traces(), sort)
    if as_json:
        _print(documents.array_lines(documents.listed_run_document(Run(trace)) for trace in traces))
    else:
        _print(plain.list_lines(chosen.brief_trees(traces)))


@main.command()
@_source_options
@_trace_option
@_where_option
@_json_option
@click.option("--span", metavar="ID", help="One span: the start of its id, which `tree --ids` prints.")
@click.option("--conversation", is_flag=True, help="Every run of the trace's conversation, as one transcript.")
def show(as_json: bool, span: str | None, conversation: bool, **options: Any) -> None:
    """Print all that was said in one trace, or all of one span."""
    if span is not None and conversation:
        raise click.UsageError("give --span or --conversation, not both")
    chosen = _Chosen(**options)
    traces = chosen.at_least_one()
    # A filter such as `conversation:ID` matches all of its runs.
    is_one_conversation = conversation and len({each.conversation or each for each in traces}) == 1
    trace = traces[0] if is_one_conversation else _only(traces)
    if conversation:
        runs = chosen.store.runs_with(trace)
        as_documents = documents.array_lines(documents.run_document(Run(each)) for each in runs)
        _print(as_documents if as_json else plain.page_lines(transcripts.conversation(runs)))
    elif span is not None:
        conversations = Conversations(Tree(trace))
        node = _span(conversations.tree, span)
        pages = chain(detail.overview(conversations, node), [Block()], detail.attributes(conversations, node))
        _print([text.to_json(documents.span_document(conversations, node))] if as_json else plain.page_lines(pages))
    elif as_json:
        _print([text.to_json(documents.run_document(Run(trace)))])
    else:
        whole = Tree(trace)
        _print(chain(plain.heading_lines(whole), plain.page_lines(transcripts.whole_trace(Conversations(whole)))))


def _span(tree: Tree, wanted: str) -> Node:
    prefix = wanted.lower().removeprefix("0x")
    if prefix in tree.by_id:
        return tree.by_id[prefix]
    found = [node for span_id, node in tree.by_id.items() if span_id.startswith(prefix) and not node.inferred]
    if len(found) != 1:
        problem = f"{len(found)} span ids start" if found else "no span id starts"
        raise ViewerError(f"{problem} with {wanted!r} in trace {tree.trace.trace_id}. `tree --ids` lists them.")
    return found[0]


@main.command()
@_source_options
@_trace_option
@_where_option
@_json_option
@click.option("--messages/--no-messages", default=True, help="Show message spans (the default).")
@click.option("--wrappers", is_flag=True, help="Show frameworks' wrapper spans.")
@click.option("--ids", is_flag=True, help="Show each span's id.")
def tree(as_json: bool, messages: bool, wrappers: bool, ids: bool, **options: Any) -> None:
    """Print each trace's spans and findings."""
    trees = map(Tree, _Chosen(**options).traces())
    if as_json:
        _print(documents.array_lines(map(documents.tree_document, trees)))
        return
    hidden = {kind for kind, shown in ((Kind.MESSAGE, messages), (Kind.WRAPPER, wrappers)) if not shown}
    for number, each in enumerate(trees):
        if number:
            _print([""])
        _print(plain.tree_lines(each, hidden, ids))


@main.command()
@_source_options
@_trace_option
@_where_option
@_json_option
def stats(as_json: bool, **options: Any) -> None:
    """Print totals, and totals by agent, model and tool."""
    chosen = _Chosen(**options)
    totals = Totals(chosen.brief_trees(chosen.traces()))
    unread = chosen.store.unread + chosen.store.missing_spans
    _print(
        [text.to_json(documents.stats_document(totals, chosen.store.skipped_records, unread))]
        if as_json
        else plain.stats_lines(totals)
    )


@main.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@_json_option
def diff(before: str, after: str, as_json: bool) -> None:
    """Compare two traces, each PATH or PATH@ID.

    Exits 0 when they behave alike, 1 when they differ, and 2 on any trouble. Ids and timings do not count.
    """
    stores: dict[str, Store] = {}
    trees = []
    for name in (before, after):
        path, wanted = name, ""
        if "@" in name and not os.path.exists(name):
            path, _, wanted = name.rpartition("@")
        stores[path] = stores.get(path) or _load(_loader([path or DEFAULT_DIRECTORY]))
        trees.append(Tree(_only(stores[path].select(wanted or None), f"{path}@ID or {path}@last")))
    compared = Diff(*trees)
    _print([text.to_json(documents.diff_document(compared))] if as_json else plain.diff_lines(compared))
    sys.exit(1 if compared.differences else 0)


@main.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@_json_option
def compare(before: str, after: str, as_json: bool) -> None:
    """Compare the scores of two sets of runs, such as .evals/v1 and .evals/v2, case by case.

    Exits 1 when B is worse beyond noise. Otherwise exits 2 on any trouble, missing scores included, and else 0.
    """
    compared = Comparison(*(RunSet(path, _load(_loader([path])).select(None)) for path in (before, after)))
    _print([text.to_json(comparisons.document(compared))] if as_json else comparisons.lines(compared))
    if compared.worse:
        sys.exit(1)
    sys.exit(2 if compared.gaps else 0)


@main.command()
@_source_options
@_trace_option
@_where_option
@click.option(
    "--format", "layout", type=click.Choice(["otlp", "markdown", "html", "replay", "dataset"], False), required=True
)
def export(layout: str, **options: Any) -> None:
    """Write traces as OTLP JSON lines, Markdown, one HTML file, a replay fixture, or cases to evaluate."""
    traces = _Chosen(**options).at_least_one()
    if layout == "replay":
        _print([text.to_json(fixture(Tree(_only(traces))))])
    elif layout == "dataset":
        dataset = Dataset(traces)
        _print(text.to_json(case, indent=None) for case in dataset.cases())
        for warning in dataset.warnings:
            click.echo(f"Warning: {warning}", err=True)
    elif layout == "html":
        from agent_trace.reports.html import html_lines

        _print(html_lines(map(Tree, traces)))
    elif layout == "markdown":
        _print(line for each in traces for line in markdown.markdown_lines(Tree(each)))
    else:
        _print(line for each in traces for line in documents.otlp_lines(each))
