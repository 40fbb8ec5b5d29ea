"""How a request proves who sent it, and how that is kept out of errors."""

import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence

from spanwise.errors import ModelFailure
from spanwise.models.endpoint import first_set
from spanwise.models.providers import Provider
from spanwise.threads import resolved, run_in_thread

KeySource = str | Callable[[], str | Awaitable[str]] | None

_SECRET_NAME = re.compile(r"(key|token|secret|password)$", re.IGNORECASE)


def missing_key(variables: Sequence[str]) -> ModelFailure:
    return ModelFailure("auth", f"There is no API key. Set {' or '.join(variables)}, or pass api_key=.")


class ApiKey:
    """The key given, the one that a function gives for each attempt, or the one in the provider's variable."""

    def __init__(self, provider: Provider, source: KeySource) -> None:
        if not isinstance(source, str | None) and not callable(source):
            raise TypeError(f"api_key must be a string, or a function that returns one. Got {type(source).__name__}.")
        self._provider = provider
        self._source = source.strip() if isinstance(source, str) else source

    def is_set(self) -> bool:
        return bool(self._source or first_set(self._provider.key_variables))

    async def prepare(self) -> None:
        if self._provider.key_variables and not self.is_set():
            raise missing_key(self._provider.key_variables)

    async def key(self) -> str | None:
        source = self._source
        key = await _call(source) if callable(source) else source or first_set(self._provider.key_variables)
        if key and not (key.isascii() and key.isprintable()):
            raise ModelFailure("auth", "The API key has a line break or another character that no key has.")
        return key

    def headers(self, key: str | None) -> dict[str, str]:
        if not key:
            return {}
        header = self._provider.key_header
        if header is None or self.is_token(key):
            return {"authorization": f"Bearer {key}"}
        return {header: key}

    def is_token(self, key: str | None) -> bool:
        """Whether it is an OAuth token, and not one of the provider's own keys."""
        pattern = self._provider.token_pattern
        return bool(key and pattern and re.match(pattern, key))


async def _call(function: Callable[[], str | Awaitable[str]]) -> str:
    try:
        # A sync function may block on a vault or a token service.
        key = await resolved(function() if inspect.iscoroutinefunction(function) else await run_in_thread(function))
    except Exception as error:
        # Its message may quote a secret that we have never seen, and so could not hide.
        problem = f"raised {type(error).__name__}"
    else:
        if isinstance(key, str) and key.strip():
            return key.strip()
        problem = "returned an empty key" if isinstance(key, str) else f"returned {type(key).__name__}, not a string"
    raise ModelFailure("auth", f"The api_key function {problem}.")


def without_secrets(message: str, secrets: Iterable[object], options: Iterable[tuple[str, object]]) -> str:
    """Providers quote a wrong key back. litellm may have found one itself, under a name that only it knows."""
    named = [value for name, value in (*os.environ.items(), *options) if _SECRET_NAME.search(name)]
    hidden = (secret for secret in (*secrets, *named) if isinstance(secret, str) and len(secret) >= 8)
    for secret in sorted(hidden, key=len, reverse=True):
        message = message.replace(secret, "[secret]")
    # Google's access tokens are known only by their form when litellm makes them.
    return re.sub(r"ya29\.[\w.-]+", "[secret]", message)
