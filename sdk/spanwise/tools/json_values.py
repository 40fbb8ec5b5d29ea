"""Writes any value as JSON. A part that has no JSON costs only itself, and no object's repr is ever shown."""

import copy
import dataclasses
import sys
from collections import UserString, deque
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from spanwise.items import encodable

# A collection such as a range may be far too large to build.
_MAX_ELEMENTS = 1_000_000


class JsonWriter:
    """For one value. Afterwards it says what had to be replaced."""

    def __init__(self) -> None:
        # The types of the parts that are given as "<type>".
        self.left_out: list[str] = []
        self.has_replaced_characters = False

    def write(self, value: object) -> str:
        import pydantic_core

        if isinstance(value, Iterator):
            value = list(value)  # It may have to be read twice.
        try:
            return pydantic_core.to_json(value, fallback=self._convert).decode()
        except ValueError:
            # pydantic asks the fallback only about unknown types, and gives up on bytes or text that are not UTF-8.
            mended = self._mend(value)
            return pydantic_core.to_json(mended, fallback=lambda part: self._mend(self._convert(part))).decode()

    def _leave_out(self, part: object) -> str:
        # Only the type: an object's repr can hold a secret.
        self.left_out.append(type(part).__name__)
        return f"<{type(part).__name__}>"

    def _convert(self, part: Any) -> object:
        """An object of a type that pydantic does not know, as one that it does."""
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(part, numpy.generic | numpy.ndarray):
            return _from_numpy(part)
        # Only what declares itself a collection. Anything else that can be iterated may be a query or a stream.
        if isinstance(part, Mapping | Sequence | Set | MappingView):
            with suppress(Exception):
                if len(part) <= _MAX_ELEMENTS:
                    return _contents(part)
        return self._leave_out(part)

    def _mend(self, part: Any) -> Any:
        """A copy with only UTF-8 in it. Models keep their types, so that what they hide or mask stays so."""
        if isinstance(part, str | PurePath):
            text = encodable(str(part))
            if text == str(part):
                return part
            self.has_replaced_characters = True
            return text if isinstance(part, str) else type(part)(text)
        if isinstance(part, bytes | bytearray):
            try:
                part.decode()
            except UnicodeDecodeError:
                return self._leave_out(part).encode()
            return part
        if isinstance(part, dict):
            return _keyed([(self._mend(key), self._mend(value)) for key, value in part.items()])
        for container in (list, tuple, set, frozenset, deque):
            if isinstance(part, container):
                return container(map(self._mend, part))
        if isinstance(part, Iterator):
            return self._leave_out(part)  # The first try may have used some of it up.
        return self._mend_fields(part)

    def _mend_fields(self, part: Any) -> Any:
        import pydantic

        if isinstance(part, pydantic.BaseModel):
            # A model may have its own way to write bytes.
            with suppress(ValueError):
                part.model_dump_json(fallback=self._convert)
                return part
            return part.model_copy(update={name: self._mend(value) for name, value in part})
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            mended = copy.copy(part)
            for field in dataclasses.fields(part):
                # This works on a frozen dataclass too.
                object.__setattr__(mended, field.name, self._mend(getattr(part, field.name)))
            return mended
        return part


def _contents(collection: Any) -> object:
    if isinstance(collection, Mapping):
        return dict(collection)
    if isinstance(collection, UserString | memoryview):
        # Text and bytes are sequences too, but mean nothing element by element.
        return collection.data if isinstance(collection, UserString) else bytes(collection)
    if hasattr(collection, "keys"):
        # A database's row, which names its values.
        return _keyed(list(zip(collection.keys(), collection, strict=True)))
    return list(collection)


def _keyed(pairs: list[tuple[Any, Any]]) -> object:
    """A dict, or the pairs themselves if a dict would lose one, as with two columns of one name."""
    keyed = dict(pairs)
    return keyed if len(keyed) == len(pairs) else pairs


def _from_numpy(value: Any) -> object:
    if value.dtype.kind in "mM":
        # tolist would give some times and durations as bare counts of nanoseconds.
        return [_from_numpy(part) for part in value] if value.ndim else str(value)
    if value.dtype.kind == "f" and value.dtype.itemsize != 8:
        # By way of text, so that a float32 of 0.1 is not shown as 0.10000000149011612.
        return value.astype(str).astype(float).tolist()
    return value.tolist()
