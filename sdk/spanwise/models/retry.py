"""What to do after a failed attempt."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from spanwise.errors import ModelFailure
from spanwise.models.protocol import Model

Action = Literal["retry-same", "switch-model", "no-retry"]

# By id() of the model: those that have failed for good. Each is kept, so that its id() stays its own.
RuledOut = dict[int, tuple[Model, ModelFailure]]

MAX_WAIT = 60.0
_SETTINGS = {
    "timeout": "on_timeout",
    "rate_limit": "on_rate_limit",
    "network": "on_network_error",
    "server": "on_server_error",
    "model_unavailable": "on_model_unavailable",
}


@dataclass(frozen=True)
class RetryStrategy:
    """Times are seconds. `idle_timeout` counts from the first token on. `backoff` is the first wait, which doubles."""

    same_model_retries: int = 2
    model_cycles: int = 1
    on_timeout: Action = "switch-model"
    on_rate_limit: Action = "switch-model"
    on_network_error: Action = "retry-same"
    on_server_error: Action = "retry-same"
    on_model_unavailable: Action = "switch-model"
    custom_handler: Callable[[ModelFailure], Action | None] | None = None
    first_token_timeout: float | None = None
    idle_timeout: float | None = 180
    backoff: float = 0.5
    # How often an invalid structured answer goes back to the model.
    output_repairs: int = 2

    def __post_init__(self) -> None:
        for name in _SETTINGS.values():
            _require_action(name, getattr(self, name))
        for name, least in (("same_model_retries", 0), ("model_cycles", 1), ("backoff", 0), ("output_repairs", 0)):
            if not getattr(self, name) >= least:
                raise ValueError(f"{name} must be at least {least}.")
        for name in ("first_token_timeout", "idle_timeout"):
            if (seconds := getattr(self, name)) is not None and not seconds > 0:
                raise ValueError(f"{name} must be above 0, or None.")


def _require_action(source: str, action: object) -> None:
    if action not in get_args(Action):
        raise ValueError(f"{source} gave {action!r}. Use one of: {', '.join(get_args(Action))}.")


def is_permanent(failure: ModelFailure) -> bool:
    """Whether the model will fail in the same way for the rest of the run."""
    if failure.kind == "model_unavailable":
        return failure.status is not None and failure.status < 500
    return failure.kind in ("auth", "quota_exceeded")


class AttemptPlan:
    """Walks one request through the models. `ruled_out` is shared by the whole run."""

    def __init__(self, strategy: RetryStrategy, models: Sequence[Model], ruled_out: RuledOut) -> None:
        self._strategy = strategy
        self._models, self._ruled_out = models, ruled_out
        self._remaining = [model for model in models if id(model) not in ruled_out] * strategy.model_cycles
        self.failures = [ruled_out[id(model)][1] for model in models if id(model) in ruled_out]
        self.model = self._remaining.pop(0) if self._remaining else None
        self._retries = 0
        self._failed: dict[int, list[ModelFailure]] = {}

    def advance(self, failure: ModelFailure) -> float:
        """Choose the next model, or None to give up. Returns how long to wait first."""
        assert self.model is not None
        self._failed.setdefault(id(self.model), []).append(failure)
        action = self._choose(failure)
        if action == "no-retry":
            self.model = None
        elif action == "retry-same" and self._retries < self._strategy.same_model_retries:
            self._retries += 1
        else:
            if is_permanent(failure):
                self._ruled_out[id(self.model)] = (self.model, failure)
                self._remaining = [model for model in self._remaining if model is not self.model]
            self.model = self._remaining.pop(0) if self._remaining else None
            self._retries = 0
        return self._wait(self._failed.get(id(self.model), []))

    def last_failures(self) -> list[ModelFailure]:
        """The latest failure of each model that has one, in fallback order."""
        latest = {key: failure for key, (_, failure) in self._ruled_out.items()}
        latest |= {key: failures[-1] for key, failures in self._failed.items()}
        return [latest[id(model)] for model in self._models if id(model) in latest]

    def _choose(self, failure: ModelFailure) -> Action:
        handler = self._strategy.custom_handler
        transient = failure.kind in _SETTINGS and not is_permanent(failure)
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
