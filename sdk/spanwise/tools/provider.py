"""Tools that the provider runs itself."""

import copy
from collections.abc import Mapping
from typing import Any

from spanwise.items import ProviderTool
from spanwise.tools.options import require

_PROVIDERS = ("openai", "azure", "anthropic", "gemini", "vertex", "openrouter")


def web_search() -> ProviderTool:
    """The provider's own web search, for an agent's `tools`. Its sources are in `result.citations`.

    It works with any provider that has one. An attempt on a model that has none fails, as `unsupported_tool`.
    """
    return ProviderTool("web_search")


def provider_tool(provider: str, definition: Mapping[str, Any]) -> ProviderTool:
    """One provider's own tool, as its API spells it: `provider_tool("openai", {"type": "code_interpreter", ...})`.

    A model gets those that were given for its provider. An attempt on a model that has none of them fails, as
    `unsupported_tool`, so give each fallback's provider its own.

    Args:
        provider: As in a model's shorthand: "openai", "azure", "anthropic", "gemini", "vertex" or "openrouter".
    """
    if provider not in _PROVIDERS:
        raise ValueError(f"provider_tool: provider must be one of: {', '.join(_PROVIDERS)}.")
    require(isinstance(definition, Mapping) and bool(definition), "provider_tool", "definition", "a dict", definition)
    name = definition.get("name") or definition.get("type") or next(iter(definition))
    return ProviderTool(str(name), provider, copy.deepcopy(dict(definition)))
