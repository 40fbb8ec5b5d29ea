"""Finds middleware's hooks, calls them, and decides what happens when one raises."""

import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from spanwise.errors import AgentError, MiddlewareError, ToolError
from spanwise.items import Item, ToolUse
from spanwise.threads import resolved
from spanwise.tools.options import closest

logger = logging.getLogger("spanwise.middleware")

HOOK_NAMES = (
    "before_agent",
    "before_model",
    "after_model",
    "on_model_error",
    "before_tool",
    "after_tool",
    "on_item",
    "on_commit",
    "after_agent",
)
# For each hook, the middleware that has it, in order.
HookTable = Mapping[str, Sequence[object]]
# These can refuse or redact, and what they return is never read.
_GUARDS = ("before_agent", "before_model", "after_model", "before_tool", "after_tool")
_EMPTY_TABLE: HookTable = dict.fromkeys(HOOK_NAMES, ())


def placeholder(method: Callable[..., Any]) -> Any:
    """Marks a hook of the Middleware base class, which does nothing and need not be called."""
    method.is_placeholder = True  # type: ignore[attr-defined]
    return method


def hook_table(middleware: Sequence[object]) -> HookTable:
    if not middleware:
        return _EMPTY_TABLE
    table: dict[str, list[object]] = {name: [] for name in HOOK_NAMES}
    for one in middleware:
        _refuse_misspelt_hooks(one)
        names = [name for name in HOOK_NAMES if _has_hook(one, name)]
        if not names or isinstance(one, type):
            raise TypeError(f"{one!r} is not middleware. Pass an instance that has any of: {', '.join(HOOK_NAMES)}.")
        for name in names:
            table[name].append(one)
    return table


def _has_hook(middleware: object, name: str) -> bool:
    method = getattr(middleware, name, None)
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        raise TypeError(f"{type(middleware).__name__}.{name} has a yield, so calling it would not run it.")
    return method is not None and getattr(method, "is_placeholder", None) is not True


def _refuse_misspelt_hooks(middleware: object) -> None:
    for name in dir(middleware):
        meant = _probably_meant(name)
        if meant and (meant == "critical" or callable(getattr(middleware, name, None))):
            raise TypeError(
                f"{type(middleware).__name__}.{name} would be ignored. Did you mean {meant}? "
                "If it is a helper of your own, start its name with an underscore."
            )


@lru_cache(maxsize=4096)
def _probably_meant(name: str) -> str | None:
    if name.startswith("_") or name in (*HOOK_NAMES, "critical"):
        return None
    if name.lower().startswith(("before", "after", "on_", "pre_", "post_")):
        # It sounds like a hook, however far it is from one of ours.
        return closest(name.lower(), HOOK_NAMES, 0.0)
    return closest(name.lower(), (*HOOK_NAMES, "critical"), 0.82)


class _IgnoredResult(TypeError):
    """It ends the run even if the middleware is not critical."""


def _refuse_ignored_result(hook: str, returned: object, arguments: Sequence[object]) -> None:
    """A refusal or a redaction that relies on a returned value would do nothing."""
    # A count, such as the one that `file.write` gives, can be neither.
    is_harmless = returned is True or type(returned) is int or _is_among(returned, arguments)
    if hook in _GUARDS and not is_harmless:
        what = "False" if returned is False else f"a new {type(returned).__name__}"
        raise _IgnoredResult(f"It returned {what}, which nothing reads. Edit in place, or raise ToolError to refuse.")


def _is_among(wanted: object, candidates: Sequence[object]) -> bool:
    """Like `in`, but by identity: two middleware objects may be equal and still both count."""
    return any(candidate is wanted for candidate in candidates)


class Hooks:
    """One run's hooks."""

    def __init__(self, table: HookTable, *, may_join: bool) -> None:
        self.table = table
        # Whether the run has any, or could get some from an agent that takes over.
        self.any = may_join or table is not _EMPTY_TABLE
        # What a critical hook ended the run with.
        self.failure: BaseException | None = None

    def connect(
        self,
        context: Any,
        raise_if_fatal: Callable[[BaseException], None],
        trace_failure: Callable[[str, BaseException], None],
    ) -> None:
        """Call it before the first hook. A run with none skips it, and so never builds their `context`."""
        self.context, self._raise_if_fatal, self._trace_failure = context, raise_if_fatal, trace_failure
        # Specialists' middleware whose before_agent has passed. It is not called again at a second handoff.
        self._started: list[object] = []
        # New items that on_item hooks have yet to hear of.
        self._unannounced: deque[Item] = deque()

    def note_items(self, items: Iterable[Item]) -> None:
        if self.table["on_item"]:
            # on_item hears of a call once, so a status that it stored would go stale.
            self._unannounced += (one.replace(call_status=None) if isinstance(one, ToolUse) else one for one in items)

    async def announce_items(self) -> None:
        # Only those that are here now, since a hook may add more. A parallel call may take some meanwhile.
        for _ in range(len(self._unannounced)):
            if self._unannounced:
                await self.call("on_item", self._unannounced.popleft())

    async def join(self, first: HookTable, specialist: HookTable) -> None:
        """Use the first agent's hooks, and after them those of the specialist that is taking over."""
        # Specialists that are no longer on duty still get their after_agent.
        staying = {**first, "after_agent": self.table["after_agent"]}
        self.table = {
            hook: [*staying[hook], *(one for one in specialist[hook] if not _is_among(one, staying[hook]))]
            for hook in HOOK_NAMES
        }
        for middleware in specialist["before_agent"]:
            if not _is_among(middleware, [*first["before_agent"], *self._started]):
                await self.call_one(middleware, "before_agent")
                self._started.append(middleware)

    async def call(self, hook: str, *arguments: Any) -> bool:
        """Call this hook of each middleware, in order. Returns whether any of them returned True."""
        any_true = False
        for middleware in self.table[hook]:
            if await self.call_one(middleware, hook, *arguments) is True:
                any_true = True
        return any_true

    async def call_one(self, middleware: object, hook: str, *arguments: Any) -> object:
        try:
            returned = await resolved(getattr(middleware, hook)(self.context, *arguments))
            if returned is not None:
                _refuse_ignored_result(hook, returned, arguments)
            return returned
        except Exception as error:
            self._raise_if_fatal(error)
            if hook == "before_tool" and isinstance(error, ToolError):
                raise
            name = f"{type(middleware).__name__}.{hook}"
            self._trace_failure(name, error)
            is_refusal = hook in _GUARDS and isinstance(error, ToolError | _IgnoredResult)
            if is_refusal or hook == "on_commit" or getattr(middleware, "critical", False):
                if isinstance(error, AgentError):
                    self.failure = error
                    raise
                self.failure = MiddlewareError(f"{name} ended the run: {error!r}")
                raise self.failure from error
            logger.exception("%s raised.", name)
            if hook == "before_tool":
                raise ToolError("This call was refused.") from None
            return None
