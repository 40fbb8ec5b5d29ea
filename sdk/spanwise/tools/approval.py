"""Approval rules. A rule that cannot get what it asks for is refused when it is given, not skipped when it matters."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from spanwise.threads import resolved
from spanwise.tools.context import RunContext
from spanwise.tools.options import check_flag_or_function, closest
from spanwise.tools.signature import Signature

# What other SDKs call needs_approval.
_SYNONYMS = re.compile(r"(need|require)s?_?(approval|confirmation)s?|approvals?_?(required|needed)", re.IGNORECASE)


class ArgumentRule:
    """A function tool's rule: it takes any of the tool's `arguments` by name, and optionally the context."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[str], owner: str) -> None:
        self._function = function
        self._signature = signature = Signature(function, f"{owner}: needs_approval")
        named = [parameter.name for parameter in signature.visible]
        unclaimed = [name for name in arguments if name not in named]
        for parameter in signature.visible:
            if parameter.name in arguments:
                continue
            # A parameter with a default may be the rule's own, as in `lambda amount, limit=limit: ...`. It is refused
            # only if it looks like a misspelt argument, or might be a context.
            is_misspelt = closest(parameter.name, unclaimed, 0.8) is not None
            if parameter.default is parameter.empty or is_misspelt or parameter.name in signature.unresolved:
                raise TypeError(
                    f"{owner}: needs_approval asks for {parameter.name}. "
                    f"It takes a RunContext, and arguments by name, from: {', '.join(arguments) or 'none'}."
                )
        wanted = arguments if signature.takes_any_keyword else named
        self._names = [name for name in wanted if name in arguments and name not in signature.bound]

    async def applies(self, arguments: Mapping[str, Any], context: RunContext[Any]) -> bool:
        keywords = {name: arguments[name] for name in self._names} | self._signature.context_keywords(context)
        return bool(await resolved(self._function(**keywords)))


def check_toolset_rule(owner: str, rule: Any) -> None:
    """A toolset's rule is a flag, or is called as `rule(name, arguments)`."""
    check_flag_or_function(owner, "needs_approval", rule)
    if not callable(rule):
        return
    try:
        given = list(inspect.signature(rule).bind("name", {}).arguments)
    except NameError:  # Its annotations use a name that is imported only for type checking.
        return
    except TypeError:
        given = []
    is_swapped = given[1:] == ["name"]
    if not given or "ctx" in given or is_swapped:
        raise TypeError(f"{owner}: needs_approval must take a tool's name and its arguments, in that order.")


def check_toolset(toolset: object) -> None:
    """Refuse a toolset whose `needs_approval` is misspelt or cannot work."""
    owner = type(toolset).__name__
    attributes = dir(toolset)
    # Not getattr with a default, which would take an AttributeError inside a property for "no approval".
    declared = "needs_approval" in attributes or hasattr(toolset, "needs_approval")
    rule = toolset.needs_approval if declared else False  # type: ignore[attr-defined]
    check_toolset_rule(owner, rule)
    if rule is False and (misspelt := next(filter(_resembles_needs_approval, attributes), None)):
        raise TypeError(f"{owner} has {misspelt}, which nothing reads. Did you mean needs_approval?")


@lru_cache(maxsize=4096)
def _resembles_needs_approval(name: str) -> bool:
    if name == "needs_approval" or name.startswith("_"):
        return False
    return bool(_SYNONYMS.fullmatch(name) or closest(name.lower(), ["needs_approval"], 0.85))
