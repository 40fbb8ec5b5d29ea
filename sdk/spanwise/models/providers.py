"""The factories, and the "provider:model" shorthands.

Each factory takes `api_key`, `base_url`, `headers`, `context_window`, `prices`, `allow_private_urls` and
`prompt_caching`. Any other keyword is a provider option, such as `top_p`, and goes into the request.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spanwise.models.base import Provider
from spanwise.models.files import IMAGES_AND_PDF
from spanwise.models.http_models import ChatCompletionsModel, ResponsesModel
from spanwise.models.info import OPENROUTER_URL, split_name
from spanwise.models.litellm_call import LitellmModel
from spanwise.models.litellm_direct import DirectModel
from spanwise.models.protocol import Model

_CHAT_FILES = (*IMAGES_AND_PDF, "audio/wav", "audio/x-wav", "audio/mpeg")
_GEMINI_FILES = ("image/", "audio/", "video/", "application/pdf")

_OPENAI = Provider(
    "openai",
    "openai",
    key_variables=("OPENAI_API_KEY",),
    url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    default_url="https://api.openai.com/v1",
    accepted_files=_CHAT_FILES,
)
_OPENROUTER = Provider(
    "openrouter", "openrouter", ("OPENROUTER_API_KEY",), ("OPENROUTER_API_BASE",), OPENROUTER_URL, _CHAT_FILES
)
_TRIBUTARY = Provider(
    "tributary", "openai", ("TRIBUTARY_API_KEY",), ("TRIBUTARY_BASE_URL",), "https://api.tributary.cc/openai/v1"
)
_ANTHROPIC = Provider(
    "anthropic",
    "anthropic",
    key_variables=("ANTHROPIC_API_KEY",),
    url_variables=("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    default_url="https://api.anthropic.com",
)
_GEMINI = Provider(
    "gcp.gemini",
    "gemini",
    key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    url_variables=("GEMINI_API_BASE",),
    default_url="https://generativelanguage.googleapis.com",
    accepted_files=_GEMINI_FILES,
    fetches_images=False,
)
_VERTEX = Provider(
    "gcp.vertex_ai",
    "vertex_ai",
    url_variables=("VERTEXAI_API_BASE",),
    factory_options=("project", "location", "credentials"),
    accepted_files=_GEMINI_FILES,
    fetches_images=False,
)
_CONVENTIONAL_NAMES = {"bedrock": "aws.bedrock", "azure": "azure.ai.openai", "xai": "x_ai"}


def openai_model(model: str, **options: Any) -> Model:
    return DirectModel(_OPENAI, model, **options)


def openrouter_model(model: str, **options: Any) -> Model:
    return DirectModel(_OPENROUTER, model, **options)


def tributary_model(model: str, **options: Any) -> Model:
    return DirectModel(_TRIBUTARY, model, **options)


def anthropic_model(model: str, **options: Any) -> Model:
    return LitellmModel(_ANTHROPIC, model, **options)


def gemini_model(model: str, **options: Any) -> Model:
    return LitellmModel(_GEMINI, model, **options)


def vertex_model(
    model: str,
    *,
    project: str | None = None,
    location: str | None = None,
    credentials: str | dict[str, Any] | None = None,
    **options: Any,
) -> Model:
    """`credentials` is a service account's file or JSON. Each defaults to its VERTEXAI_* variable."""
    given = {"vertex_project": project, "vertex_location": location, "vertex_credentials": credentials}
    options |= {name: value for name, value in given.items() if value}
    provider = replace(_VERTEX, accepted_files=IMAGES_AND_PDF) if "claude" in model else _VERTEX
    return LitellmModel(provider, model, **options)


def litellm_model(model: str, **options: Any) -> Model:
    """Any litellm route, such as "bedrock/...". It calls plain `litellm.acompletion`, so litellm's callbacks fire."""
    prefix, name = split_name(model)
    if not prefix:
        raise ValueError(f'The model "{model}" names no provider. Write it as in "openai:gpt-4.1-mini".')
    other = Provider(_CONVENTIONAL_NAMES.get(prefix, prefix), prefix, accepted_files=_CHAT_FILES, fetches_images=False)
    named = {"anthropic": _ANTHROPIC, "gemini": _GEMINI, "vertex_ai": _VERTEX}
    return LitellmModel(named.get(prefix, other), name, **options)


def chat_completions_model(model: str, *, base_url: str, provider: str = "chat_completions", **options: Any) -> Model:
    """Any Chat Completions server, without litellm. `provider` is its name in traces."""
    server = Provider(provider, accepted_files=_CHAT_FILES, factory_options=("provider",))
    return ChatCompletionsModel(server, model, base_url=base_url, **options)


def responses_model(model: str, *, base_url: str, provider: str = "open_responses", **options: Any) -> Model:
    """Any Open Responses server, without litellm. `provider` is its name in traces."""
    return ResponsesModel(Provider(provider, factory_options=("provider",)), model, base_url=base_url, **options)


_SHORTHANDS: dict[str, Callable[..., Model]] = {
    "openai": openai_model,
    "openrouter": openrouter_model,
    "tributary": tributary_model,
    "anthropic": anthropic_model,
    "gemini": gemini_model,
    "vertex": vertex_model,
}


def resolve_model(model: str | Model, **options: Any) -> Model:
    """The model that a shorthand stands for, with these factory options."""
    if not isinstance(model, str):
        if not isinstance(model, Model):
            raise TypeError(f"A model is a string, or has provider, name and stream. Got {type(model).__name__}.")
        return model
    provider, _, name = model.partition(":")
    return (
        _SHORTHANDS[provider](name, **options) if name and provider in _SHORTHANDS else litellm_model(model, **options)
    )
