"""Tools made from functions."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, overload

from spanwise.items import ToolDef, WaitsFor
from spanwise.threads import resolved, run_in_thread
from spanwise.tools.approval import ArgumentRule
from spanwise.tools.callee import Callee
from spanwise.tools.context import RunContext
from spanwise.tools.options import check_enabled, check_flag_or_function, check_timeout, require
from spanwise.tools.signature import Signature, docstring_of, layers_of, name_of
from spanwise.tools.typed import ContextFirst, ContextSecond, Enabled, Needs, Parameters, Returned

NeedsApproval = bool | Callable[..., Any]


class Tool(Callee[Needs], Generic[Needs, Parameters, Returned]):
    """A function that a model can call. `@tool` makes one; call this class to give `parameters` as a type.

        Tool(name="total", description="Add numbers.", parameters=list[float], execute=lambda numbers: sum(numbers))

    Args:
        execute: The function, sync or async. A parameter of the type `RunContext` is hidden from the model.
        name: What the model calls it. By default, the function's name.
        description: What the model reads. By default, the function's docstring.
        parameters: Any type that pydantic can validate; `execute` gets one value of it. By default, the
            parameters of `execute` are the schema.
        retries: How often to try again after an exception other than `ToolError`.
        timeout: Seconds for one try.
        needs_approval: A flag, or a function that takes any of the arguments of `execute` by name, and optionally
            a `RunContext`. When it is true, the run pauses before the call.
        idempotent: Whether a durable run may call it again after a crash, with the same `ctx.idempotency_key`.
        enabled: A flag, or a function of the `RunContext` that is asked before each request and each call. A disabled
            tool is not shown to the model, and cannot run.
    """

    def __init__(
        self,
        *,
        execute: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
        parameters: Any = None,
        retries: int = 0,
        timeout: float | None = None,
        needs_approval: NeedsApproval = False,
        idempotent: bool = False,
        enabled: Enabled = True,
    ) -> None:
        require(callable(execute), "Tool", "execute", "a function", execute)
        for layer in layers_of(execute):
            if isinstance(layer, Tool):
                raise TypeError(
                    f"{layer.name} is a tool already, and wrapping it would drop its options, such as needs_approval. "
                    "Wrap the plain function, and apply @tool last, above any other decorator."
                )
        name = name_of(execute) if name is None else name
        if name is None:
            raise TypeError("This function has no name. Wrap it: tool(name=...)(function).")
        require(isinstance(name, str) and bool(name.strip()), "Tool", "name", "a string that is not blank", name)
        owner = f"Tool {name}"
        require(isinstance(description, str | None), owner, "description", "a string", description)
        require(type(retries) is int, owner, "retries", "a whole number", retries)
        if retries < 0:
            raise ValueError(f"{owner}: retries must be at least 0.")
        if timeout is not None:
            check_timeout(owner, timeout)
        require(isinstance(idempotent, bool), owner, "idempotent", "True or False", idempotent)
        check_enabled(owner, enabled)
        self.enabled = enabled
        self.execute, self.retries, self.timeout, self.idempotent = execute, retries, timeout, idempotent
        self.is_async = inspect.iscoroutinefunction(execute) or inspect.iscoroutinefunction(type(execute).__call__)

        # Imported here, to keep pydantic out of the start-up of programs that have no tools.
        from spanwise.tools.schema import tool_schema

        self._signature = Signature(execute, owner)
        self.deps_type = self._signature.deps_type
        # With `parameters`, the name under which `execute` takes the one value.
        self._value_name = None if parameters is None else self._signature.value_parameter()
        self._schema, summary = tool_schema(self._signature, parameters, docstring_of(execute))
        self.definition = ToolDef(name, summary if description is None else description, self._schema.json_schema)

        self.needs_approval = needs_approval

    @property
    def needs_approval(self) -> NeedsApproval:
        """The flag or the rule. One that you assign is checked like one that is passed in."""
        return self._needs_approval

    @needs_approval.setter
    def needs_approval(self, rule: NeedsApproval) -> None:
        owner = self._signature.owner
        check_flag_or_function(owner, "needs_approval", rule)
        names = [self._value_name] if self._value_name else [one.name for one in self._signature.visible]
        self._rule = ArgumentRule(rule, names, owner) if callable(rule) else None
        self._needs_approval = rule

    def __call__(self, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        """The plain function, for tests and other code."""
        returned: Returned = self.execute(*arguments, **keywords)
        return returned

    def parse(self, arguments: str) -> Any:
        """Validate the model's JSON into values that no other call shares. Raises ValueError, worded for the model."""
        return self._schema.parse("{}" if arguments.strip() in ("", "null") else arguments)

    def to_json_value(self, parsed: Any) -> Any:
        """What `parse` gave, as plain data."""
        return self._schema.to_json_value(parsed)

    def _by_name(self, parsed: Any) -> Any:
        return {self._value_name: parsed} if self._value_name else parsed

    async def invoke(self, parsed: Any, context: RunContext[Any]) -> Any:
        """Run the function once. It may change `parsed`, so parse afresh for each try."""
        call = partial(self.execute, **self._by_name(parsed), **self._signature.context_keywords(context))
        value = call() if self.is_async else await run_in_thread(call)
        return await resolved(value)

    async def waits_for(self, parsed: Any, context: RunContext[Any]) -> WaitsFor | None:
        """Whether this call must wait for a decision. The rule may change `parsed`, so do not run the tool on it."""
        if self._rule is None:
            return "approval" if self._needs_approval else None
        return "approval" if await self._rule.applies(self._by_name(parsed), context) else None


class _Decorator(Protocol):
    @overload
    def __call__(self, function: ContextFirst[Needs, Parameters, Returned], /) -> Tool[Needs, Parameters, Returned]: ...
    @overload
    def __call__(
        self, function: ContextSecond[Needs, Parameters, Returned], /
    ) -> Tool[Needs, Parameters, Returned]: ...
    @overload
    def __call__(self, function: Callable[Parameters, Returned], /) -> Tool[Any, Parameters, Returned]: ...


@overload
def tool(function: ContextFirst[Needs, Parameters, Returned], /) -> Tool[Needs, Parameters, Returned]: ...
@overload
def tool(function: ContextSecond[Needs, Parameters, Returned], /) -> Tool[Needs, Parameters, Returned]: ...
@overload
def tool(function: Callable[Parameters, Returned], /) -> Tool[Any, Parameters, Returned]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    retries: int = 0,
    timeout: float | None = None,
    needs_approval: NeedsApproval = False,
    idempotent: bool = False,
    enabled: Enabled = True,
) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a tool from a function, as `@tool` or `@tool(retries=1, timeout=10)`.

    The function's types and docstring become what the model sees. The options `name`, `description`, `retries`,
    `timeout`, `needs_approval`, `idempotent` and `enabled` are those of `Tool`.
    The result can still be called as the function.
    """
    if function is None:
        return lambda function: Tool(execute=function, **options)
    if not callable(function):
        raise TypeError('tool takes a function. Give options by name, as in @tool(name="search").')
    return Tool(execute=function, **options)
