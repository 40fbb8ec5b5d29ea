"""One attempt: one request to one model, and one span."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from spanwise.core.channel import Channel
from spanwise.core.clock import AttemptClock
from spanwise.core.draft import Draft
from spanwise.core.run import Run
from spanwise.errors import FailureKind, ModelFailure, ScriptError
from spanwise.events import AttemptDiscarded, Delta, DeltaToolArguments, ToolUseStart, UsageEvent
from spanwise.models import Model, ModelRequest, ModelResponse
from spanwise.models.failures import cut_stream
from spanwise.models.protocol import SentSettings
from spanwise.tracing.run_spans import ModelSpan
from spanwise.usage import UNREPORTED, Usage


class AttemptDetails(Struct, gc=False):
    number: int
    reason: str
    # The outages for which the call has skipped other models.
    skipped: Iterable[ModelFailure]
    first_token_timeout: float | None
    # Whether it has taken one of the model's `max_concurrency` slots.
    holds_slot: bool


async def attempt(
    run: Run, model: Model, request: ModelRequest, details: AttemptDetails, *, streams: bool
) -> ModelResponse:
    """Raises ModelFailure, whatever went wrong with the model."""
    emits = streams and bool(run.events.channels)
    # A stream's consumer may itself be waiting for this model's slot. Waiting for that consumer would be a deadlock.
    channels_to_wait_for = () if details.holds_slot else run.events.channels
    span = ModelSpan(
        run.span,
        provider=model.provider,
        model=model.name,
        server=getattr(model, "server", None),
        turn=max(run.progress.turn, 1),
        attempt=details.number,
        reason=details.reason,
        skipped=[f"{outage.model} {outage.kind}" for outage in details.skipped],
        structured=request.output is not None,
    )
    with span:
        span.set_settings(request.temperature, request.max_tokens, request.reasoning_effort)
        if request.tool_choice or request.provider_tools:
            span.set_tool_settings(request.tool_choice, [tool.name for tool in request.provider_tools])
        span.describe_request(request.instructions, request.messages, request.all_tools)
        draft = Draft(run, span, emits=emits)
        idle_timeout = run.spec.retry_strategy.idle_timeout
        clock = AttemptClock(run.spec.config.api_timeout, details.first_token_timeout, idle_timeout)
        try:
            with clock:
                response = await _receive(model, request, span, draft, clock, channels_to_wait_for)
            if response.finish_reason == "content_filter":
                raise ModelFailure("content_filter", "The provider's filter stopped the answer.", usage=response.usage)
        except BaseException as error:
            _discard(run, draft, error, emits)
            raise
        response.items = draft.finish(response.items, clock.now())
        _count(run, response.usage)
        span.finish(response.items, response.finish_reason, response.usage, response.id, response.model)
        return response


async def _receive(
    model: Model, request: ModelRequest, span: ModelSpan, draft: Draft, clock: AttemptClock, channels: Sequence[Channel]
) -> ModelResponse:
    """Reads the model's stream into the draft, and waits whenever one of `channels` is full."""
    stream = None
    try:
        if request.provider_tools and not getattr(model, "runs_provider_tools", False):
            raise ModelFailure("unsupported_tool", f"This model has no {request.provider_tools[0].name}.")
        stream = model.stream(request)
        async for event in stream:
            if clock.last_activity is None:
                if isinstance(event, SentSettings):
                    span.set_settings(event.temperature, event.max_tokens, event.reasoning_effort)
                    continue
                span.first_chunk()
            clock.last_activity = now = clock.now()
            if isinstance(event, Delta):
                draft.add_text(event, now)
            elif isinstance(event, DeltaToolArguments):
                draft.add_arguments(event, now)
            elif isinstance(event, ToolUseStart):
                draft.start_call(event, now)
            elif isinstance(event, ModelResponse):
                return event
            elif not isinstance(event, SentSettings):
                raise TypeError(f"A model's stream gave a {type(event).__name__}, which is no delta or ModelResponse.")
            for channel in channels:
                if channel.full:
                    clock.stop()
                    await channel.wait_for_room()
                    clock.resume()
    except (ModelFailure, ScriptError):
        raise
    except Exception as error:
        raise ModelFailure(_kind_of(error), f"{type(error).__name__}: {error}") from error
    finally:
        if close := getattr(stream, "aclose", None):
            await close()
    raise cut_stream(clock.last_activity is not None)


def _kind_of(error: Exception) -> FailureKind:
    """For a user's own model, which may raise anything."""
    if isinstance(error, TimeoutError):
        return "timeout"
    return "network" if isinstance(error, ConnectionError) else "unknown"


def _discard(run: Run, draft: Draft, error: BaseException, emits: bool) -> None:
    draft.discard()
    began = bool(draft.texts or draft.calls)
    if emits and began and isinstance(error, ModelFailure):
        run.events.emit(AttemptDiscarded(error.kind, len(draft.texts)))
    if isinstance(error, ModelFailure) and error.usage:
        _count(run, error.usage)
    elif began:
        # A provider bills for a broken answer too, without saying how much.
        _count(run, UNREPORTED)


def _count(run: Run, usage: Usage) -> None:
    for meter in run.nest.meters:
        meter.add(usage)
    if run.events.channels and usage is not UNREPORTED:
        run.events.emit(UsageEvent(usage))
