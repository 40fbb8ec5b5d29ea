"""Aligning two runs step by step, whatever their ids, timings and scheduling."""

from __future__ import annotations

import difflib
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

from agent_trace import text
from agent_trace.analysis.conversation import Conversations, common_prefix
from agent_trace.analysis.counting import UNKNOWN_DIALECT
from agent_trace.analysis.findings import location
from agent_trace.analysis.pairing import pair_up
from agent_trace.analysis.transcript import answer, outermost_transcript, question
from agent_trace.analysis.tree import Tree
from agent_trace.dialects.items import Item, canonical
from agent_trace.nodes import STEPS, Node
from agent_trace.spans import Attributes, Kind

_Pairs = list[tuple["Step | None", "Step | None"]]
_Fields = dict[Node, dict[str, str]]
MARKS = {"same": " ", "changed": "~", "removed": "-", "added": "+"}
# What a step has if its content was recorded.
_CONTENT_FIELDS = {Kind.MODEL: {"prompt", "answer"}, Kind.TOOL: {"arguments", "result"}}
_MOST_LINES = 2000
_ID = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?:call_|toolu_|chatcmpl-|msg_|resp_)(?=[a-z]*\d)[a-z\d]{8,}\b",
    re.IGNORECASE,
)
_CONTENT_KEY = re.compile("prompt|input|output|message|completion|response|result|argument|content|answer", re.I)


@dataclass(eq=False)
class Step:
    """What an agent, a model call or a tool did, as named pieces of text. Those that were not recorded are absent.

    `batches` has the steps inside it. The batches are in order, but the steps within one may run in any.
    """

    node: Node
    fields: dict[str, str]
    turn: int
    batches: list[list[Step]]
    digest: int = field(init=False)

    def __post_init__(self) -> None:
        self.digest = hash((self.node.kind, *self.fields.items(), *map(_batch_digest, self.batches)))


@dataclass
class Pair:
    before: Step | None
    after: Step | None
    depth: int

    @property
    def step(self) -> Step:
        step = self.before or self.after
        assert step
        return step

    @property
    def changes(self) -> dict[str, tuple[str, str]]:
        if not (self.before and self.after):
            return {}
        old, new = self.before.fields, self.after.fields
        return {name: (old[name], new[name]) for name in old if name in new and old[name] != new[name]}

    @property
    def lacks_content(self) -> bool:
        """Something that this step said or was given could not be compared."""
        if not (self.before and self.after):
            return False
        if self.before.node.kind is Kind.AGENT and self.before.batches:
            return False  # its steps tell
        needed = _CONTENT_FIELDS.get(self.before.node.kind, set())
        if self.before.node.span.failed:
            needed = needed - {"answer", "result"}
        old, new = self.before.fields.keys(), self.after.fields.keys()
        return old != new or not needed <= old

    @property
    def state(self) -> str:
        if not self.before:
            return "added"
        if not self.after:
            return "removed"
        return "changed" if self.changes else "same"

    @property
    def skips_inner_steps(self) -> bool:
        """A tool gave the same result, once without running its inner agents, as when a replay answers for it."""
        if not (self.before and self.after) or self.changes or self.lacks_content or "result" not in self.before.fields:
            return False
        return bool(self.before.batches) != bool(self.after.batches)

    @property
    def description(self) -> str:
        node = self.step.node
        turn = f", call {self.step.turn}" if node.kind is Kind.MODEL else ""
        what = f"{', '.join(self.changes)} changed" if self.changes else self.state
        return f"{node.kind} {location(node)}{turn}: {what}"

    def lines(self) -> Iterator[tuple[str, str]]:
        """The changed text, each line with `field`, `same`, `removed` or `added`."""
        changes = self.changes
        if not (self.before and self.after):
            shown = {name: value for name, value in self.step.fields.items() if value and name != "name"}
            changes = {name: (value, "") if self.before else ("", value) for name, value in shown.items()}
        for name, (old, new) in changes.items():
            yield "field", name
            yield from _changed_lines(old, new)


class Diff:
    def __init__(self, before: Tree, after: Tree) -> None:
        self.before, self.after = before, after
        sides = [Conversations(before), Conversations(after)]
        fields = list(map(_all_fields, sides))
        self.masked_ids = _mask_fresh_ids(sides, fields)
        self.pairs = _align(*map(_outermost_steps, sides, fields))
        self.steps_without_content = sum(pair.lacks_content for pair in self.pairs)
        self.is_unknown_dialect = any(UNKNOWN_DIALECT in tree.gaps or not tree.steps_under for tree in (before, after))
        self.compares_content = not self.steps_without_content and not self.is_unknown_dialect
        self.differences = [pair for pair in self.pairs if pair.state != "same"]
        # An agent's outcome follows from its steps, so it is the first divergence only when they are all alike.
        causes = filter(_changed_by_itself, self.differences)
        self.first_divergence = next(causes, next(iter(self.differences), None))

    def verdict(self) -> str:
        if not self.first_divergence:
            steps = text.plural(len(self.pairs), "step")
            if self.compares_content:
                return f"Same behaviour in {steps}"
            return f"No difference found in {steps}, but not everything could be compared"
        return f"First divergence: {self.first_divergence.description}"

    def scope(self) -> str:
        """How many steps differ, and what was not compared."""
        states = [pair.state for pair in self.differences]
        counts = (f"{states.count(state)} {state}" for state in MARKS if state in states)
        skipped = sum(pair.skips_inner_steps for pair in self.pairs)
        return text.dotted(
            *self.not_compared(),
            *counts,
            f"{text.plural(skipped, 'tool')} answered alike without running the agents inside" if skipped else "",
        )

    def not_compared(self) -> list[str]:
        notes = []
        if lacking := self.steps_without_content:
            notes.append(f"names and outcomes only for {text.plural(lacking, 'step')} without content")
        if self.is_unknown_dialect:
            notes.append("in a dialect that is not known, only attributes that look like content were compared")
        if self.masked_ids:
            notes.append(f"{text.plural(self.masked_ids, 'id')} that only one run has, ignored")
        return notes

    def figures(self) -> str:
        old, new = self.before, self.after
        estimated = any(tree.usage.estimated_cost is not None for tree in (old, new))

        def dollars(cost: float) -> str:
            return ("~" if estimated else "") + text.dollars(cost)

        return text.dotted(
            _change("time", old.end - old.start, new.end - new.start, text.duration),
            _change("tokens", old.usage.tokens, new.usage.tokens, "{:,}".format, (old.lacks_tokens, new.lacks_tokens)),
            _change("cost", old.usage.spent, new.usage.spent, dollars, (old.lacks_cost, new.lacks_cost)),
        )


def _changed_by_itself(pair: Pair) -> bool:
    """False if only the outcome, result or answer changed, of a step whose inner steps may explain that."""
    if not (pair.changes and pair.step.batches):
        return True
    return bool(pair.changes.keys() - {"outcome", "result", "answer"})


def _change(
    name: str,
    old: float | None,
    new: float | None,
    show: Callable[[float], str],
    short: tuple[bool, bool] = (False, False),
) -> str:
    """`short` says which of the two figures leave something out."""
    if old is None and new is None:
        return ""
    before = "unknown" if old is None else text.at_least(show(old), short[0])
    after = "unknown" if new is None else text.at_least(show(new), short[1])
    if not old or new is None or any(short) or abs(new - old) < old / 200:
        return f"{name} {before} → {after}"
    return f"{name} {before} → {after} ({(new - old) / old:+.0%})"


def _all_fields(conversations: Conversations) -> _Fields:
    tree = conversations.tree
    # With no agent, model or tool, the spans themselves are all there is to compare.
    others = tree.gaps.get(UNKNOWN_DIALECT, []) if tree.steps_under else tree.nodes
    fields = {node: _span_fields(conversations, node) for node in others}
    return fields | {node: _fields(conversations, node) for node in tree.nodes if node.kind in STEPS}


def _span_fields(conversations: Conversations, node: Node) -> dict[str, str]:
    data = conversations.data(node)
    places = (data.attributes, *(event.attributes for event in data.events))
    recorded = sorted(pair for each in places for pair in _content_attributes(each))
    return {"name": node.label, "outcome": node.status, "content": "\n".join(recorded)}


def _content_attributes(attributes: Attributes) -> Iterator[str]:
    for key, value in attributes.items():
        if isinstance(value, str | list | dict) and _CONTENT_KEY.search(key) and not re.search("(id|time|stamp)$", key):
            yield f"{key}: {text.as_text(value)}"


def _mask_fresh_ids(sides: list[Conversations], fields: list[_Fields]) -> int:
    """Replace the ids that were made during one run, and count them.

    An id that both runs have, or that a user gave, names something outside the run, and is compared like any text.
    """
    texts = ([value for each in side.values() for value in each.values()] for side in fields)
    found = [{match for value in side for match in _ID.findall(value)} for side in texts]
    fresh = found[0] ^ found[1]
    if not fresh:
        return 0
    fresh -= {match for side in sides for said in _user_texts(side) for match in _ID.findall(said)}
    for side in fields:
        for step_fields in side.values():
            for name, value in step_fields.items():
                step_fields[name] = _ID.sub(lambda match: "<id>" if match[0] in fresh else match[0], value)
    return len(fresh)


def _user_texts(conversations: Conversations) -> Iterator[str]:
    """The question, and what the user said in the turns before it."""
    yield question(conversations, whole=True) or ""
    for entry in outermost_transcript(conversations):
        if entry.earlier and entry.item.type == "input_text":
            yield entry.item.content


def _outermost_steps(conversations: Conversations, fields: _Fields) -> list[list[Step]]:
    tree = conversations.tree
    others = [Step(node, fields[node], 0, []) for node in tree.nodes if node in fields and node.kind not in STEPS]
    nodes = [node for node in tree.nodes if node.kind in STEPS]
    turns = {
        call: number
        for agent in (None, *nodes)
        for number, call in enumerate(conversations.members(agent, Kind.MODEL), 1)
    }
    steps: dict[Node, Step] = {}

    def batches(under: Node | None) -> list[list[Step]]:
        """An agent's model calls come in order. What runs between two of them may be scheduled in any."""
        grouped: list[list[Step]] = []
        in_agent = under is not None and under.kind is Kind.AGENT
        for ordered, run in groupby(tree.steps_under.get(under, ()), lambda n: in_agent and n.kind is Kind.MODEL):
            found = [steps[node] for node in run]
            grouped += [[step] for step in found] if ordered else [found]
        return grouped

    for node in reversed(nodes):
        steps[node] = Step(node, fields[node], turns.get(node, 0), batches(node))
    return [*batches(None), others] if others else batches(None)


def _fields(conversations: Conversations, node: Node) -> dict[str, str]:
    # A replayed tool fails with the recorded result, but not with the recorded exception.
    cause = node.span.facts.error_type if node.span.failed and node.kind is not Kind.TOOL else ""
    fields = {"name": node.label, "outcome": text.dotted("unfinished" if node.unfinished else node.status, cause)}
    if node.kind is Kind.MODEL:
        turn = conversations.turn(node)
        # Without content capture, some SDKs still list the messages, but empty.
        if turn.content.request and (not turn.new_items or any(item.content for item in turn.new_items)):
            dropped = len(turn.before.request) - turn.kept if turn.before else 0
            fields["instructions"] = turn.new_instructions or ("" if turn.new_instructions is None else "(none)")
            fields["tools"] = "" if turn.new_tools is None else text.pretty(canonical(text.as_text(turn.new_tools)))
            fields["prompt"] = (f"({dropped} earlier items dropped)\n" if dropped > 0 else "") + _as_lines(
                turn.new_items
            )
        records_all = node.span.facts.from_spanwise and "prompt" in fields
        if records_all or any(item.content for item in turn.content.response):
            fields["answer"] = _as_lines(turn.content.response)
    elif node.kind is Kind.TOOL:
        call = conversations.tool_call(node)
        if call.arguments is not None:
            fields["arguments"] = text.pretty(canonical(call.arguments))
        if call.result or (call.arguments is not None and node.span.facts.from_spanwise):
            fields["result"] = "\n".join(item.content for item in call.result)
    else:
        # Middleware may have changed what the model said, and a hosted agent has no model calls.
        has_own_answer = node.span.facts.from_spanwise or not conversations.members(node, Kind.MODEL)
        if has_own_answer and (said := answer(conversations, node)) is not None:
            fields["answer"] = said
    return fields


def _as_lines(items: list[Item]) -> str:
    lines: list[str] = []
    for are_results, run in groupby(items, lambda item: item.is_result):
        said = [f"{' '.join(filter(None, item.meaning[:2]))}: {item.meaning[2]}" for item in run]
        lines += sorted(said) if are_results else said
    return "\n".join(lines)


def _batch_digest(batch: list[Step]) -> int:
    return hash(tuple(sorted(step.digest for step in batch)))


def _align(before: list[list[Step]], after: list[list[Step]]) -> list[Pair]:
    pairs = []
    stack = [Pair(old, new, 0) for old, new in reversed(_align_batches(before, after))]
    while stack:
        pair = stack.pop()
        pairs.append(pair)
        if pair.skips_inner_steps:
            continue
        children = _align_batches(pair.before.batches if pair.before else [], pair.after.batches if pair.after else [])
        stack += [Pair(old, new, pair.depth + 1) for old, new in reversed(children)]
    return pairs


def _align_batches(before: list[list[Step]], after: list[list[Step]]) -> _Pairs:
    pairs: _Pairs = []
    old_digests, new_digests = list(map(_batch_digest, before)), list(map(_batch_digest, after))
    for _, old_low, old_high, new_low, new_high in _opcodes(old_digests, new_digests):
        old, new = deque(before[old_low:old_high]), deque(after[new_low:new_high])
        while old or new:
            if old and new and (old[0][0].node.kind is Kind.MODEL) == (new[0][0].node.kind is Kind.MODEL):
                pairs += _match(old.popleft(), new.popleft())
            elif len(old) > len(new):
                pairs += _match(old.popleft(), [])
            else:
                pairs += _match([], new.popleft())
    return pairs


def _opcodes(old: list[int], new: list[int]) -> list[tuple[str, int, int, int, int]]:
    if old == new or len(old) * len(new) > _MOST_LINES**2:  # too long to search: align by position
        return [("", 0, len(old), 0, len(new))]
    return list(difflib.SequenceMatcher(None, old, new).get_opcodes())


# Keys by which two steps count as a pair, the strictest first.
_LIKENESS: tuple[Callable[[Step], Hashable], ...] = (
    lambda step: step.digest,
    lambda step: (step.node.kind, step.fields["name"], step.fields.get("arguments")),
    lambda step: (step.node.kind, step.fields["name"]),
    # Another model or a renamed agent still does the same job; another tool does not.
    lambda step: step.node.kind if step.node.kind in (Kind.MODEL, Kind.AGENT) else None,
)


def _match(before: list[Step], after: list[Step]) -> _Pairs:
    """Pair the steps of two batches, the most alike first."""
    partners = pair_up({step: step for step in before}, {step: step for step in after}, _LIKENESS)
    taken = set(partners.values())
    return [*((step, partners.get(step)) for step in before), *((None, step) for step in after if step not in taken)]


def _changed_lines(old: str, new: str) -> Iterator[tuple[str, str]]:
    old_lines, new_lines = (side.split("\n") if side else [] for side in (old, new))
    alike = common_prefix(old_lines, new_lines)
    start = max(alike - 1, 0)
    old_lines, new_lines = old_lines[start : start + _MOST_LINES], new_lines[start : start + _MOST_LINES]
    states = {" ": "same", "-": "removed", "+": "added"}
    # A long line is shown from just before its first difference.
    pair = [lines[alike - start] for lines in (old_lines, new_lines) if len(lines) > alike - start]
    skip = max(common_prefix(*pair) - 40, 0) if len(pair) == 2 else 0
    # Its first three lines are headers.
    for line in islice(difflib.unified_diff(old_lines, new_lines, n=1, lineterm=""), 3, None):
        if line.startswith("@@"):
            yield "same", "…"
        else:
            mark, shown = line[0], line[1:]
            if skip > 80 and shown in pair:
                shown = "…" + shown[skip:]
            yield states[mark], shown
