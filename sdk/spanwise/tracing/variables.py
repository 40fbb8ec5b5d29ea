"""Reads OpenTelemetry's environment variables. OTel ignores what it does not understand; here that is an error."""

import difflib
import math
import os
from collections.abc import Collection

_CAPTURE_MODES = ("span_only", "span_and_event", "event_only", "no_content", "true", "false")
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# Close enough for a slip of a letter or two, and not for another SDK's variable with the same prefix.
_MISSPELLING_CLOSENESS = 0.93


def text(name: str) -> str | None:
    """The variable's value. An empty one counts as unset."""
    return os.environ.get(name, "").strip() or None


def choices(name: str, allowed: Collection[str]) -> list[str]:
    """The words of a comma-separated variable, in lower case."""
    words = (text(name) or "").lower().replace(",", " ").split()
    if any(word not in allowed for word in words) or ("none" in words and len(words) > 1):
        raise ValueError(f"{name} is {text(name)!r}. Use one of: {', '.join(allowed)}.")
    return words


def choice(name: str, allowed: Collection[str]) -> str | None:
    """The variable's one word, in lower case."""
    words = choices(name, allowed)
    if len(words) > 1:
        raise ValueError(f"{name} is {text(name)!r}. Use only one of them.")
    return words[0] if words else None


def flag(name: str) -> bool | None:
    word = choice(name, ("true", "false"))
    return None if word is None else word == "true"


def number(name: str, lowest: float, highest: float) -> float | None:
    if (given := text(name)) is None:
        return None
    try:
        value = float(given)
    except ValueError:
        value = math.nan
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {given!r}. Use a number from {lowest:g} to {highest:g}.")
    return value


def check_spelling() -> None:
    """Refuse an unknown content mode, and a misspelt `OTEL_*` name unless the right one is set too."""
    from opentelemetry import environment_variables as api_names
    from opentelemetry.sdk import environment_variables as sdk_names

    choice(_CAPTURE, _CAPTURE_MODES)
    known = {name for name in (*dir(api_names), *dir(sdk_names), _CAPTURE) if name.startswith("OTEL_")}
    for name in os.environ.keys() - known:
        if name.startswith("OTEL_"):
            for meant in difflib.get_close_matches(name, known, 1, _MISSPELLING_CLOSENESS):
                if meant not in os.environ:
                    raise ValueError(f"{name} is set, but is no OpenTelemetry variable. Did you mean {meant}?")
