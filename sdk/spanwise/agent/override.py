"""The one seam for tests: within a context, change what agents run on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from spanwise.core.run import Scope
from spanwise.core.spec import Spec

# Gets an agent's spec, the agent, and the scope that its run nests in. Returns the spec to use.
Override = Callable[[Spec, object, Scope | None], Spec]

_overrides: ContextVar[tuple[Override, ...]] = ContextVar("spanwise_overrides", default=())


@contextmanager
def overriding(override: Override) -> Iterator[None]:
    token = _overrides.set((*_overrides.get(), override))
    try:
        yield
    finally:
        _overrides.reset(token)


def overridden(spec: Spec, agent: object, scope: Scope | None) -> Spec:
    for override in _overrides.get():
        spec = override(spec, agent, scope)
    return spec
