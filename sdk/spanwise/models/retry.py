"""What to do after a failed attempt."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from spanwise.errors import ModelFailure
from spanwise.models.health import ModelState
from spanwise.models.protocol import Model, ModelRequest

Action = Literal["retry-same", "switch-model", "no-retry"]

# By id() of the model: those that have failed for good. The model is held so that its id() is not reused.
RuledOut = dict[int, tuple[Model, ModelFailure]]

MAX_WAIT = 60.0
FIRST_TOKEN_SECONDS = 60
SILENT_REASONING_SECONDS = 240
_SETTINGS = {
    "timeout": "on_timeout",
    "rate_limit": "on_rate_limit",
    "network": "on_network_error",
    "server": "on_server_error",
    "model_unavailable": "on_model_unavailable",
}


@dataclass(frozen=True)
class RetryStrategy:
    """What to do when a model fails: `Agent(retry_strategy=RetryStrategy(same_model_retries=1))`. Times are seconds.

    Each `on_...` setting is "retry-same", "switch-model" or "no-retry". A call makes at most
    `len(models) * model_cycles * (same_model_retries + 1)` attempts.

    Args:
        same_model_retries: How often "retry-same" tries one model again.
        model_cycles: How often a call goes through the whole list of models.
        custom_handler: Gets the `ModelFailure`, and returns an action, or None for the default.
        first_token_timeout: The longest wait for the first token. "auto" is 60, or 240 for a model that reasons in
            silence, and no limit for the last model. None is no limit.
        idle_timeout: The longest gap between later tokens.
        backoff: The first wait before a model is tried again. It doubles, with jitter, and honours `Retry-After`, up
            to 60.
        output_repairs: How often an invalid structured answer goes back to the model.
        cooldown: How long all runs skip a model object after three outages in a row, unless `Retry-After` says how
            long. Then one request probes it. The last model is never skipped. 0 never skips any.
    """

    same_model_retries: int = 2
    model_cycles: int = 1
    on_timeout: Action = "switch-model"
    on_rate_limit: Action = "switch-model"
    on_network_error: Action = "retry-same"
    on_server_error: Action = "retry-same"
    on_model_unavailable: Action = "switch-model"
    custom_handler: Callable[[ModelFailure], Action | None] | None = None
    first_token_timeout: float | Literal["auto"] | None = "auto"
    idle_timeout: float | None = 180
    backoff: float = 0.5
    output_repairs: int = 2
    cooldown: float = 30

    def __post_init__(self) -> None:
        for name in _SETTINGS.values():
            _require_action(name, getattr(self, name))
        for name, least in (("same_model_retries", 0), ("model_cycles", 1), ("output_repairs", 0)):
            if not isinstance(count := getattr(self, name), int) or count < least:
                raise ValueError(f"{name} must be a whole number, at least {least}.")
        for name in ("backoff", "cooldown"):
            if not getattr(self, name) >= 0:
                raise ValueError(f"{name} must be at least 0.")
        if self.first_token_timeout not in ("auto", None) and not _is_positive(self.first_token_timeout):
            raise ValueError('first_token_timeout must be above 0, "auto" or None.')
        if self.idle_timeout is not None and not _is_positive(self.idle_timeout):
            raise ValueError("idle_timeout must be above 0, or None.")
        if self.custom_handler is not None and not callable(self.custom_handler):
            raise TypeError("custom_handler must be a function of the ModelFailure.")


def _is_positive(seconds: object) -> bool:
    return isinstance(seconds, int | float) and seconds > 0


def _require_action(source: str, action: object) -> None:
    if action not in get_args(Action):
        raise ValueError(f"{source} gave {action!r}. Use one of: {', '.join(get_args(Action))}.")


def is_permanent(failure: ModelFailure) -> bool:
    """Whether the model will fail in the same way for the rest of the run."""
    if failure.kind == "model_unavailable":
        return failure.status is not None and failure.status < 500
    return failure.kind in ("auth", "quota_exceeded")


def is_transient(failure: ModelFailure) -> bool:
    """Whether the same request may get past it later."""
    return failure.kind in _SETTINGS and not is_permanent(failure)


def _is_outage(failure: ModelFailure) -> bool:
    """A refusal that the model has learnt from is retried as "server", but its 4xx shows that the server is up."""
    is_learnt_refusal = failure.kind == "server" and 400 <= (failure.status or 0) < 500
    return is_transient(failure) and not is_learnt_refusal


class AttemptPlan:
    """Walks one request through the models. `ruled_out` is shared by the whole run, and a model's health by all."""

    def __init__(
        self,
        strategy: RetryStrategy,
        models: Sequence[Model],
        ruled_out: RuledOut,
        state_of: Callable[[Model], ModelState],
    ) -> None:
        self._strategy, self._state_of = strategy, state_of
        self._models, self._ruled_out = models, ruled_out
        self._remaining: list[Model] = []
        self.failures: list[ModelFailure] = []
        for model in models:
            if id(model) in ruled_out:
                self.failures.append(ruled_out[id(model)][1])
            else:
                self._remaining.append(model)
        self._remaining *= strategy.model_cycles
        # The outages for which models were passed over.
        self.skipped: dict[int, ModelFailure] = {}
        self._last_resorts: tuple[Model, ...] = ()
        self._failed: dict[int, list[ModelFailure]] = {}
        self._next_model()

    def _next_model(self) -> None:
        self._retries = 0
        self.model = self._remaining.pop(0) if self._remaining else None
        while self.model is None and self._last_resorts:
            # Every other model has failed, and a skipped one may be back. It gets one try.
            model, self._last_resorts = self._last_resorts[0], self._last_resorts[1:]
            if not self._state_of(model).health.is_told_to_wait():
                self.model, self._retries = model, self._strategy.same_model_retries

    @property
    def has_fallback(self) -> bool:
        return any(model is not self.model for model in self._remaining)

    def skip_if_down(self, *, about_to_send: bool) -> bool:
        """Move on to the next model if this one is known to be down. The last one is never skipped."""
        model, cooldown = self.model, self._strategy.cooldown
        if model is None or not (cooldown and self._remaining and self.has_fallback):
            return False
        health, own_failures = self._state_of(model).health, len(self._failed.get(id(model), ()))
        outage = health.outage(cooldown, own_failures, about_to_send=about_to_send)
        if outage is None:
            return False
        if not own_failures and id(model) not in self.skipped:
            self.failures.append(outage)
            self._last_resorts += (model,)
        self.skipped[id(model)] = outage
        self._next_model()
        return True

    def advance(self, failure: ModelFailure) -> float:
        """Choose the next model, or None to give up. Returns how long to wait first."""
        assert self.model is not None
        self._failed.setdefault(id(self.model), []).append(failure)
        if _is_outage(failure) and self._strategy.cooldown:
            self._state_of(self.model).health.failed(failure, self._strategy.cooldown)
        action = self._choose(failure)
        if action == "no-retry":
            self.model = None
        elif action == "retry-same" and self._retries < self._strategy.same_model_retries:
            self._retries += 1
        else:
            if is_permanent(failure):
                self._ruled_out[id(self.model)] = (self.model, failure)
                self._remaining = [model for model in self._remaining if model is not self.model]
            self._next_model()
        while self.skip_if_down(about_to_send=False):
            pass
        return self._wait(self._failed.get(id(self.model), []))

    def first_token_timeout(self, model: Model, request: ModelRequest) -> float | None:
        setting = self._strategy.first_token_timeout
        if setting != "auto":
            return setting
        if not self.has_fallback:
            # With nowhere else to go, a slow answer is better than none.
            return None
        is_silent = getattr(model, "reasons_in_silence", None)
        return SILENT_REASONING_SECONDS if is_silent and is_silent(request) else FIRST_TOKEN_SECONDS

    def last_failures(self) -> list[ModelFailure]:
        """The latest failure of each model that has one, in fallback order."""
        latest = {key: failure for key, (_, failure) in self._ruled_out.items()} | self.skipped
        latest |= {key: failures[-1] for key, failures in self._failed.items()}
        return [latest[id(model)] for model in self._models if id(model) in latest]

    def _choose(self, failure: ModelFailure) -> Action:
        handler = self._strategy.custom_handler
        transient = is_transient(failure)
        action = handler(failure) if handler else None
        if action is not None:
            _require_action("custom_handler", action)
        elif failure.kind in _SETTINGS:
            action = getattr(self._strategy, _SETTINGS[failure.kind])
            if action == "retry-same" and not transient:
                action = None
        if action == "switch-model" and transient and not self._remaining:
            return "retry-same"
        return action or "switch-model"

    def _wait(self, failures: list[ModelFailure]) -> float:
        if not failures:
            return 0
        backoff = self._strategy.backoff * 2.0 ** min(len(failures) - 1, 20) * random.uniform(0.75, 1.25)
        return min(max(backoff, failures[-1].retry_after or 0), MAX_WAIT)
