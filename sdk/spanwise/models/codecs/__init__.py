"""The wire formats. Each has an encoder, from items to a request, and a decoder, from a stream to ordered parts."""

from spanwise.models.codecs.anthropic import AnthropicEncoder
from spanwise.models.codecs.chat import ChatEncoder
from spanwise.models.codecs.encoder import Encoder
from spanwise.models.codecs.gemini import GeminiEncoder
from spanwise.models.codecs.responses import ResponsesEncoder

FORMATS: dict[str, type[Encoder]] = {
    "chat": ChatEncoder,
    "responses": ResponsesEncoder,
    "anthropic": AnthropicEncoder,
    "gemini": GeminiEncoder,
}
