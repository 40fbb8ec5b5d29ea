"""How the providers differ, as data."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanwise.items import IMAGES_AND_PDF

CHAT_FILES = (*IMAGES_AND_PDF, "audio/wav", "audio/x-wav", "audio/mpeg")
_GEMINI_FILES = ("image/", "audio/", "video/", "application/pdf")


class Provider(Struct, frozen=True):
    # As in gen_ai.provider.name.
    name: str
    # Its name in litellm, which then maps its parameters.
    litellm_prefix: str = ""
    # The path of each wire format that it speaks. The first is used unless litellm chooses another.
    paths: Mapping[str, str] = msgspec.field(default_factory=lambda: {"chat": "chat/completions"})
    default_url: str | None = None
    url_variables: tuple[str, ...] = ()
    key_variables: tuple[str, ...] = ()
    # None for "Authorization: Bearer", which is also how keys that match `token_pattern` are sent.
    key_header: str | None = None
    token_pattern: str | None = None
    # The `anthropic-beta` feature without which such a token is refused.
    token_beta: str | None = None
    # With no key, any of these hands the model to litellm, which has more ways to sign in.
    sign_in_variables: tuple[str, ...] = ()
    headers: Mapping[str, str] = {}
    # Headers that environment variables give, by the header's name.
    header_variables: Mapping[str, str] = {}
    # Added to every body. None takes a field out.
    fields: Mapping[str, str | None] = {}
    # Who lists its models' prices and limits.
    listed_by: Literal["litellm", "openrouter"] | None = None
    # The column of litellm's table that says whether a model can be held to a JSON schema.
    schema_column: str = "supports_response_schema"
    # The listed models that can be held to a schema while they have tools.
    schema_beside_tools: str | None = None
    # Whether Claude's cache marks get through to it.
    takes_cache_marks: bool = False
    accepted_files: tuple[str, ...] = IMAGES_AND_PDF
    fetches_images: bool = True
    # The keywords of its factory, beyond those that all have.
    factory_options: tuple[str, ...] = ()
    # Its name in `provider_tool(...)`.
    shorthand: str | None = None
    # The definition that `web_search()` stands for.
    web_search: Mapping[str, Any] | None = None
    # In US dollars, for a model that litellm's table gives no price for a search.
    search_price: float = 0
    # Parameters that it needs when a request has both our tools and its own.
    for_mixed_tools: Mapping[str, Any] = {}


OPENAI = Provider(
    "openai",
    "openai",
    paths={"chat": "chat/completions", "responses": "responses"},
    default_url="https://api.openai.com/v1",
    url_variables=("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    key_variables=("OPENAI_API_KEY",),
    header_variables={"openai-organization": "OPENAI_ORGANIZATION", "openai-project": "OPENAI_PROJECT_ID"},
    listed_by="litellm",
    schema_beside_tools=".",
    accepted_files=CHAT_FILES,
    shorthand="openai",
    web_search={"type": "web_search"},
)
AZURE = Provider(
    "azure.ai.openai",
    "azure",
    paths=OPENAI.paths,
    url_variables=("AZURE_API_BASE", "AZURE_OPENAI_ENDPOINT"),
    key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
    key_header="api-key",
    sign_in_variables=("AZURE_CLIENT_ID",),
    token_pattern=r"eyJ[\w-]+\.[\w-]+\.",
    listed_by="litellm",
    schema_beside_tools=".",
    accepted_files=CHAT_FILES,
    fetches_images=False,
    factory_options=("api_version", "base_model"),
    shorthand="azure",
    web_search=OPENAI.web_search,
)
OPENROUTER = Provider(
    "openrouter",
    "openrouter",
    default_url="https://openrouter.ai/api/v1",
    url_variables=("OPENROUTER_API_BASE",),
    key_variables=("OPENROUTER_API_KEY",),
    header_variables={"http-referer": "OR_SITE_URL", "x-title": "OR_APP_NAME"},
    listed_by="openrouter",
    takes_cache_marks=True,
    accepted_files=CHAT_FILES,
    shorthand="openrouter",
    web_search={"type": "openrouter:web_search"},
)
TRIBUTARY = Provider(
    "tributary",
    "openai",
    default_url="https://api.tributary.cc/openai/v1",
    url_variables=("TRIBUTARY_BASE_URL",),
    key_variables=("TRIBUTARY_API_KEY",),
)
ANTHROPIC = Provider(
    "anthropic",
    "anthropic",
    paths={"anthropic": "v1/messages"},
    default_url="https://api.anthropic.com",
    url_variables=("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
    key_variables=("ANTHROPIC_API_KEY",),
    key_header="x-api-key",
    token_pattern="sk-ant-oat",
    token_beta="oauth-2025-04-20",
    headers={"anthropic-version": "2023-06-01"},
    listed_by="litellm",
    schema_column="supports_native_structured_output",
    schema_beside_tools=".",
    takes_cache_marks=True,
    shorthand="anthropic",
    web_search={"type": "web_search_20250305", "name": "web_search"},
    search_price=0.01,
)
GEMINI = Provider(
    "gcp.gemini",
    "gemini",
    paths={"gemini": "models/{model}:streamGenerateContent?alt=sse"},
    default_url="https://generativelanguage.googleapis.com/v1beta",
    url_variables=("GEMINI_API_BASE",),
    key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    key_header="x-goog-api-key",
    fields={"model": None},
    listed_by="litellm",
    schema_beside_tools=r"gemini-[3-9]",
    accepted_files=_GEMINI_FILES,
    fetches_images=False,
    shorthand="gemini",
    web_search={"googleSearch": {}},
    for_mixed_tools={"includeServerSideToolInvocations": True},
)
VERTEX = replace(
    GEMINI,
    name="gcp.vertex_ai",
    litellm_prefix="vertex_ai",
    paths={"gemini": "publishers/google/models/{model}:streamGenerateContent?alt=sse"},
    default_url=None,
    url_variables=("VERTEXAI_API_BASE",),
    key_variables=(),
    key_header=None,
    factory_options=("project", "location", "credentials"),
    shorthand="vertex",
    for_mixed_tools={},
)
VERTEX_CLAUDE = replace(
    VERTEX,
    paths={"anthropic": "publishers/anthropic/models/{model}:streamRawPredict?alt=sse"},
    fields={"model": None, "anthropic_version": "vertex-2023-10-16"},
    schema_column=ANTHROPIC.schema_column,
    schema_beside_tools=".",
    takes_cache_marks=True,
    accepted_files=IMAGES_AND_PDF,
    web_search=ANTHROPIC.web_search,
    search_price=ANTHROPIC.search_price,
)
