"""Checks the options of McpTools."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from spanwise.tools.mcp_connection import Transport, http_transport, stdio_transport
from spanwise.tools.options import require


def choose_server(url: Any, headers: Any, command: Any, env: Any, cwd: Any) -> tuple[str, Transport]:
    """The server's name and its transport. The name leaves out paths and arguments, which can hold secrets."""
    if url is not None and command is None:
        _refuse_options("url", env=env, cwd=cwd)
        return _http_server(url, headers)
    if command and url is None:
        _refuse_options("command", headers=headers)
        return _stdio_server(command, env, cwd)
    raise ValueError('Give McpTools either url="..." or command=["program", "argument"].')


def _refuse_options(chosen: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"McpTools: {name} does not apply to a server that is given by {chosen}.")


def _is_text_mapping(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(part, str) for pair in value.items() for part in pair)


def _http_server(url: str, headers: Mapping[str, str] | None) -> tuple[str, Transport]:
    require(isinstance(url, str), "McpTools", "url", "a string", url)
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("McpTools: url must start with http:// or https://. For a program, use command=[...].")
    headers = {} if headers is None else headers
    require(_is_text_mapping(headers), "McpTools", "headers", "a dict of strings", headers)
    for name, value in headers.items():
        # The HTTP client's own error would quote the value.
        if not re.fullmatch(r"[\t -~]*", value.strip()):
            raise ValueError(f"McpTools: in headers, {name!r} holds a line break or a character that is not ASCII.")
    return parts.hostname, partial(http_transport, url.strip(), headers)


def _stdio_server(command: Sequence[Any], env: Mapping[str, str] | None, cwd: Any) -> tuple[str, Transport]:
    if isinstance(command, str):
        raise ValueError('McpTools: command is a list, as in command=["program", "argument"].')
    is_words = isinstance(command, Sequence) and all(isinstance(word, str | os.PathLike) for word in command)
    require(is_words, "McpTools", "command", "a list of strings", command)
    require(env is None or _is_text_mapping(env), "McpTools", "env", "a dict of strings", env)
    require(isinstance(cwd, str | os.PathLike | None), "McpTools", "cwd", "a path", cwd)
    words = list(map(os.fspath, command))
    return words[0], partial(stdio_transport, words, env, cwd and os.fspath(cwd))


def name_filter(include: Any) -> tuple[Callable[[str], Any], frozenset[str]]:
    """`include` as a function of a name, and the names that the server must have."""
    if include is None:
        return lambda name: True, frozenset()
    if callable(include):
        return include, frozenset()
    if isinstance(include, str):
        raise ValueError('McpTools: include is a list, as in include=["search"].')
    # A dict is refused because its values, such as False, would be ignored.
    is_list = isinstance(include, Iterable) and not isinstance(include, Mapping)
    names = list(include) if is_list else []
    is_names = is_list and all(isinstance(name, str) for name in names)
    require(is_names, "McpTools", "include", "a list of names or a function", include)
    return frozenset(names).__contains__, frozenset(names)
