"""Digests of agents and scorers, which tell whether stored results came from the same ones.

They cover code and the constants that it names. They cannot see what that code reads from a file or a server.
"""

import dataclasses
import dis
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import pairwise
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from urllib.parse import urlsplit

from spanwise.agent import Agent
from spanwise.models import Model
from spanwise.tools import McpTools

_SCALARS = (str, bytes, int, float, type(None), Enum, PurePath)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def digest(value: object) -> str:
    return hashlib.sha256(ascii(_describe(value, {})).encode()).hexdigest()[:16]


def agent_parts(agent: Agent[Any]) -> dict[str, object]:
    """What decides how the agent behaves, with all those that it can call or hand off to."""
    specs = agent.reachable_specs()
    return {
        "instructions": [(spec.name, spec.instructions) for spec in specs],
        "models": [(spec.models, spec.config, spec.retry_strategy) for spec in specs],
        "tools": [(spec.tools, spec.toolsets, spec.provider_tools) for spec in specs],
        "output": [(spec.output_tool and spec.output_tool.definition, spec.validators) for spec in specs],
        "middleware": [spec.hooks for spec in specs],
    }


def _describe(value: Any, seen: dict[int, Any]) -> object:
    """The value as plain data that is the same in every process.

    `seen` ends cycles. It keeps the objects alive, because it is keyed by their `id()`.
    """
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, Mapping):
        return [_describe(pair, seen) for pair in value.items()]
    if isinstance(value, list | tuple):
        return [_describe(element, seen) for element in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_describe(element, {})) for element in value)
    if id(value) in seen:
        return "described already"
    seen[id(value)] = value
    try:
        return _describe(_parts(value), seen)
    except Exception:
        # Such as a proxy for the current web request, which raises when it is looked at. That must not stop the work.
        return type(value).__name__


def _parts(value: Any) -> object:
    """The pieces of an object that decide how it behaves."""
    if isinstance(value, Agent):
        return agent_parts(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, _constants(_names_read(value))
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        if _is_library(value.__module__):
            return value.__name__, None
        return value.__name__, (value.__bases__, _constants(_fields(value)))
    if isinstance(value, McpTools):
        return repr(value)
    if _is_model(value):
        return _model_parts(value)
    if dataclasses.is_dataclass(type(value)):
        return type(value), [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    # Such as a compiled pattern or a date, unless its repr has an address, which differs in each process.
    if not hasattr(value, "__dict__") and "0x" not in repr(value):
        return repr(value)
    # A pydantic model is a value, as a dataclass is. Of other objects, only what looks like a setting counts.
    is_pydantic = hasattr(type(value), "model_dump")
    return type(value), list(_fields(value)) if is_pydantic else _constants(_fields(value))


def _model_parts(model: Any) -> object:
    route = getattr(model, "_route", None)
    if route is None:
        return model.provider, model.name, getattr(model, "server", None)
    # The path may choose a deployment. The query may hold a key, whose renewal is no new version.
    url = urlsplit(route.endpoint.custom_url() or "")
    return model.provider, model.name, model.server, url.path, route.options


def _is_model(value: Any) -> bool:
    # A mock has every attribute, but its class does not.
    return hasattr(type(value), "stream") and isinstance(value, Model)


def _fields(owner: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes and methods. The private attributes of a library's objects are their state, and are left out."""
    is_users_object = not isinstance(owner, type) and not _is_library(type(owner).__module__)
    for name, value in getattr(owner, "__dict__", {}).items():
        if is_users_object or inspect.isroutine(value) or not name.startswith("_"):
            yield name, value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _constants(named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Leaves out what a run may change, such as a cache or a client. A name in capitals counts as a constant."""
    return [(name, value) for name, value in named if name.isupper() or _is_constant(value)]


def _is_constant(value: Any) -> bool:
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return is_frozen or callable(value) or _is_model(value) or isinstance(value, (*_SCALARS, tuple, frozenset, Agent))


def _names_read(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables of other scopes that it reads, and does not itself assign to."""
    code = function.__code__
    instructions = list(_instructions(code))
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        is_empty = cell == CellType()
        if name not in assigned and not is_empty:
            yield name, cell.cell_contents
    if _is_library(function.__globals__.get("__name__", "")):
        return
    for each, following in pairwise(instructions):
        if each.opname == "LOAD_GLOBAL" and each.argval in function.__globals__ and each.argval not in assigned:
            value = function.__globals__[each.argval]
            if not isinstance(value, ModuleType):
                yield each.argval, value
            elif following.opname in ("LOAD_ATTR", "LOAD_METHOD") and not _is_library(value.__name__):
                yield following.argval, getattr(value, following.argval, None)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return package == "spanwise" or package in sys.stdlib_module_names or path.startswith(_LIBRARY_FOLDERS)
