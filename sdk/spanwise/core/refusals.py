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

# The failures that say something about the request. An outage or a bad key does not.
REFUSALS = ("client", "content_filter", "context_overflow", "unsupported_file")


async def ask_model(run: Run) -> ModelResponse:
    """One turn's model call. Items are set aside only if the model that refused them answers without them."""
    models = run.spec.models
    try:
        return await call_model(run, models, partial(build_request, run, {}), run.progress.reason)
    except ModelError as error:
        if not error.by_model or error.by_model[0].kind not in REFUSALS:
            raise
        refusal = error
    for without in _smaller_requests(run, refusal):
        try:
            build = partial(build_request, run, without)
            response = await call_model(run, models[:1], build, "set_aside" if without else "retry")
        except ModelError as error:
            if error.kind not in REFUSALS:
                break
        else:
            run.history.set_aside(without)
            run.span.set_aside(len(without))
            return response
    run.progress.refusals += 1
    raise refusal


def _smaller_requests(run: Run, refusal: ModelError) -> Iterator[dict[str, str]]:
    """For each further try, the items to leave out and why."""
    kind = refusal.by_model[0].kind
    without: dict[str, str] = {}
    for suspects in _suspects(run, refusal):
        untried = [item.item_id for item in suspects if item.item_id not in without]
        if untried and not without and kind == "client":
            # A refusal that gives no known cause may be a passing fault of the server's, so see it twice first.
            yield {}
        if untried:
            without = without | dict.fromkeys(untried, kind)
            yield without


def _suspects(run: Run, refusal: ModelError) -> Iterator[Sequence[Item]]:
    """Ever more of the stored items, the likeliest cause first. The run's own message is never among them."""
    visible = run.history.visible()

    def stored(items: Sequence[Item]) -> list[Item]:
        return [item for item in items if not item.set_aside and item.item_id not in run.progress.unanswered]

    not_yet_accepted = visible[last_response(visible).stop :]
    yield stored([item for item in not_yet_accepted if not isinstance(item, ContextSummary)])
    # Another model may still take the rest. And what is merely too long is for a Compactor to shorten.
    if any(failure.kind not in REFUSALS or failure.kind == "context_overflow" for failure in refusal.by_model):
        return
    yield stored([item for item in visible if isinstance(item, FileItem)])
    if run.progress.refusals:
        start = len(visible)
        for _ in range(min(2 ** min(run.progress.refusals - 1, 30), len(visible))):
            start = last_response(visible, start).start
        # The message that the earliest of these responses answered belongs with it.
        yield stored(visible[last_response(visible, start).stop :])
