"""Turns `web_search()` and `provider_tool(...)` into one provider's own definitions."""

from collections.abc import Sequence

from spanwise.errors import ModelFailure
from spanwise.items import ProviderTool
from spanwise.models.codecs.decoder import Json
from spanwise.models.providers import Provider


def definitions_for(provider: Provider, tools: Sequence[ProviderTool]) -> list[Json]:
    """Raises ModelFailure rather than let a model answer without a tool that the agent counts on."""
    particular = [tool for tool in tools if tool.provider]
    definitions = [tool.definition for tool in particular if tool.definition and tool.provider == provider.shorthand]
    if particular and not definitions:
        tool = particular[0]
        raise ModelFailure("unsupported_tool", f"{tool.name} is a tool of {tool.provider}, not of {provider.name}.")
    if len(particular) < len(tools):
        if provider.web_search is None:
            raise ModelFailure("unsupported_tool", f"{provider.name} has no web search.")
        definitions.append(dict(provider.web_search))
    return definitions
