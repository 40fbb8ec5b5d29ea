"""Models: the protocol, the providers' factories, and the retry strategy."""

from spanwise.errors import ModelFailure
from spanwise.models.factories import (
    anthropic_model,
    azure_model,
    chat_completions_model,
    gemini_model,
    litellm_model,
    model_info,
    openai_model,
    openrouter_model,
    resolve_model,
    responses_model,
    tributary_model,
    vertex_model,
)
from spanwise.models.info import ModelInfo, Prices
from spanwise.models.protocol import Model, ModelOutputEvent, ModelRequest, ModelResponse
from spanwise.models.retry import RetryStrategy

__all__ = [
    "Model",
    "ModelFailure",
    "ModelInfo",
    "ModelOutputEvent",
    "ModelRequest",
    "ModelResponse",
    "Prices",
    "RetryStrategy",
    "anthropic_model",
    "azure_model",
    "chat_completions_model",
    "gemini_model",
    "litellm_model",
    "model_info",
    "openai_model",
    "openrouter_model",
    "resolve_model",
    "responses_model",
    "tributary_model",
    "vertex_model",
]
