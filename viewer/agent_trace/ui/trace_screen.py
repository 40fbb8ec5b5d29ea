"""One trace: its tree and waterfall, its findings, and the selected span's detail."""

import time
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical
from textual.widgets import Footer, Input

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.findings import Finding, findings
from agent_trace.analysis.search import contains
from agent_trace.analysis.tree import Tree
from agent_trace.dialects import scores
from agent_trace.nodes import Node
from agent_trace.pages.blocks import Line, spread
from agent_trace.pages.detail import PAGES
from agent_trace.pages.spans import STATUS_MARKS, describe_trace, finding_line
from agent_trace.sources.store import Store
from agent_trace.spans import Kind, Trace
from agent_trace.ui import garbage
from agent_trace.ui.base import SEARCH_KEY, TALL, OpenTrace, SearchBox, ViewerScreen
from agent_trace.ui.conversation_screen import ConversationScreen
from agent_trace.ui.span_rows import SpanRows
from agent_trace.ui.totals_screen import TotalsScreen
from agent_trace.ui.widgets import Bar, Pager, Rows

_TABS = [f" {number} {title} " for number, title in enumerate(PAGES, 1)]


def _read(trace: Trace) -> Conversations:
    conversations = Conversations(Tree(trace))
    conversations.prepare()
    tree = conversations.tree
    _ = tree.critical_path, tree.status, tree.usage, tree.agents  # here, so that no key press pays for them
    garbage.freeze_if_large(conversations.tree.span_count, replaces_others=True)
    return conversations


class TraceScreen(ViewerScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "Back"),
        Binding("enter", "enlarge", "Read"),
        Binding("e", "error", "Error"),
        Binding("f", "finding(1)", "Finding"),
        SEARCH_KEY,
        Binding("z", "zoom", "Zoom"),
        Binding("t", "totals", "Totals"),
        Binding("F", "finding(-1)", show=False),
        Binding("n", "match(1)", show=False),
        Binding("N", "match(-1)", show=False),
        Binding("space", "fold", show=False),
        Binding("left,h", "close", show=False),
        Binding("right,l", "open", show=False),
        Binding("minus", "fold_agents", show=False),
        Binding("plus,equals_sign", "unfold_all", show=False),
        Binding("c", "critical_path", show=False),
        Binding("m", "toggle_kind('message')", show=False),
        Binding("w", "toggle_kind('wrapper')", show=False),
        Binding("C", "conversation", show=False),
        Binding("left_square_bracket", "other_run(-1)", show=False),
        Binding("right_square_bracket", "other_run(1)", show=False),
        Binding("o", "follow_link", show=False),
        Binding("y", "copy", show=False),
        Binding("r", "replay", show=False),
        *(Binding(str(page + 1), f"page({page})", show=False) for page in range(len(PAGES))),
    ]

    def __init__(self, store: Store, trace: Trace, at_error: bool = False, at_span: str = "") -> None:
        super().__init__()
        self._store, self._trace, self._first_span = store, trace, at_span
        self._spans: SpanRows | None = None
        self._findings: list[Finding] | None = None
        self._wants_error = at_error
        self._page = 0
        self._figures = ""
        self._last_error = ""
        self._read_at = 0.0
        self._rows = Rows(self._draw_span, self._show_detail, self.action_fold, id="main")
        self._finding_rows = Rows(self._draw_finding, self._go_to_finding, id="findings")
        self._span_pane = Vertical(id="spans")
        self._pager = Pager()
        self._search = SearchBox("Search this trace")

    def compose(self) -> ComposeResult:
        yield Bar(self._draw_title, panel=True)
        with Container(id="panes"):
            with self._span_pane:
                yield Bar(lambda width: [(" ", ""), *self._spans.header(width - 2)] if self._spans else [])
                yield self._rows
                yield Bar(self._draw_findings_rule)
                yield self._finding_rows
            with Vertical(id="detail"):
                yield Bar(self._draw_tabs, self._press_tab, panel=True)
                yield self._pager
        yield self._search
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._finding_rows.can_focus = False
        self._follow()
        self.set_interval(0.25, self._follow)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.focused is not self._search or action in ("focus_next", "focus_previous")

    @property
    def _selected(self) -> Node | None:
        return self._spans.rows[self._rows.cursor] if self._spans and self._spans.rows else None

    def _follow(self) -> None:
        tree = self._spans.conversations.tree if self._spans else None
        ticking = tree and tree.status in ("running", "unfinished") and time.monotonic() - self._read_at > 1
        if (not tree or tree.version != self._trace.version or ticking) and not self.is_busy("tree"):
            self._read_at = time.monotonic()
            self.in_background("tree", partial(_read, self._trace), self._take_tree)

    def _take_tree(self, conversations: Conversations) -> None:
        runs = self._store.runs_with(self._trace)
        place = f"run {runs.index(self._trace) + 1} of {len(runs)}" if len(runs) > 1 and self._trace in runs else ""
        latest = scores.latest(scores.evaluations(self._trace)).values()
        self._figures = text.dotted(describe_trace(conversations.tree), place, " ".join(map(str, latest)))
        if self._spans is None:
            self._spans = SpanRows(conversations, shows_messages=self.app.size.height >= TALL)
            self._rows.show(len(self._spans.rows), 0)
            start = conversations.tree.agents[-1:] or self._spans.rows  # the last agent has the answer
            self._go_to(self._first_span if self._first_span in conversations.tree.by_id else start[0].span.span_id)
        else:
            self._rearrange(lambda spans: setattr(spans, "conversations", conversations))
        if self._search.value and not self.is_busy("search"):
            self._find(jump=False)
        if not self.is_busy("findings"):
            self._look_for_findings(conversations.tree)

    def _look_for_findings(self, tree: Tree) -> None:
        self.in_background("findings", lambda: findings(Conversations(tree)), partial(self._take_findings, tree))

    def _take_findings(self, tree: Tree, found: list[Finding]) -> None:
        cursor = -1 if self._findings is None else self._finding_rows.cursor
        self._findings = found
        self._finding_rows.show(len(found), cursor)
        self._finding_rows.display, self._finding_rows.styles.height = bool(found), len(found)
        self.query(Bar).refresh()
        if self._spans and self._spans.conversations.tree is not tree:
            self._look_for_findings(self._spans.conversations.tree)
        if self._wants_error:
            self._wants_error = False
            self.action_error()

    def _rearrange(self, change: Callable[[SpanRows], object], folds_only: bool = False) -> None:
        """Apply a change to what is shown, keeping the selection on its span."""
        if (spans := self._spans) is None:
            return
        before = self._selected
        change(spans)
        if folds_only:
            spans.refold()
        else:
            spans.rebuild()
        node = spans.conversations.tree.by_id.get(before.span.span_id) if before else None
        self._rows.show(len(spans.rows), spans.nearest_index(node) if node else 0)
        if self._selected is not before:
            self._show_detail(keep_place=self._selected is node)
        self.query(Bar).refresh()

    def _show_detail(self, keep_place: bool = False) -> None:
        if self._spans and (node := self._selected):
            self._pager.show(partial(list(PAGES.values())[self._page], self._spans.conversations, node), keep_place)
            if not keep_place and node.span.span_id in (self._spans.matches or ()):
                self._pager.go_to_match()
        else:
            self._pager.show(tuple)
        self.query(Bar).refresh()

    def _go_to(self, span_id: str) -> None:
        if self._spans and (node := self._spans.conversations.tree.by_id.get(span_id)):
            if self._spans.matches is not None and span_id not in self._spans.matches:
                self._search.action_dismiss()
                self._spans.matches = None
            self._spans.uncover(node)
            self._rows.count = len(self._spans.rows)
            self._rows.select(self._spans.nearest_index(node))
            self._show_detail()

    def _draw_title(self, width: int) -> Line:
        if not self._spans:
            return [(f" Reading {text.plural(len(self._trace.spans), 'span')}…", "muted")]
        tree = self._spans.conversations.tree
        left: Line = [
            (f" {text.one_line(tree.name, 40)}  ", "bold"),
            (f"{STATUS_MARKS[tree.status]} {tree.status}  ", tree.status),
            (self._figures, ""),
        ]
        started = text.clock(tree.start) if width >= 100 else ""
        return spread(left, [(f" {text.dotted(started, self._trace.trace_id[:8])} ", "muted")], width)

    def _draw_span(self, index: int, width: int) -> Line:
        return self._spans.draw(index, width) if self._spans else []

    def _draw_findings_rule(self, width: int) -> Line:
        title = f" {text.plural(len(self._findings), 'finding')} " if self._findings else ""
        return [(title, "muted"), ("─" * (width - len(title)), "faint")]

    def _draw_finding(self, index: int, width: int) -> Line:
        return finding_line((self._findings or [])[index])

    def _draw_tabs(self, width: int) -> Line:
        return [(tab, "accent bold underline" if page == self._page else "muted") for page, tab in enumerate(_TABS)]

    def _press_tab(self, x: int) -> None:
        for page, tab in enumerate(_TABS):
            if 0 <= x < len(tab):
                self.action_page(page)
            x -= len(tab)

    def action_page(self, page: int) -> None:
        self._page = page
        self._show_detail()

    def action_enlarge(self) -> None:
        self._span_pane.display = not self._span_pane.display
        self.set_focus(self._rows if self._span_pane.display else self._pager)

    def action_back(self) -> None:
        if not self._span_pane.display:
            self.action_enlarge()
        elif self._search.value:
            self._search.action_dismiss()
        elif self._spans and self._spans.zoomed:
            self._rearrange(lambda spans: spans.zoomed.pop())
        else:
            self.app.pop_screen()

    def action_zoom(self) -> None:
        if node := self._selected:
            target = node if self._spans and self._spans.outline.has_children(node) else node.agent or node
            self._rearrange(lambda spans: _zoom(spans, target.span.span_id))

    def action_fold(self) -> None:
        if node := self._selected:
            self._rearrange(
                lambda spans: spans.folded.symmetric_difference_update({node.span.span_id}), folds_only=True
            )

    def action_close(self) -> None:
        if self._spans and (node := self._selected):
            if self._spans.outline.has_children(node) and node.span.span_id not in self._spans.folded:
                self.action_fold()
            elif node.parent:
                self._rows.action_move(self._spans.nearest_index(node.parent) - self._rows.cursor)

    def action_open(self) -> None:
        if self._spans and (node := self._selected):
            if node.span.span_id in self._spans.folded:
                self.action_fold()
            elif self._spans.outline.has_children(node):
                self._rows.action_move(1)

    def action_fold_agents(self) -> None:
        """Fold every step inside the outermost agent in view."""

        def fold(spans: SpanRows) -> None:
            depth = spans.outline.depth
            top = next((node for node in spans.outline.nodes if node.kind is Kind.AGENT), None)
            level = depth[top.order] + 1 if top else 1
            parents = (node for node in spans.outline.nodes if node.children and depth[node.order] == level)
            spans.folded = {node.span.span_id for node in parents}

        self._rearrange(fold, folds_only=True)

    def action_unfold_all(self) -> None:
        self._rearrange(lambda spans: spans.folded.clear(), folds_only=True)

    def action_toggle_kind(self, kind: str) -> None:
        self._rearrange(lambda spans: spans.hidden.symmetric_difference_update({Kind(kind)}))

    def action_critical_path(self) -> None:
        self._rearrange(
            lambda spans: setattr(spans, "shows_critical_path", not spans.shows_critical_path), folds_only=True
        )

    def action_finding(self, step: int) -> None:
        if self._findings:
            self._finding_rows.select(max(self._finding_rows.cursor + step, -1) % len(self._findings))
            self._go_to_finding()

    def _go_to_finding(self) -> None:
        self._go_to((self._findings or [])[self._finding_rows.cursor].node.span.span_id)

    def action_error(self) -> None:
        """The root cause first, then each failure in turn."""
        if self._spans is None or self._findings is None:
            self._wants_error = True
            return
        causes = [each.node for each in self._findings if each.kind in ("root_cause", "stuck", "failure")]
        failed = [node for node in self._spans.conversations.tree.nodes if node.span.failed]
        ids = list(dict.fromkeys(node.span.span_id for node in causes + failed))
        if not ids:
            self.say("Nothing failed in this trace.")
            return
        last = self._last_error
        continuing = last in ids and self._selected and self._selected.span.span_id == last
        self._last_error = ids[(ids.index(last) + 1) % len(ids)] if continuing else ids[0]
        self._go_to(self._last_error)

    def action_search(self) -> None:
        self._search.open()

    def on_input_changed(self, _: Input.Changed) -> None:
        self._find(jump=True)

    def _find(self, jump: bool) -> None:
        needle, spans = self._search.value.lower(), list(self._trace.spans.values())

        def search() -> set[str] | None:
            wanted = (span for span in spans if needle == self._search.value.lower())  # ends early once outdated
            return {span.span_id for span in wanted if contains(self._trace, span, needle)} if needle else None

        def show(matches: set[str] | None) -> None:
            def apply(spans: SpanRows) -> None:
                spans.matches, spans.needle, self._pager.needle = matches, needle, needle
                if jump and matches:
                    spans.folded.clear()

            self._rearrange(apply)
            self._pager.refresh()
            if jump and matches and (node := self._selected):
                if node.span.span_id in matches:
                    self._show_detail()
                else:
                    self.action_match(1)
            if needle and len(spans) != len(self._trace.spans):
                self._find(jump=False)

        self.in_background("search", search, show)

    def action_match(self, step: int) -> None:
        if self._spans and (matches := self._spans.matches):
            rows = self._spans.rows
            self._rows.move_to_next(lambda index: rows[index].span.span_id in matches, step)

    def action_copy(self) -> None:
        self.copy_page(self._pager)

    def action_conversation(self) -> None:
        self.app.push_screen(ConversationScreen(self._store, self._trace))

    def action_other_run(self, step: int) -> None:
        runs = self._store.runs_with(self._trace)
        wanted = runs.index(self._trace) + step if self._trace in runs else -1
        if 0 <= wanted < len(runs):
            self.app.switch_screen(TraceScreen(self._store, runs[wanted]))
        else:
            self.say(f"No {'later' if step > 0 else 'earlier'} run of this conversation is loaded.")

    def action_follow_link(self) -> None:
        if self._spans and (node := self._selected):
            conversations = self._spans.conversations
            links = [link for each in (node, *conversations.tree.agents) for link in conversations.data(each).links]
            if link := next((each for each in links if each.trace_id in self._store.traces), None):
                self.post_message(OpenTrace(self._store.traces[link.trace_id], link.span_id))
            else:
                self.say(f"Trace {links[0].trace_id} is not loaded." if links else "This run links to no other.")

    def action_totals(self) -> None:
        self.app.push_screen(TotalsScreen([self._trace]))

    def action_replay(self) -> None:
        self.save_replay(self._trace)


def _zoom(spans: SpanRows, span_id: str) -> None:
    spans.folded.discard(span_id)
    if spans.zoomed[-1:] == [span_id]:
        spans.zoomed.pop()
    else:
        spans.zoomed.append(span_id)
