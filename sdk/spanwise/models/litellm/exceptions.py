"""Finds the real cause behind one of litellm's exceptions."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from spanwise.errors import FailureKind, ModelFailure
from spanwise.models.failures import classify, cut_stream

_BY_CLASS: tuple[tuple[FailureKind, str], ...] = (
    ("timeout", "Timeout"),
    ("network", "ConnectError|ReadError|WriteError|ProtocolError|Disconnected"),
    ("auth", "RefreshError|CredentialsError"),
)


def _chain(error: BaseException | None, stop: BaseException | None) -> Iterator[Any]:
    seen = {id(stop)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, "original_exception", None) or error.__cause__ or error.__context__


def classify_exception(error: Exception, callers_error: BaseException | None) -> ModelFailure:
    """litellm's class and status are often its own guess. The real ones are further down the chain."""
    chain = list(_chain(error, callers_error))
    names = " ".join(type(link).__name__ for link in chain)
    for link in reversed(chain):
        if type(link).__name__.endswith("HTTPStatusError"):
            text = ""
            with suppress(Exception):
                text = link.response.text
            return classify(link.response.status_code, text or str(error), link.response.headers)
    for kind, pattern in _BY_CLASS:
        if re.search(pattern, names):
            return ModelFailure(kind, f"{type(chain[-1]).__name__}: {chain[-1]}")
    if isinstance(chain[-1], StopAsyncIteration):
        return cut_stream(received_any=True)
    status = getattr(chain[-1], "status_code", None)
    # 500 is what litellm says when it does not know.
    is_real_status = isinstance(status, int) and status >= 400 and status != 500
    return classify(status if is_real_status else None, str(chain[-1]))
