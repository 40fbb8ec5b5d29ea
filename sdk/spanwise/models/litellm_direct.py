"""OpenAI, OpenRouter and Tributary: litellm's provider classes shape the request, and our transport carries it.

`litellm.acompletion` costs more CPU than a whole turn does here. These classes are litellm's plug-in interface rather
than its calling API, so its version is bounded, and a test compares our request with the one that acompletion sends.
"""

import copy
import os
from dataclasses import dataclass
from typing import Any

import msgspec

from spanwise.errors import ModelFailure
from spanwise.items import ToolDef
from spanwise.models import litellm_loader
from spanwise.models.chat_decoder import ChatDecoder
from spanwise.models.chat_encoder import ChatEncoder, chat_parameters
from spanwise.models.codec import Json
from spanwise.models.http_models import HttpModel, Post
from spanwise.models.info import ModelInfo, openrouter_info, table_cost, table_info
from spanwise.models.litellm_loader import litellm
from spanwise.models.options import with_options
from spanwise.models.protocol import ModelRequest
from spanwise.models.responses_codec import responses_parameters
from spanwise.usage import Usage

_MAX_ENVELOPES = 64


@dataclass(frozen=True)
class _Envelope:
    """All of a request but its messages. It depends only on the tools and settings, so turns and runs share it."""

    # None when litellm sends this request to the Responses API.
    chat_url: str | None
    parameters: Json
    system_role: str
    config: Any
    # Held so that their ids, which are the cache's key, stay theirs.
    tools: tuple[ToolDef, ...]


class DirectModel(HttpModel):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._envelopes: dict[tuple[object, ...], _Envelope] = {}
        self._prefix = self._spec.litellm_prefix
        self._marks_cache &= self._prefix == "openrouter"

    async def _load(self) -> None:
        await litellm_loader.load()
        await super()._load()

    def _url(self) -> str:
        return str(self._custom_url() or self._spec.default_url)

    def _request_headers(self) -> dict[str, str]:
        variables = {
            "openai": {"openai-organization": "OPENAI_ORGANIZATION", "openai-project": "OPENAI_PROJECT_ID"},
            "openrouter": {"http-referer": "OR_SITE_URL", "x-title": "OR_APP_NAME"},
        }.get(self.provider, {})
        return {
            name: os.environ[key] for name, key in variables.items() if key in os.environ
        } | super()._request_headers()

    async def _build(self, request: ModelRequest) -> Post:
        envelope = self._envelope(request)
        if envelope.chat_url is None:
            return await self._responses_post(request, self._url(), envelope.parameters)
        issuer = self._issuer()
        messages = await ChatEncoder(issuer, self._files).messages(request, mark_cache=self._marks_cache, as_bytes=True)
        if request.instructions:
            messages[0]["role"] = envelope.system_role
        if self._marks_cache:
            for position in {0, len(messages) - 1}:
                (messages[position],) = self._transform(envelope.config, [messages[position]], {})["messages"]
        return Post(envelope.chat_url, envelope.parameters | {"messages": messages}, ChatDecoder(issuer))

    def _envelope(self, request: ModelRequest) -> _Envelope:
        settings = (request.temperature, request.max_tokens, request.reasoning_effort, request.output is None)
        key = (self._url(), *settings, *map(id, request.all_tools))
        if (envelope := self._envelopes.get(key)) is None:
            try:
                envelope = self._ask_litellm(request)
            except Exception as error:
                raise ModelFailure("client", f"litellm refused the request: {error}") from None
            if len(self._envelopes) >= _MAX_ENVELOPES:
                self._envelopes.clear()
            self._envelopes[key] = envelope
        return envelope

    def _ask_litellm(self, request: ModelRequest) -> _Envelope:
        module, url = litellm(), self._url()
        wanted = copy.deepcopy(with_options(chat_parameters(request, native_output=not self._is_claude), self._options))
        # Settings are shared by an agent's fallbacks, so one that this model does not take is left out.
        mapped = module.get_optional_params(self.name, custom_llm_provider=self._prefix, drop_params=True, **wanted)
        extra_body = mapped.pop("extra_body", None) or {}
        info, _ = module.main.responses_api_bridge_check(
            self.name,
            self._prefix,
            tools=mapped.get("tools"),
            reasoning_effort=mapped.get("reasoning_effort"),
            api_base=url,
        )
        if info.get("mode") == "responses" and self.provider == "openai":
            return _Envelope(None, responses_parameters(mapped | extra_body), "", None, tuple(request.all_tools))
        config = module.utils.ProviderConfigManager.get_provider_chat_config(
            self.name, module.LlmProviders(self._prefix)
        )
        probe = [{"role": "system", "content": "."}, {"role": "user", "content": "."}]
        body = self._transform(config, probe, mapped) | extra_body
        system_role = body.pop("messages")[0]["role"]
        if "tools" in body:
            body["tools"] = msgspec.Raw(msgspec.json.encode(body["tools"]))
        chat_url = config.get_complete_url(url, None, self.name, mapped, {}, stream=True)
        return _Envelope(chat_url, body, system_role, config, tuple(request.all_tools))

    def _transform(self, config: Any, messages: list[Json], parameters: Json) -> Json:
        route = {"custom_llm_provider": self._prefix, "api_base": self._url()}
        body: Json = config.transform_request(self.name, copy.deepcopy(messages), parameters, route, {})
        return body

    def _listed_info(self) -> ModelInfo | None:
        if self.provider == "openrouter":
            return openrouter_info(self.name, self._url())
        return table_info(f"openai/{self.name}") if self.provider == "openai" else None

    def _listed_cost(self, usage: Usage) -> float | None:
        # OpenRouter reports its own cost, and Tributary's prices are not OpenAI's.
        return table_cost(f"openai/{self.name}", usage) if self.provider == "openai" else None
