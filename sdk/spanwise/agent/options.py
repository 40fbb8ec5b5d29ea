"""Checks what a caller passes to a run."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from spanwise.core.budget import Budget
from spanwise.core.config import AgentConfig, require_count
from spanwise.core.decisions import Approvals, to_decision
from spanwise.core.spec import Options
from spanwise.items import InputText, Item, encodable, to_items
from spanwise.models import Model, resolve_model

Input = str | Sequence[Item | Mapping[str, Any]]
Models = str | Model | Sequence[str | Model]


class RunOptions(TypedDict, total=False):
    model: Models | None
    config: AgentConfig | None
    max_turns: int | None
    conversation_id: str | None
    run_id: str | None
    budget: Budget | None
    approvals: Approvals | None
    attributes: Mapping[str, Any] | None


_TYPES: dict[str, tuple[type, str]] = {
    "conversation_id": (str, "a string"),
    "run_id": (str, "a string"),
    "config": (AgentConfig, "an AgentConfig"),
    "budget": (Budget, "a Budget"),
    "approvals": (Mapping, "a dict from call ids to decisions"),
    "attributes": (Mapping, "a dict"),
}
_NO_OPTIONS = Options()


def read_input(input: Input) -> list[Item]:
    if not isinstance(input, (str, Sequence)) or isinstance(input, bytes):
        raise TypeError(f"The input must be a string or a list of items, not {type(input).__name__}.")
    return [InputText(input)] if isinstance(input, str) else to_items(input)


def read_models(given: Models) -> list[Model]:
    models = [resolve_model(one) for one in (given if isinstance(given, list | tuple) else [given])]  # type: ignore[arg-type]
    if not models:
        raise ValueError("An agent needs at least one model.")
    return models


def read_options(deps: Any, options: RunOptions) -> Options:
    if not options and deps is None:
        return _NO_OPTIONS
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)}. A run takes: deps, {', '.join(RunOptions.__annotations__)}.")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    for name, (kind, words) in _TYPES.items():
        if name in given and not isinstance(given[name], kind):
            raise TypeError(f"{name} must be {words}.")
    for name in ("conversation_id", "run_id"):
        if name in given and (not given[name] or encodable(given[name]) != given[name]):
            raise ValueError(f"{name} must be valid text, and not empty.")
    if "max_turns" in given:
        require_count("max_turns", given["max_turns"])
    given["approvals"] = dict(given.get("approvals", {}))
    for decision in given["approvals"].values():
        to_decision(decision)  # Only to check it. Hooks see the decisions as they were given.
    # These two go into the run's Spec instead.
    given.pop("model", None)
    given.pop("config", None)
    return Options(deps, **given)
