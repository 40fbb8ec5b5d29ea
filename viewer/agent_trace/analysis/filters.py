"""The filter that the list of traces, `--where` and `load` share."""

import operator
import re
import time
from collections.abc import Callable
from typing import Any

from agent_trace import text
from agent_trace.analysis.search import contains, may_contain
from agent_trace.analysis.summaries import STATUSES, Summaries, Summary
from agent_trace.dialects.content import finite
from agent_trace.dialects.scores import Evaluation
from agent_trace.spans import SECOND, Attributes, Kind, Span, Trace, ViewerError

TERMS = (
    'words, "a phrase", agent:NAME, model:NAME, tool:NAME, service:NAME, conversation:ID, error:, error:TEXT, '
    "status:STATUS, since:1h, >2s, cost>0.01, tokens>5000, attr:KEY=VALUE, score:NAME<1, and -term to negate one"
)
_Test = Callable[[Trace], bool]
_QUOTED = re.compile('"[^"]*"?')
_TERM = re.compile(rf'(?:[^\s"]|{_QUOTED.pattern})+')
_COMPARISON = re.compile(r"(.*?)([<>!]=|[<>=])(.*)", re.DOTALL)
_QUANTITY = re.compile(r"\$?(\d[\d,]*\.?\d*|\.\d+)([a-z]*)")
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "!=": operator.ne,
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NANOSECONDS = {unit: round(seconds * SECOND) for unit, seconds in _SECONDS.items()}
# For each figure: how it is found, its units, and how to write it.
_FIGURES: dict[str, tuple[Callable[[Summary], float | None], dict[str, int], str]] = {
    "duration": (lambda summary: summary.duration, _NANOSECONDS, "a duration as >2s or <500ms"),
    "cost": (lambda summary: summary.usage.spent, {"": 1}, "a cost in dollars, as cost>0.01"),
    "tokens": (lambda summary: summary.usage.tokens, {"": 1, "k": 10**3, "m": 10**6}, "tokens as tokens>5000"),
}


class TraceFilter:
    """Terms that must all hold. One that is not understood raises `ViewerError`."""

    def __init__(self, query: str, summaries: Summaries) -> None:
        self.query = query
        self._summaries = summaries
        # The first score that a term names, in lower case.
        self.score_name = ""
        terms = _TERM.findall(query)
        if operators := [term for term in terms if term in ("AND", "OR", "NOT")]:
            raise ViewerError(f"there is no {operators[0]}: every term must hold. The terms are {TERMS}.")
        self._tests = [self._signed(term.lower()) for term in terms]
        self._verdicts: dict[str, tuple[int, bool]] = {}

    def admits(self, trace: Trace) -> bool:
        version = trace.version
        known = self._verdicts.get(trace.trace_id)
        if known is None or known[0] != version:
            known = self._verdicts[trace.trace_id] = version, all(test(trace) for test in self._tests)
        return known[1]

    def _signed(self, term: str) -> _Test:
        if term.startswith("-") and len(term) > 1:
            test = self._test(term[1:])
            return lambda trace: not test(trace)
        return self._test(term)

    def _test(self, term: str) -> _Test:
        plain = term.replace('"', "")
        if re.match(r"[<>]", term):
            return self._figure("duration", plain)
        named = re.match(r"([a-z_][\w.]*)(:|(?=[<>=]|!=))", term)
        if not named:
            if re.search(r"^'|[:=<>]", _QUOTED.sub("", term)):
                raise _not_a_term(plain)
            return _has_text(plain)
        field, value = named[1], plain[named.end() :]
        # Only a figure may come without a colon, as in `cost>0.01`.
        match field if named[2] or field in _FIGURES else None:
            case "duration" | "cost" | "tokens":
                return self._figure(field, value)
            case "agent" | "model" | "tool":
                return self._has_step(Kind(field), value)
            case "error":
                return _any_span(lambda trace, span: span.failed and contains(trace, span, value))
            case "status":
                return self._has_status(value)
            case "conversation":
                return lambda trace: any(value in each.lower() for each in trace.conversations)
            case "service":
                return lambda trace: any(value in _service(each) for each in _resources(trace))
            case "since":
                earliest = time.time_ns() - _quantity(value, _NANOSECONDS, "a time as since:30m, since:1h or since:7d")
                return lambda trace: trace.start >= earliest
            case "attr":
                return _has_attribute(value)
            case "score":
                return self._has_score(value)
        raise _not_a_term(plain)

    def _figure(self, name: str, comparison: str) -> _Test:
        figure, units, how = _FIGURES[name]
        parts = _COMPARISON.fullmatch(comparison)
        if not parts or parts[1]:
            raise ViewerError(f"write {how}")
        holds, bound = _OPERATORS[parts[2]], _quantity(parts[3], units, how)
        return lambda trace: (found := figure(self._summaries.of(trace))) is not None and holds(found, bound)

    def _has_step(self, kind: Kind, name: str) -> _Test:
        def test(trace: Trace) -> bool:
            # Only the tree knows what each span is, but few traces mention the name at all.
            mentions = {(span.facts.label, span.facts.agent) for span in list(trace.spans.values())}
            if not any(name in label.lower() or name in agent.lower() for label, agent in mentions):
                return False
            return any(each is kind and name in label.lower() for each, label in self._summaries.of(trace).steps)

        return test

    def _has_status(self, start: str) -> _Test:
        wanted = [status for status in STATUSES if status.startswith(start)]
        if len(wanted) != 1:
            raise ViewerError(f"{start!r} is not a status. They are {', '.join(STATUSES)}. The terms are {TERMS}.")
        return lambda trace: self._summaries.of(trace).status == wanted[0]

    def _has_score(self, condition: str) -> _Test:
        parts = _COMPARISON.fullmatch(condition)
        name, sign, bound = parts.groups() if parts else (condition, "", "")
        number = finite(bound)
        self.score_name = self.score_name or name
        if sign and (not name or not bound or (number is None and sign not in ("=", "!="))):
            raise ViewerError("write a score as score:NAME, score:NAME<1 or score:NAME=LABEL")

        def holds(score: Evaluation) -> bool:
            if name and score.name.lower() != name:
                return False
            if not sign:
                return True
            if number is None:
                return score.label is not None and bool(_OPERATORS[sign](score.label.lower(), bound))
            return score.value is not None and bool(_OPERATORS[sign](score.value, number))

        # Scores are log records, so a trace with none needs no summary.
        return lambda trace: bool(trace.logs) and any(map(holds, self._summaries.of(trace).scores))


def _not_a_term(term: str) -> ViewerError:
    return ViewerError(f"{term!r} is not a filter term; in double quotes it is searched for. The terms are {TERMS}.")


def _quantity(written: str, units: dict[str, int], how: str) -> float:
    parts = _QUANTITY.fullmatch(written)
    # A comma that does not set thousands apart may be a decimal one.
    if not parts or parts[2] not in units or not re.fullmatch(r"[\d.]*|[1-9]\d{0,2}(,\d{3})+(\.\d*)?", parts[1]):
        raise ViewerError(f"write {how}")
    return float(parts[1].replace(",", "")) * units[parts[2]]


def _any_span(test: Callable[[Trace, Span], bool]) -> _Test:
    return lambda trace: any(test(trace, span) for span in list(trace.spans.values()))


def _has_text(needle: str) -> _Test:
    in_spans = _any_span(lambda trace, span: contains(trace, span, needle))
    return lambda trace: (len(needle) >= 6 and trace.trace_id.startswith(needle)) or in_spans(trace)


def _resources(trace: Trace) -> list[Attributes]:
    return [origin.resource for origin in {span.origin for span in list(trace.spans.values())} if origin]


def _service(resource: Attributes) -> str:
    return text.as_text(resource.get("service.name")).lower()


def _has_attribute(condition: str) -> _Test:
    key, equals, wanted = condition.partition("=")
    if not key or re.search("[<>]|!$", key):
        raise ViewerError("write an attribute as attr:KEY=VALUE or attr:KEY")
    number = finite(wanted)

    def is_wanted(value: Any) -> bool:
        if isinstance(value, list):
            return any(map(is_wanted, value))
        return text.as_text(value).lower() == wanted or (isinstance(value, int | float) and value == number)

    def holds(attributes: Attributes) -> bool:
        return any(name.lower() == key and (not equals or is_wanted(value)) for name, value in attributes.items())

    # A number has many spellings, so only other values narrow the search.
    needles = [f'"{key}"', wanted] if wanted and number is None else [f'"{key}"']
    in_spans = _any_span(lambda trace, span: may_contain(span, *needles) and holds(span.read().attributes))
    return lambda trace: any(map(holds, _resources(trace))) or in_spans(trace)
