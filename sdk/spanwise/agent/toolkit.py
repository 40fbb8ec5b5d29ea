"""Sorts and checks what an agent is given as `tools`."""

from collections.abc import Iterable
from functools import partial
from types import NoneType
from typing import Any, NamedTuple, get_args, get_origin

from spanwise.items import ProviderTool
from spanwise.tools import Tool, Tools
from spanwise.tools.approval import check_toolset
from spanwise.tools.callee import Callee
from spanwise.tools.typed import Needs, PlainFunction

ToolLike = Callee[Needs] | Tools | ProviderTool | PlainFunction | partial[Any] | type


class Toolkit(NamedTuple):
    tools: list[Callee]
    toolsets: list[Tools]
    provider_tools: list[ProviderTool]


def sort_tools(given: Iterable[Any]) -> Toolkit:
    kit = Toolkit([], [], [])
    for entry in given:
        if isinstance(entry, Callee):
            kit.tools.append(entry)
        elif isinstance(entry, ProviderTool):
            kit.provider_tools.append(entry)
        elif isinstance(entry, list | tuple):
            inner = sort_tools(entry)
            kit.tools.extend(inner.tools)
            kit.toolsets.extend(inner.toolsets)
            kit.provider_tools.extend(inner.provider_tools)
        elif isinstance(entry, Tools):
            check_toolset(entry)
            kit.toolsets.append(entry)
        elif callable(entry):
            kit.tools.append(Tool(execute=entry))
        else:
            hint = "Pass agent.as_tool()." if hasattr(entry, "as_tool") else "Pass a function, a Tool or a toolset."
            raise TypeError(f"{entry!r} is not a tool. {hint}")
    return kit


def check_works_without_deps(agent_name: str, deps_type: Any) -> None:
    if deps_type not in (None, Any, object, NoneType) and NoneType not in get_args(deps_type):
        raise TypeError(f"{agent_name} needs deps=, of the type {getattr(deps_type, '__name__', deps_type)}.")


def check_deps(agent_name: str, deps_type: Any, wanted_by: str, wanted: Any) -> None:
    """A type checker cannot see the deps of a bare function, so classes that plainly differ are refused here."""
    given_class, wanted_class = get_origin(deps_type) or deps_type, get_origin(wanted) or wanted
    if _is_plain_class(given_class) and _is_plain_class(wanted_class) and not issubclass(given_class, wanted_class):
        raise TypeError(
            f"{wanted_by} wants deps of the type {wanted_class.__name__}, but {agent_name} has {given_class.__name__}."
        )


def _is_plain_class(candidate: Any) -> bool:
    """Whether `issubclass` can judge it. It cannot judge Any, a union, a protocol or a TypedDict."""
    if not isinstance(candidate, type) or candidate.__module__ in ("typing", "types"):
        return False
    return not getattr(candidate, "_is_protocol", False) and not hasattr(candidate, "__required_keys__")
