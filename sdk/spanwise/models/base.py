"""What every built-in model shares: its key, address, prices, and keeping the key out of errors."""

import asyncio
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from spanwise.errors import ModelFailure
from spanwise.models.codec import Decoder
from spanwise.models.failures import cut_stream
from spanwise.models.files import IMAGES_AND_PDF, FilePolicy
from spanwise.models.info import ModelInfo, Prices
from spanwise.models.options import check_options, token_limit
from spanwise.models.protocol import ModelOutputEvent, ModelRequest, ModelResponse, SentSettings
from spanwise.usage import Usage

_SECRET_NAME = re.compile(r"(key|token|secret|password)$", re.IGNORECASE)
_REASONS_UNASKED = re.compile(r"\b(o\d|gpt-[5-9]|gemini-(2\.5|[3-9])|grok-[4-9]|claude-[a-z]+-[5-9])")


@dataclass(frozen=True)
class Provider:
    # As in gen_ai.provider.name.
    name: str
    litellm_prefix: str = ""
    key_variables: tuple[str, ...] = ()
    url_variables: tuple[str, ...] = ()
    default_url: str | None = None
    accepted_files: tuple[str, ...] = IMAGES_AND_PDF
    fetches_images: bool = True
    factory_options: tuple[str, ...] = ()


def missing_key(variables: Sequence[str]) -> ModelFailure:
    return ModelFailure("auth", f"There is no API key. Set {' or '.join(variables)}, or pass api_key=.")


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next((value for name in variables if (value := os.environ.get(name, "").strip())), None)


def changed_settings(request: ModelRequest, body: Mapping[str, Any]) -> SentSettings | None:
    """The settings in a request's body, if they are not the ones asked for."""
    effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort")
    if not effort and "thinking" in body:
        effort = request.reasoning_effort
    sent = SentSettings(body.get("temperature"), token_limit(body), effort)
    return None if sent == SentSettings(request.temperature, request.max_tokens, request.reasoning_effort) else sent


@lru_cache(maxsize=256)
def _server(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("base_url must start with http:// or https://, as in http://localhost:8000/v1.")
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


class ProviderModel(ABC):
    def __init__(
        self,
        provider: Provider,
        name: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        headers: Mapping[str, str] | None = None,
        context_window: int | None = None,
        prices: Prices | None = None,
        allow_private_urls: bool = False,
        prompt_caching: bool = True,
        max_concurrency: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(prices, Prices | None):
            raise TypeError("prices must be a spanwise.models.Prices(input, output), in dollars for a million tokens.")
        if max_concurrency is not None and (type(max_concurrency) is not int or max_concurrency < 1):
            raise ValueError("max_concurrency must be a whole number, at least 1, or None.")
        self.max_concurrency = max_concurrency
        self.provider = provider.name
        self.name = name
        self._spec = provider
        self._api_key = api_key.strip() if api_key else None
        # api_base is litellm's name for it.
        self._base_url: str | None = options.pop("api_base", None) or base_url
        self._headers = dict(headers or {}) | dict(options.pop("extra_headers", None) or {})
        check_options(options, own_names=provider.factory_options, litellm_route=provider.litellm_prefix)
        self._context_window = context_window
        self._prices = prices
        self._options = options
        self._files = FilePolicy(provider.accepted_files, provider.fetches_images, allow_private_urls)
        self._is_claude = "claude" in name.lower()
        self._marks_cache = prompt_caching and self._is_claude
        if self._base_url is not None:
            _server(self._base_url)

    def __repr__(self) -> str:
        return f"<Model {self.provider}:{self.name}>"

    def _key(self) -> str | None:
        return self._api_key or _first_set(self._spec.key_variables)

    def _custom_url(self) -> str | None:
        return self._base_url or _first_set(self._spec.url_variables)

    @property
    def server(self) -> tuple[str, int] | None:
        url = self._custom_url() or self._spec.default_url
        return _server(url) if url else None

    def _issuer(self) -> str:
        """Who can check this model's signatures. Behind a router or a cloud, that is the model's maker."""
        maker = "claude" if self._is_claude else self.name.rpartition("/")[0]
        host, port = self.server or ("", "")
        return f"{self.provider} {host}:{port} {maker}".strip()

    async def prepare(self) -> None:
        """Check the key and load what the route needs, before any attempt is timed."""
        if self._spec.key_variables and not self._key():
            raise missing_key(self._spec.key_variables)
        await self._load()

    def reasons_in_silence(self, request: ModelRequest) -> bool:
        """Whether the model may think for minutes before its first event."""
        effort = self._options.get("reasoning_effort", request.reasoning_effort)
        if effort or self._options.keys() & {"thinking", "reasoning"}:
            return effort != "none"
        return bool(_REASONS_UNASKED.search(self.name))

    async def info(self) -> ModelInfo:
        given = self._context_window is not None and self._prices is not None
        listed = (None if given else await asyncio.to_thread(self._listed_info)) or ModelInfo()
        window = self._context_window or listed.context_window
        return ModelInfo(window, listed.max_output_tokens, self._prices or listed.prices)

    def _finish(self, decoder: Decoder) -> ModelResponse:
        if decoder.finish_reason is None:
            raise cut_stream(decoder.received_any)
        response = decoder.response(decoder.finish_reason)
        usage = response.usage
        if usage.complete and (self._prices or usage.cost is None):
            response.usage = replace(usage, cost=self._prices.cost(usage) if self._prices else self._listed_cost(usage))
        return response

    def _without_secrets(self, failure: ModelFailure) -> ModelFailure:
        """Providers quote a wrong key back."""
        # litellm makes Google's access tokens itself, so they are known only by their form.
        message = re.sub(r"ya29\.[\w.-]+", "[secret]", failure.message)
        password = urlsplit(self._custom_url() or "").password
        # litellm may have found the key itself, under a name that only it knows.
        named = [value for name, value in (os.environ | self._options).items() if _SECRET_NAME.search(name)]
        for secret in (self._key(), password, *named, *(value.rpartition(" ")[2] for value in self._headers.values())):
            if isinstance(secret, str) and len(secret) >= 8:
                message = message.replace(secret, "[secret]")
        return ModelFailure(failure.kind, message, status=failure.status, retry_after=failure.retry_after)

    def _listed_info(self) -> ModelInfo | None:
        return None

    def _listed_cost(self, usage: Usage) -> float | None:
        return None

    @abstractmethod
    async def _load(self) -> None: ...

    @abstractmethod
    def stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]: ...
