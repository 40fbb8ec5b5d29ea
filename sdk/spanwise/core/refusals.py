"""Keeps one refused item from failing every later run. docs/agents.md, "Refused items", states the rule."""

from collections.abc import Iterator, Sequence
from functools import partial

from spanwise.core.model_calls import call_model
from spanwise.core.repair import last_response
from spanwise.core.requests import build_request
from spanwise.core.run import Run
from spanwise.errors import ModelError
from spanwise.items import ContextSummary, FileItem, Item
from spanwise.models import ModelResponse
from spanwise.models.retry import is_permanent

# The failures that say something about the request. An outage or a bad key does not.
REFUSALS = ("client", "content_filter", "context_overflow", "unsupported_file")
# These also happen by chance: a passing fault of the server's, or a filter on what the model happened to write.
_MUST_REPEAT = ("client", "content_filter")
# A note is about this long, so putting one in place of a shorter item makes no room.
_NOTE_LENGTH = 150


async def ask_model(run: Run) -> ModelResponse:
    """One turn's model call. If it is refused, the model that refused it is asked again with less."""
    models = run.spec.models
    try:
        return await call_model(run, models, partial(build_request, run, {}), run.progress.reason)
    except ModelError as error:
        refusal = error
    usable = [(model, one) for model, one in zip(models, refusal.by_model, strict=False) if not is_permanent(one)]
    if not usable:
        raise refusal
    model, failure = usable[0]
    if failure.kind not in REFUSALS:
        # The preferred model is only down. It may take the request as it is once it is back.
        raise refusal
    all_refused = len(refusal.by_model) == len(models) and all(one.kind in REFUSALS for one in refusal.by_model)
    unproven = _unproven(run)
    for left_out in _tries(run, failure.kind, unproven):
        without = dict.fromkeys((item.item_id for item in left_out), failure.kind)
        build = partial(build_request, run, without)
        try:
            response = await call_model(run, [model], build, "set_aside" if without else "retry")
        except ModelError as error:
            if error.kind in REFUSALS:
                continue
            break
        if without:
            run.history.mark({item.item_id for item in (*unproven, *left_out)}, suspect=True)
            run.span.left_out(len(without), for_good=all_refused)
            if all_refused:
                run.history.mark(without.keys(), set_aside=failure.kind)
        return response
    run.progress.refusals += 1
    raise refusal


def _removable(run: Run, items: Sequence[Item]) -> list[Item]:
    """Those of these items that could be left out. The run's own message never is."""
    return [item for item in items if not item.set_aside and item.item_id not in run.progress.unanswered]


def _unproven(run: Run) -> list[Item]:
    """What no model has accepted yet, and what was part of an earlier refusal."""
    visible = run.history.visible()
    accepted = last_response(visible).stop
    newest = [item for item in visible[accepted:] if not isinstance(item, ContextSummary)]
    return _removable(run, [item for item in visible[:accepted] if item.suspect] + newest)


def _tries(run: Run, kind: str, unproven: Sequence[Item]) -> Iterator[list[Item]]:
    """For each further request, the items to leave out: twice as many each time, the likeliest cause first."""
    left_out: dict[str, Item] = {}
    for group in _groups_of_suspects(run, kind, unproven):
        untried = [item for item in group if item.item_id not in left_out]
        if untried and not left_out and kind in _MUST_REPEAT:
            yield []  # First the same request again.
        taken = 0
        while taken < len(untried):
            taken = max(1, 2 * taken)
            left_out |= {item.item_id: item for item in untried[:taken]}
            yield list(left_out.values())


def _groups_of_suspects(run: Run, kind: str, unproven: Sequence[Item]) -> Iterator[Sequence[Item]]:
    visible = run.history.visible()
    if kind == "context_overflow":
        # The rest has fitted before. When that grows too long, it is for a Compactor to shorten.
        yield _largest_first([item for item in unproven if _size(item) > _NOTE_LENGTH])
        return
    yield _largest_first([item for item in unproven if kind != "unsupported_file" or isinstance(item, FileItem)])
    # A file that was once accepted can still be the cause: its link may have expired, or the model has changed.
    yield _largest_first(_removable(run, [item for item in visible if isinstance(item, FileItem)]))
    if run.progress.refusals:
        latest_turns = visible[_start_of_latest_turns(visible, run.progress.refusals) :]
        yield _removable(run, latest_turns[::-1])


def _start_of_latest_turns(visible: Sequence[Item], refused_runs: int) -> int:
    """How far back to suspect: one turn after one refused run, and twice as many after each further one."""
    turns, start = 2 ** min(refused_runs - 1, 20), len(visible)
    while turns and start:
        turns, start = turns - 1, last_response(visible, start).start
    # The message that the earliest of these responses answered belongs with it.
    return last_response(visible, start).stop


def _size(item: Item) -> float:
    """A file given by a link may be any size."""
    return float("inf") if isinstance(item, FileItem) and not item.content.startswith("data:") else len(item.content)


def _largest_first(items: Sequence[Item]) -> list[Item]:
    return sorted(items, key=_size, reverse=True)
