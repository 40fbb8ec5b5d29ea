"""Every dialect under `sdks/`, compiled into one look-up from a span's name and attribute keys to how it is read."""

import importlib
import pkgutil
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

from msgspec import Struct, ValidationError
from msgspec.json import Decoder
from msgspec.structs import replace

from agent_trace.dialects import sdks
from agent_trace.dialects.dialect import Dialect, first, to_amount, to_count
from agent_trace.spans import NO_USAGE, Attribute, Attributes, Facts, Kind, Usage

DIALECTS: list[Dialect] = sorted(
    (importlib.import_module(f"{sdks.__name__}.{each.name}").DIALECT for each in pkgutil.iter_modules(sdks.__path__)),
    key=attrgetter("rank"),
)
_TOKEN_KEY = re.compile(r"(input|output|prompt|completion)[._]?tokens?(_?count)?$|tokens?[._](in|out)(put)?$", re.I)
_MODEL_KEY = re.compile(r"(^|\.)(llm|gen_?ai)[._]|[._](prompt|completion)s?$", re.I)
# Longer values hold content, which seldom comes twice, so the facts that follow from them are not cached.
_LONGEST_CACHED = 1000
_NO_AMOUNTS: list[Any] = [None] * len(Usage.__struct_fields__)


class _Scalar(Struct, rename="camel", gc=False):
    """An OTLP value. It is empty for an array or a map."""

    string_value: str | None = None
    int_value: str | int | float | None = None
    double_value: float | str | None = None
    bool_value: bool | None = None


_decode_scalar = Decoder(_Scalar | None).decode
_decode_scalars = Decoder(list[_Scalar | None]).decode


def _plain(scalar: _Scalar | None) -> Any:
    """An integer may still be a string, as OTLP spells it."""
    if scalar is None:
        return None
    if scalar.int_value is not None:
        return scalar.int_value
    return scalar.string_value or scalar.bool_value or scalar.double_value


def _cost(value: bytes) -> float | None:
    return to_amount(_plain(_decode_scalar(value)))


@lru_cache(maxsize=4096)
def _count(value: bytes) -> int | None:
    return to_count(_plain(_decode_scalar(value)))


class _Plan:
    """How to read the spans that have one name and one list of keys. Numbers are positions in that list."""

    def __init__(self, name: str, *keys: str) -> None:
        self.name, self.keys = name, keys
        places = {key: place for place, key in enumerate(keys)}
        self.dialects = [dialect for dialect in DIALECTS if dialect.recognises(name, places)]

        def places_of(groups: Iterable[Iterable[str]]) -> list[int]:
            return list(dict.fromkeys(places[key] for group in groups for key in group if key in places))

        def matching(pattern: str) -> list[str]:
            return list(filter(re.compile(pattern).fullmatch, keys)) if pattern else []

        # The attributes from which the span's facts follow.
        self.identity = places_of(
            group for dialect in self.dialects for group in (_table_keys(dialect), matching(dialect.identify_by))
        )
        self.conversation = places_of(dialect.conversation for dialect in self.dialects)
        # For each field of `Usage` that the span has: the field's position, its decoder, and the attribute.
        self.usage = [
            (number, _cost if field == "cost" else _count, found[0])
            for number, field in enumerate(Usage.__struct_fields__)
            if (found := places_of(dialect.usage.get(field, ()) for dialect in self.dialects))
        ]
        self.counters = [
            (dialect.count, places_of([matching(dialect.count_by)]))
            for dialect in reversed(self.dialects)
            if dialect.count
        ]
        self.unread_tokens = not (self.usage or self.counters) and any(map(_TOKEN_KEY.search, keys))


@cache
def _table_keys(dialect: Dialect) -> list[str]:
    return [*dialect.kinds, *(key for keys in (*dialect.labels.values(), *dialect.facts.values()) for key in keys)]


_plan = lru_cache(maxsize=1024)(_Plan)


def dialects_of(name: str, keys: Iterable[str]) -> list[Dialect]:
    return _plan(name, *keys).dialects


def interpret(name: str, attributes: list[Attribute], retries: int) -> tuple[Facts, Usage, Any]:
    """The facts, usage and conversation id. This runs for every span loaded, so it decodes as little as it can."""
    plan = _plan(name, *[each.key for each in attributes])
    identity = b",".join([attributes[place].value for place in plan.identity])
    facts = (_cached_facts if len(identity) < _LONGEST_CACHED else _facts)(plan, retries, identity)
    usage, conversation = NO_USAGE, None
    if plan.usage or plan.counters:
        amounts = _NO_AMOUNTS.copy()
        for number, read, place in plan.usage:
            amounts[number] = read(bytes(attributes[place].value))
        usage = Usage(*amounts)
        for count, places in plan.counters:
            usage = count(usage, facts, {plan.keys[p]: _plain(_decode_scalar(attributes[p].value)) for p in places})
        if usage == NO_USAGE:
            usage = NO_USAGE  # the one instance, which other code tests for with `is`
    for place in plan.conversation:
        conversation = conversation or _plain(_decode_scalar(attributes[place].value))
    return facts, usage, conversation


def _facts(plan: _Plan, retries: int, identity: bytes) -> Facts:
    try:
        values = map(_plain, _decode_scalars(b"[" + identity + b"]"))
    except ValidationError as error:
        raise ValueError(f"an attribute of the span {plan.name!r} is not an OTLP value") from error
    attributes = dict(zip((plan.keys[place] for place in plan.identity), values, strict=True))
    fields: dict[str, Any] = {}
    for dialect in reversed(plan.dialects):
        fields |= {field: str(found) for field, keys in dialect.facts.items() if (found := first(attributes, *keys))}
    known = _kind(plan.dialects, attributes)
    # The oldest conventions name no operation.
    kind = known or (Kind.MODEL if "model" in fields else Kind.OTHER)
    unread = ""
    if plan.unread_tokens:
        unread = "tokens"
    elif not known and any(map(_MODEL_KEY.search, plan.keys)):
        unread = "content"
    facts = Facts(kind, plan.name, _label(plan, kind, attributes, fields), retries=retries, unread=unread, **fields)
    for dialect in reversed(plan.dialects):
        if dialect.identify:
            facts = dialect.identify(facts, attributes)
    return _interned(replace(facts, label=facts.name) if facts.kind is Kind.WRAPPER else facts)


_cached_facts = lru_cache(maxsize=8192)(_facts)


@lru_cache(maxsize=1024)
def _interned(facts: Facts) -> Facts:
    """The same instance for equal facts, which saves memory."""
    return facts


def _kind(dialects: list[Dialect], attributes: Attributes) -> Kind | None:
    kinds = (table.get(str(attributes.get(key)).lower()) for each in dialects for key, table in each.kinds.items())
    return next(filter(None, kinds), None)


def _label(plan: _Plan, kind: Kind, attributes: Attributes, fields: dict[str, str]) -> str:
    keys = (key for dialect in plan.dialects for key in dialect.labels.get(kind, ()))
    named = fields.get({Kind.AGENT: "agent", Kind.MODEL: "model"}.get(kind, "")) or first(attributes, *keys)
    if named or kind not in (Kind.AGENT, Kind.MODEL, Kind.TOOL):
        return str(named or plan.name)
    return plan.name.removeprefix("invoke_agent ").removeprefix("execute_tool ").removeprefix("chat ")
