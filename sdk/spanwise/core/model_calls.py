"""A model call: attempts, with retries and fallback, until one answers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from spanwise.core.attempts import AttemptDetails, attempt
from spanwise.core.run import Run
from spanwise.core.spec import Spec
from spanwise.errors import ContextOverflowError, ModelError, ModelFailure
from spanwise.events import ModelSwitched
from spanwise.items import Item
from spanwise.models import Model, ModelRequest, ModelResponse
from spanwise.models.protocol import prepare
from spanwise.models.retry import AttemptPlan

# How often, in one call, middleware may ask for another try.
_MAX_HOOK_RETRIES = 3


def label(model: Model) -> str:
    return f"{model.provider}:{model.name}"


async def prepare_models(run: Run, spec: Spec, models: Sequence[Model]) -> None:
    """Fail now on a missing key, or on a missing price under a cost budget, rather than in the middle of an outage."""
    for model in models:
        try:
            await prepare(spec.substitute_model(model))
        except ModelFailure as failure:
            failure.model = label(model)
            raise ModelError([failure]) from None
        for meter in run.nest.meters:
            if meter.budget and meter.budget.cost is not None and (await run.model_info(model)).prices is None:
                meter.stop(f"{label(model)} has no known price, which a cost budget needs. Give it prices=Prices(...).")


async def call_model(
    run: Run,
    models: Sequence[Model],
    build_request: Callable[[], Awaitable[ModelRequest]],
    reason: str,
    *,
    for_middleware: bool = False,
) -> ModelResponse:
    """Raises ModelError if none answers. A call that middleware makes is not streamed, and runs no hooks."""
    spec, request = run.spec, await build_request()
    plan = AttemptPlan(spec.retry_strategy, models, run.nest.ruled_out, spec.state_of)
    number, hook_retries = 1, 0
    while (model := plan.model) is not None:
        try:
            response = await _attempt_when_free(run, plan, model, request, number, reason, streams=not for_middleware)
        except ModelFailure as error:
            failure = error
        else:
            if response is not None:
                return response
            continue  # The model was skipped, and the plan has moved on.
        number, reason = number + 1, "retry"
        failure.model = label(model)
        plan.failures.append(failure)
        if not for_middleware and hook_retries < _MAX_HOOK_RETRIES and await run.hooks.call("on_model_error", failure):
            hook_retries += 1
            request = await build_request()
            continue
        wait = plan.advance(failure)
        if plan.model is not None and plan.model is not model:
            reason = "fallback"
            if not for_middleware:
                run.events.emit(ModelSwitched(label(model), label(plan.model), failure.kind))
        if wait and spec.waits_between_retries:
            with run.span.backoff(wait):
                await asyncio.sleep(wait)
    by_model = plan.last_failures()
    error_class = ContextOverflowError if by_model[0].kind == "context_overflow" else ModelError
    raise error_class(plan.failures, by_model) from plan.failures[-1].__cause__


async def _attempt_when_free(
    run: Run, plan: AttemptPlan, model: Model, request: ModelRequest, number: int, reason: str, *, streams: bool
) -> ModelResponse | None:
    """Wait for one of the model's `max_concurrency` slots, and make an attempt. None if it is skipped as down."""
    state = run.spec.state_of(model)
    slots = state.slots
    if slots and not slots.take_if_free():
        if plan.skip_if_down(about_to_send=False):
            return None
        with run.span.waiting_for_slot(label(model)):
            await slots.take()
    try:
        # An outage may have begun during the wait.
        if plan.skip_if_down(about_to_send=True):
            return None
        for meter in run.nest.meters:
            meter.start_call()
        actual = run.spec.substitute_model(model)
        first_token_timeout = plan.first_token_timeout(actual, request)
        details = AttemptDetails(number, reason, tuple(plan.skipped.values()), first_token_timeout, slots is not None)
        response = await attempt(run, actual, request, details, streams=streams)
        state.health.answered()
        return response
    finally:
        if slots:
            slots.give_back()


async def call_for_middleware(
    run: Run, messages: list[Item], instructions: str | None, model: Model | None, reason: str
) -> ModelResponse:
    async def build_request() -> ModelRequest:
        return ModelRequest(instructions, messages)

    models = run.spec.models if model is None else [model]
    await prepare_models(run, run.spec, models)
    response = await call_model(run, models, build_request, reason, for_middleware=True)
    for meter in run.nest.meters:
        meter.note_response(response.usage)
        meter.require_countable()
    return response
