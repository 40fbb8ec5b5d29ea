"""Models whose requests go over our own transport."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from spanwise.errors import ModelFailure
from spanwise.models import transport
from spanwise.models.base import ProviderModel, changed_settings
from spanwise.models.chat_decoder import ChatDecoder
from spanwise.models.chat_encoder import ChatEncoder, chat_parameters
from spanwise.models.codec import Decoder, Json
from spanwise.models.options import with_options
from spanwise.models.protocol import ModelOutputEvent, ModelRequest
from spanwise.models.responses_codec import ResponsesDecoder, ResponsesEncoder, responses_parameters


class Post(NamedTuple):
    url: str
    body: Json
    decoder: Decoder


class HttpModel(ProviderModel):
    @abstractmethod
    async def _build(self, request: ModelRequest) -> Post: ...

    async def _load(self) -> None:
        await transport.load()

    def _parameters(self, request: ModelRequest) -> Json:
        parameters = with_options(chat_parameters(request, native_output=True), self._options)
        extra_body = parameters.pop("extra_body", {})
        return {**parameters, **extra_body}

    def _request_headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if key := self._key():
            headers["authorization"] = f"Bearer {key}"
        return headers | {name.lower(): value for name, value in self._headers.items()}

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ModelOutputEvent, None]:
        try:
            url, body, decoder = await self._build(request)
            if settings := changed_settings(request, body):
                yield settings
            reads = transport.post_for_events(url, self._request_headers(), msgspec.json.encode(body))
            async with aclosing(reads):
                async for events in reads:
                    for event in events:
                        for delta in decoder.feed_json(event):
                            yield delta
            response = self._finish(decoder)
        except ModelFailure as failure:
            safe = self._without_secrets(failure)
        else:
            yield response
            return
        # Raised out here, so that the failure which quotes the key is not its context.
        raise safe

    async def _responses_post(self, request: ModelRequest, base_url: str, parameters: Json) -> Post:
        issuer = self._issuer()
        body = {
            "model": self.name,
            **parameters,
            "input": await ResponsesEncoder(issuer, self._files).encode(request, as_bytes=True),
        }
        if request.instructions:
            body["instructions"] = request.instructions
        return Post(endpoint(base_url, "responses"), body, ResponsesDecoder(issuer))


def endpoint(base_url: str, path: str) -> str:
    address, separator, query = base_url.partition("?")
    return f"{address.rstrip('/').removesuffix(f'/{path}')}/{path}{separator}{query}"


class ChatCompletionsModel(HttpModel):
    async def _build(self, request: ModelRequest) -> Post:
        issuer = self._issuer()
        messages = await ChatEncoder(issuer, self._files).messages(request, as_bytes=True)
        body = {"model": self.name, **self._parameters(request)}
        url = endpoint(str(self._base_url), "chat/completions")
        return Post(url, body | {"messages": messages}, ChatDecoder(issuer))


class ResponsesModel(HttpModel):
    async def _build(self, request: ModelRequest) -> Post:
        parameters = responses_parameters(self._parameters(request))
        return await self._responses_post(request, str(self._base_url), parameters)
