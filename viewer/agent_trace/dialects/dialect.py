"""What a file under `sdks/` says about one SDK's spans, and the helpers that those files share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from agent_trace.spans import Attributes, Facts, Kind, SpanData, Usage

Keys = tuple[str, ...]
# Takes a value from a span, or gives None if it is not there.
Read = Callable[[SpanData], Any]
# The ranks. Frameworks come before the conventions, whose attributes they often misuse.
FRAMEWORK, CONVENTION, OLDER_CONVENTION = range(3)
# Larger counts and costs are nonsense, and their sums could overflow.
_LARGEST_AMOUNT = 10**15
# Steps of a flattened key that only name the kind of entry, as `message` does in `0.message.role`.
_WRAPPER_STEPS = ("message", "tool_call", "message_content", "tool", "document")


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect:
    """A span is read by each dialect that `recognises` its name and attribute keys. The lowest `rank` to answer wins.

    The index, which is built for every span, reads:

    - `kinds`: for an attribute, the kind that each of its values means, in lower case.
    - `labels`, `facts`, `usage`, `conversation`: the attributes that hold a label, or a field of `Facts` or `Usage`.
    - `identify`, which corrects the facts. It sees the attributes named above, and those that `identify_by` matches.
      Its result is cached by their values.
    - `count`, which corrects the usage. It sees the attributes that `count_by` matches.

    `content` is read only for spans that somebody looks at. `dialects.content` has its questions.
    """

    rank: int = FRAMEWORK
    recognises: Callable[[str, Collection[str]], bool] = lambda name, keys: True
    kinds: Mapping[str, Mapping[str, Kind]] = field(default_factory=dict)
    labels: Mapping[Kind, Keys] = field(default_factory=dict)
    facts: Mapping[str, Keys] = field(default_factory=dict)
    usage: Mapping[str, Keys] = field(default_factory=dict)
    conversation: Keys = ()
    identify: Callable[[Facts, Attributes], Facts] | None = None
    identify_by: str = ""
    count: Callable[[Usage, Facts, Attributes], Usage] | None = None
    count_by: str = ""
    content: Mapping[str, Read] = field(default_factory=dict)


def has_key(*prefixes: str) -> Callable[[str, Collection[str]], bool]:
    return lambda name, keys: any(key.startswith(prefixes) for key in keys)


def first(attributes: Attributes, *keys: str) -> Any:
    """The value of the first of these keys that has one. Some SDKs write their text as bytes, which are decoded."""
    value = next((attributes[key] for key in keys if attributes.get(key) is not None), None)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attribute(*keys: str) -> Read:
    return lambda span: first(span.attributes, *keys)


def at(value: Any, *path: str) -> Any:
    """What nested objects hold at `path`, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def to_amount(value: Any) -> float | None:
    """A cost or a count as a number. None if it is absent, negative or absurd."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number < _LARGEST_AMOUNT else None


def to_count(value: Any) -> int | None:
    return None if (number := to_amount(value)) is None else int(number)


def is_true(value: Any) -> bool:
    """Some backends store booleans as strings."""
    return str(value).lower() == "true"


def unflatten(attributes: Attributes, prefix: str) -> list[dict[str, Any]]:
    """The list of objects that keys such as `PREFIX.0.message.tool_calls.1.tool_call.id` spell out."""
    root: dict[str, Any] = {}
    for key, value in attributes.items():
        if key.startswith(prefix + "."):
            steps = key[len(prefix) + 1 :].split(".", 12)
            *path, last = [step for step in steps if step not in _WRAPPER_STEPS] or [""]
            branch: Any = root
            for step in path:
                branch = branch.setdefault(step, {}) if isinstance(branch, dict) else None
            if isinstance(branch, dict):
                branch[last] = value
    entries = _numbered_to_lists({key: value for key, value in root.items() if key.isdecimal()})
    return [entry for entry in entries if isinstance(entry, dict)]


def _numbered_to_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if all(key.isdecimal() for key in value):
        return [_numbered_to_lists(value[key]) for key in sorted(value, key=lambda key: (len(key), key))]
    return {key: _numbered_to_lists(each) for key, each in value.items()}
