"""Azure OpenAI's addresses."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from spanwise.models.endpoint import Address, Endpoint, first_set
from spanwise.models.providers import AZURE

# Ways of signing in with Microsoft Entra that litellm carries out.
ENTRA_OPTIONS = re.compile(r"azure_(ad_token(_provider)?|username|password|scope)|tenant_id|client_(id|secret)")

_UNDATED_VERSIONS = ("v1", "latest", "preview")


class AzureEndpoint(Endpoint):
    """A dated version of the API has a path for each deployment. The undated one has OpenAI's own paths."""

    def __init__(self, base_url: str | None, api_version: str | None) -> None:
        super().__init__(AZURE, base_url)
        self._api_version = api_version

    def api_version(self, address: Address | None) -> str | None:
        assert address is not None
        if "/openai/v1/" in f"{address.path}/":
            return "v1"
        in_url = next((pair.partition("=")[2] for pair in address.query if pair.startswith("api-version=")), None)
        return in_url or self._api_version or first_set(["AZURE_API_VERSION"])

    def url(self, address: Address | None, wire_format: str, model: str, defaults: Mapping[str, Any]) -> str:
        assert address is not None
        path, version = self.path(wire_format, model), self.api_version(address)
        root, _, rest = f"{address.path}/".partition("/openai/")
        resource = replace(address, path=root.rstrip("/"))
        if version in _UNDATED_VERSIONS or (wire_format == "responses" and not version):
            return resource.join(f"openai/v1/{path}")
        path += f"?api-version={quote(version or defaults['azure_api_version'])}"
        if wire_format == "responses":
            return resource.join(f"openai/{path}")
        if rest.startswith("deployments/"):
            return address.join(path)
        return resource.join(f"openai/deployments/{quote(model, safe='')}/{path}")
