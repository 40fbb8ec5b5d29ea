"""Why a run was wrong, slow or expensive."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise

from msgspec import Struct

from agent_trace import text
from agent_trace.analysis.conversation import Conversations
from agent_trace.analysis.counting import NO_USAGE_REPORTED
from agent_trace.analysis.tree import Tree, covered_time, own_time
from agent_trace.dialects import content
from agent_trace.dialects.items import canonical
from agent_trace.dialects.sdks import spanwise
from agent_trace.nodes import STEPS, Node
from agent_trace.spans import SECOND, Kind

STUCK_AFTER = 30 * SECOND
REPEATED_CALLS = 3
GROWTH_FACTOR = 5
GROWTH_TOKENS = 30_000
_MOST_OF_A_KIND = 5
# A run that ends with one of these hit a limit of its own, whatever its last step did.
_OWN_LIMITS = ("MaxTurnsError", "BudgetError", "OutputError")
_CUT_OFF = {"length": "at the output token limit", "content_filter": "by a content filter"}


class Finding(Struct):
    """`severity` is `error`, `warning`, or `info` for what is true of healthy runs too."""

    kind: str
    severity: str
    title: str
    summary: str
    node: Node


def findings(conversations: Conversations) -> list[Finding]:
    """The gravest first."""
    faults = (_failures, _stuck, _gaps, _unpriced, _cut_off, _sent_back, _set_aside, _retries, _skipped, _slot_waits)
    habits = (_repeated_calls, _context_growth)
    searches = (*faults, *habits, _paused, _resumed, _decisions, _handoffs, _provider_calls, _slowest_and_costliest)
    found = (finding for search in searches for finding in islice(search(conversations), _MOST_OF_A_KIND))
    return sorted(found, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def root_cause(conversations: Conversations) -> str:
    """In a line; empty if the run did not fail."""
    causes = (each for each in _failures(conversations) if each.kind == "root_cause")
    return next((conversations.preview(cause.node) or cause.summary for cause in causes), "")


def location(node: Node) -> str:
    """A span with the agent that it works for, such as "search in scout"."""
    worker = node.parent if node.kind is Kind.AGENT else node
    inside = worker.agent_name if worker and node.agent else ""
    return text.one_line(node.label, 60) + (f" in {text.one_line(inside, 60)}" if inside else "")


def _causes(tree: Tree) -> dict[Node, Node]:
    """For each span, the deepest failure that it ended with. A failure that later work followed does not count."""
    causes: dict[Node, Node] = {}
    for node in reversed(tree.nodes):
        if failing := [child for child in node.children if child in causes]:
            last = max(failing, key=lambda child: (child.span.failed, child.end))
            work = (child for child in node.children if child.kind in STEPS or child.kind is Kind.WRAPPER)
            survived = any(child.start >= last.end and child is not last for child in work)
            if (error_type := node.span.facts.error_type) in _OWN_LIMITS:
                survived = survived or last.span.facts.error_type != error_type
            if not survived and (node.span.failed or node.kind not in STEPS):
                causes[node] = causes[last]
        if node.span.failed:
            causes.setdefault(node, node)
    return causes


def _failures(conversations: Conversations) -> Iterator[Finding]:
    tree = conversations.tree
    causes = _causes(tree)
    # The failures that made a span above them fail, and those that made the whole run fail.
    propagated = {causes[node] for node in causes if node.span.failed and causes[node] is not node}
    fatal = {causes[node] for node in causes if node.span.failed and tree.decides_outcome(node)}
    origins = [node for node in tree.nodes if causes.get(node) is node]
    # A failed attempt that made nothing else fail is left to the finding on retries.
    retried = set(_retried_calls(tree))
    told = [node for node in origins if node in fatal or node in propagated or node not in retried]
    # A denied call is left to the finding on decisions.
    told = [node for node in told if node in fatal or node.span.facts.error_type != "denied"]
    alike: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in sorted(told, key=lambda node: node not in fatal):
        alike[location(node), conversations.preview(node)].append(node)
    for (place, error), (node, *repeats) in alike.items():
        summary = f"{place} failed {len(repeats) + 1:,} times" if repeats else f"{place} failed"
        if error:
            summary += f": {error}"
        if node in fatal:
            yield Finding("root_cause", "error", "Root cause", summary, node)
        else:
            yield Finding("failure", "warning", "Recovered" if tree.status == "recovered" else "Failure", summary, node)


def _stuck(conversations: Conversations) -> Iterator[Finding]:
    waiting = [node for node in conversations.tree.nodes if node.unfinished and node.kind is not Kind.MESSAGE]
    parents = {above for node in waiting for above in (node.parent, node.step)}
    for node in [node for node in waiting if node not in parents]:
        reports = (event.time for event in spanwise.progress(conversations.data(node)))
        last_progress = max([node.start, *reports, *(child.span.end for child in node.children)])
        waited = text.duration(max(node.end - last_progress, 0))
        if node.status == "unfinished":
            summary = f"{location(node)} never finished; the process was last seen {waited} into it"
            yield Finding("stuck", "error", "Stopped", summary, node)
        elif node.end - last_progress >= STUCK_AFTER:
            yield Finding("stuck", "warning", "Stuck", f"waiting on {location(node)} for {waited}", node)


def _gaps(conversations: Conversations) -> Iterator[Finding]:
    for gap, nodes in conversations.tree.gaps.items():
        if gap is NO_USAGE_REPORTED and not conversations.tree.billed:
            continue  # no total is shown, so none can mislead
        summary = f"{gap.text} ({text.plural(len(nodes), 'span')})"
        first = min(nodes, key=lambda node: node.order)
        if gap.leaves_out:
            yield Finding("incomplete", "warning", "Incomplete", summary, first)
        else:
            yield Finding("corrected", "info", "Corrected", summary, first)


def _unpriced(conversations: Conversations) -> Iterator[Finding]:
    tree = conversations.tree
    if tree.unpriced and tree.usage.spent is not None:
        call = min(tree.unpriced, key=lambda node: node.order)
        summary = f"the cost leaves out {text.plural(len(tree.unpriced), 'call')} with no price: {location(call)}"
        yield Finding("incomplete", "warning", "Incomplete", summary, call)


def _cut_off(conversations: Conversations) -> Iterator[Finding]:
    last_steps = (steps[-1] for steps in conversations.tree.steps_under.values())
    for call in last_steps:
        if call.kind is Kind.MODEL and (how := _CUT_OFF.get(conversations.finish_reason(call))):
            yield Finding("cut_off", "warning", "Cut off", f"the answer of {location(call)} was stopped {how}", call)


def _paused(conversations: Conversations) -> Iterator[Finding]:
    agents = _spanwise_nodes(conversations, Kind.AGENT)
    paused = [agent for agent in agents if content.finish_reason(conversations.data(agent)) == "approval"]
    callers = {agent.agent for agent in paused}
    for agent in paused:
        if agent not in callers:
            yield Finding(
                "paused", "info", "Paused", f"{location(agent)} stopped to wait for a decision or a result", agent
            )


def _spanwise_nodes(conversations: Conversations, kind: Kind) -> Iterator[Node]:
    return (node for node in conversations.tree.nodes if node.kind is kind and node.span.facts.from_spanwise)


def _resumed(conversations: Conversations) -> Iterator[Finding]:
    for agent in conversations.tree.agents:
        if agent.span.facts.stored_result:
            summary = f"{location(agent)} had finished this run already, so nothing ran and its stored result came back"
            yield Finding("stored_result", "info", "Stored", summary, agent)
        elif agent.span.facts.from_spanwise and (links := conversations.data(agent).links):
            earlier = ", ".join(dict.fromkeys(link.trace_id[:8] for link in links))
            yield Finding("resumed", "info", "Resumed", f"{location(agent)} went on from trace {earlier}", agent)


def _handoffs(conversations: Conversations) -> Iterator[Finding]:
    for node in conversations.tree.nodes:
        if missing := node.span.facts.missing_agent:
            summary = f"the conversation was with {text.one_line(missing, 60)}, which no longer exists"
            yield Finding("handoff_missing", "warning", "Handoff", f"{summary}, so {location(node)} took over", node)
        elif node.handoff:
            names = (text.one_line(name, 60) for name in (node.agent_name or "the agent", node.handoff))
            yield Finding("handoff", "info", "Handoff", " handed off to ".join(names), node)


def _sent_back(conversations: Conversations) -> Iterator[Finding]:
    for node in _spanwise_nodes(conversations, Kind.OTHER):
        if node.span.facts.failed_check:
            why = text.one_line(conversations.why_sent_back(node))
            summary = f"an answer of {text.one_line(node.agent_name, 60)} was sent back because {why}"
            yield Finding("sent_back", "warning", "Sent back", summary, node)


def _provider_calls(conversations: Conversations) -> Iterator[Finding]:
    for call in _spanwise_nodes(conversations, Kind.MODEL):
        if ran := conversations.provider_calls(call):
            summary = f"the provider of {location(call)} ran {text.one_line(', '.join(ran))}"
            yield Finding("provider_tool", "info", "Provider", summary, call)


def _slot_waits(conversations: Conversations) -> Iterator[Finding]:
    if waits := list(_spanwise_nodes(conversations, Kind.WAIT)):
        longest = max(waits, key=lambda wait: wait.duration)
        waited = text.duration(covered_time([(wait.start, wait.end) for wait in waits]))
        summary = f"{waited} lost while {text.plural(len(waits), 'call')} waited for a slot"
        model = text.one_line(longest.span.facts.model, 60)
        yield Finding("slot_wait", "warning", "Queued", summary + (f" of {model}" if model else ""), longest)


def _decisions(conversations: Conversations) -> Iterator[Finding]:
    for tool in _spanwise_nodes(conversations, Kind.TOOL):
        if tool.span.facts.decision:
            outcome = spanwise.decision(conversations.data(tool))
            yield Finding("decision", "info", "Decision", f"{location(tool)} {text.one_line(outcome, 120)}", tool)


def _set_aside(conversations: Conversations) -> Iterator[Finding]:
    for call in _spanwise_nodes(conversations, Kind.MODEL):
        if call.span.facts.reason == "set_aside" and not call.span.failed:
            summary = f"{location(call)} refused a request, and answered once notes had replaced some of its items"
            yield Finding("set_aside", "warning", "Set aside", summary, call)


def _skipped(conversations: Conversations) -> Iterator[Finding]:
    calls = [call for call in _spanwise_nodes(conversations, Kind.MODEL) if call.span.facts.skipped_models]
    if calls:
        model, _, kind = next(iter(spanwise.skipped_models(conversations.data(calls[0]))), "").rpartition(" ")
        summary = f"{text.plural(len(calls), 'call')} skipped {text.one_line(model, 60)} after recent failures"
        yield Finding("skipped", "warning", "Outage", f"{summary} ({text.one_line(kind, 60)})", calls[0])


def _retried_calls(tree: Tree) -> Iterator[Node]:
    for steps in tree.steps_under.values():
        calls = [step for step in steps if step.kind is Kind.MODEL]
        yield from (call for call in calls[:-1] if call.span.failed)


def _retries(conversations: Conversations) -> Iterator[Finding]:
    tree = conversations.tree
    attempts = [(call.start, call.end, call) for call in _retried_calls(tree)]
    tools = [node for node in tree.nodes if node.span.facts.retries]
    count = len(attempts) + sum(tool.span.facts.retries for tool in tools)
    attempts += [(tool.start, spanwise.last_retry_time(conversations.data(tool)), tool) for tool in tools]
    if not attempts:
        return
    waits = [(node.start, node.end) for node in tree.nodes if node.kind is Kind.BACKOFF]
    lost = covered_time([(start, end) for start, end, _ in attempts] + waits)
    worst = max(attempts, key=lambda attempt: attempt[1] - attempt[0])[2]
    cause = f" ({text.one_line(worst.span.facts.error_type, 60)})" if worst.span.facts.error_type else ""
    summary = f"{text.duration(lost)} lost to {text.plural(count, 'failed attempt')}: {location(worst)}{cause}"
    yield Finding("retries", "warning", "Retries", summary, worst)


def _repeated_calls(conversations: Conversations) -> Iterator[Finding]:
    by_name: dict[tuple[Node | None, str], list[Node]] = defaultdict(list)
    for node in conversations.tree.nodes:
        if node.kind is Kind.TOOL:
            by_name[node.agent, node.label].append(node)
    repeats: list[list[Node]] = []
    for tools in by_name.values():
        if len(tools) < REPEATED_CALLS:
            continue
        alike: dict[int, list[Node]] = defaultdict(list)
        for tool in tools:
            if (arguments := conversations.arguments(tool)) is not None:
                alike[hash(canonical(arguments))].append(tool)
        repeats += [same for same in alike.values() if len(same) >= REPEATED_CALLS]
    for same in sorted(repeats, key=len, reverse=True):
        summary = f"{location(same[0])} was called {len(same)} times with the same arguments"
        yield Finding("repeated_call", "warning", "Loop", summary, same[1])


def _context_growth(conversations: Conversations) -> Iterator[Finding]:
    for agent, steps in conversations.tree.steps_under.items():
        sizes = [(step.own.input_tokens, step) for step in steps if step.kind is Kind.MODEL and step.own.input_tokens]
        if agent is None or len(sizes) < 2:
            continue
        first, peak = sizes[0][0], max(size for size, _ in sizes)
        if peak >= first * GROWTH_FACTOR and peak - first >= GROWTH_TOKENS:
            before, after = max(pairwise(sizes), key=lambda pair: pair[1][0] - pair[0][0])
            summary = (
                f"{location(agent)} grew from {text.count(first)} to {text.count(peak)} input tokens, "
                f"{text.count(after[0] - before[0])} of them in one turn"
            )
            yield Finding("context_growth", "warning", "Context", summary, after[1])


def _slowest_and_costliest(conversations: Conversations) -> Iterator[Finding]:
    tree = conversations.tree
    timed = {*STEPS, Kind.BACKOFF, Kind.WAIT}
    # A step that waits on other steps is not itself the slow one.
    leaves = [node for node in tree.nodes if node.kind in timed and node not in tree.steps_under]
    if len(leaves) > 1 and tree.end > tree.start:
        slowest = max(leaves, key=own_time)
        took = own_time(slowest)
        summary = f"{location(slowest)} took {text.duration(took)}, {took / (tree.end - tree.start):.0%} of the run"
        yield Finding("slowest", "info", "Slowest", summary, slowest)
    billed = [node for node in tree.nodes if node.own.cost or node.own.tokens]
    if len(billed) > 1:
        if all(node.own.spent is not None for node in billed) and tree.usage.spent:
            costliest = max(billed, key=lambda node: node.own.spent or 0)
            spent = f"cost {text.cost(costliest.own)}, {(costliest.own.spent or 0) / tree.usage.spent:.0%}"
        else:
            costliest = max(billed, key=lambda node: node.own.tokens or 0)
            tokens = costliest.own.tokens or 0
            spent = f"used {text.count(tokens)} tokens, {tokens / (tree.usage.tokens or 1):.0%}"
        yield Finding("costliest", "info", "Costliest", f"{location(costliest)} {spent} of the run", costliest)
