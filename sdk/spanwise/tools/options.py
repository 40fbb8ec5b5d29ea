"""Checks of the options that tools and toolsets share."""

import inspect
from collections.abc import Sequence


def require(is_valid: bool, owner: str, option: str, expected: str, value: object) -> None:
    """Names only the type of a wrong value, since the value may be a secret."""
    if not is_valid:
        raise TypeError(f"{owner}: {option} must be {expected}; this {type(value).__name__} is not.")


def closest(name: str, known: Sequence[str], similarity: float) -> str | None:
    """The known name that this one may be a misspelling of. `similarity` is the least that counts, from 0 to 1."""
    import difflib

    matches = difflib.get_close_matches(name, known, n=1, cutoff=similarity)
    return matches[0] if matches else None


def check_timeout(owner: str, timeout: object) -> None:
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    require(is_number, owner, "timeout", "a number of seconds", timeout)
    if isinstance(timeout, int | float) and not timeout > 0:
        raise ValueError(f"{owner}: timeout must be above 0.")


def check_flag_or_function(owner: str, option: str, value: object) -> None:
    # A class is callable, but calling it gives an instance and not an answer.
    is_function = callable(value) and not isinstance(value, type)
    require(isinstance(value, bool) or is_function, owner, option, "True, False or a function", value)


def check_enabled(owner: str, enabled: object) -> None:
    check_flag_or_function(owner, "enabled", enabled)
    if callable(enabled):
        check_takes(owner, "enabled", enabled, "ctx")


def check_takes(owner: str, option: str, function: object, *names: str) -> None:
    """Refuse a function that cannot be called with these arguments, in this order."""
    try:
        inspect.signature(function).bind(*names)  # type: ignore[arg-type]
    except (NameError, ValueError):
        # Its signature cannot be read, as with some built-in functions.
        return
    except TypeError:
        raise TypeError(f"{owner}: {option} must be a function that takes ({', '.join(names)}).") from None
