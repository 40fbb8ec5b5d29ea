"""The one seam for tests: within a context, change what agents run on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from spanwise.core.run import Scope
from spanwise.core.spec import Spec


class Place(NamedTuple):
    """Where a spec is about to be used."""

    agent: Any
    # What the run nests in.
    scope: Scope | None
    # For an agent that may take the run over: the spec of the agent that begins it.
    first: Spec | None = None


Override = Callable[[Spec, Place], Spec]

_overrides: ContextVar[tuple[Override, ...]] = ContextVar("spanwise_overrides", default=())


@contextmanager
def overriding(override: Override) -> Iterator[None]:
    token = _overrides.set((*_overrides.get(), override))
    try:
        yield
    finally:
        _overrides.reset(token)


def overridden(spec: Spec, place: Place) -> Spec:
    for override in _overrides.get():
        spec = override(spec, place)
    return spec
