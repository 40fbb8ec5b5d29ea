"""Types through which a checker sees a tool's deps and its function's signature at once."""

from collections.abc import Awaitable, Callable
from types import CodeType
from typing import Any, Protocol, overload

from typing_extensions import ParamSpec, TypeVar

from spanwise.tools.context import RunContext

# What a tool or an agent needs as deps. One that needs a base class can be given a subclass.
Needs = TypeVar("Needs", contravariant=True, default=Any)
Parameters = ParamSpec("Parameters", default=...)
Returned = TypeVar("Returned", covariant=True, default=Any)

Enabled = bool | Callable[[RunContext[Any]], bool | Awaitable[bool]]


# A function must fit both overloads. The first reads its deps type, and the second keeps its whole signature.
class ContextFirst(Protocol[Needs, Parameters, Returned]):
    @overload
    def __call__(self, ctx: RunContext[Needs], /, *arguments: Any, **keywords: Any) -> Any: ...
    @overload
    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned: ...


class ContextSecond(Protocol[Needs, Parameters, Returned]):
    @overload
    def __call__(self, first: Any, ctx: RunContext[Needs], /, *arguments: Any, **keywords: Any) -> Any: ...
    @overload
    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned: ...


class PlainFunction(Protocol):
    """A function or a method. A `Tool` is callable too, but has no `__code__`, so its deps are still checked."""

    @property
    def __code__(self) -> CodeType: ...
