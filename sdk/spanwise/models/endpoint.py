"""Where a model's requests go. URLs and headers are cleaned here, for every route."""

import base64
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct

from spanwise.errors import ModelFailure
from spanwise.models.providers import Provider

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


def first_set(variables: Iterable[str]) -> str | None:
    for name in variables:
        if value := os.environ.get(name, "").strip():
            return value
    return None


def clean_headers(headers: Mapping[str, str]) -> dict[str, str]:
    cleaned = {str(name).strip().lower(): str(value).strip() for name, value in headers.items()}
    for name, value in cleaned.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ValueError("A header's name has a character that HTTP does not allow.")
        if not value.isprintable():
            raise ValueError(f"The header {name} has a line break or another control character in its value.")
    return cleaned


class Address(Struct, frozen=True):
    """A base URL, taken apart."""

    origin: str
    path: str
    query: tuple[str, ...]
    server: tuple[str, int]
    # From user:password@host.
    basic_authorization: str | None
    # Whatever in it may be a credential.
    secrets: tuple[str, ...]

    def join(self, path: str) -> str:
        """The URL of `path`, which may have a query. Where both have a query parameter, the base's wins."""
        path, _, query = path.partition("?")
        url = "/".join([self.origin + self.path, *self._missing_segments(path)])
        own_names = {pair.partition("=")[0] for pair in self.query}
        added = [pair for pair in query.split("&") if pair and pair.partition("=")[0] not in own_names]
        query = "&".join([*self.query, *added])
        return f"{url}?{query}" if query else url

    def _missing_segments(self, path: str) -> list[str]:
        """A base URL may already end with the whole path, or with a start of it that has the API's version.

        Any other overlap is chance, as with "chat/completions" after a deployment named "chat".
        """
        segments = path.split("/")
        shortest_overlap = 1 if segments[0] == "v1" else len(segments)
        for overlap in range(len(segments), shortest_overlap - 1, -1):
            if self.path.endswith("/" + "/".join(segments[:overlap])):
                return segments[overlap:]
        return segments


@lru_cache(maxsize=256)
def parse_address(url: str) -> Address:
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        # Its message would quote the URL, with any password.
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise ValueError("base_url must be a valid http:// or https:// URL, as in http://localhost:8000/v1.")
    query = tuple(filter(None, parts.query.split("&")))
    secrets = [pair.partition("=")[2] for pair in query if not pair.startswith("api-version=")]
    basic = None
    if parts.username is not None:
        login = base64.b64encode(f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()).decode()
        basic = f"Basic {login}"
        secrets += [parts.password or parts.username, login]
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return Address(origin, parts.path.rstrip("/"), query, (host, port), basic, (*secrets, *map(unquote, secrets)))


class Endpoint:
    """The address given, or else the one in the provider's variable, which is read for each request."""

    def __init__(self, provider: Provider, base_url: str | None) -> None:
        self.provider = provider
        self.given = base_url
        if base_url is not None:
            parse_address(base_url)

    def custom_url(self) -> str | None:
        return self.given or first_set(self.provider.url_variables)

    def address(self) -> Address | None:
        url = self.custom_url() or self.provider.default_url
        try:
            return parse_address(url) if url else None
        except ValueError as error:
            variables = " or ".join(self.provider.url_variables)
            raise ModelFailure("client", str(error).replace("base_url", variables)) from None

    def secrets(self) -> tuple[str, ...]:
        try:
            return parse_address(self.custom_url() or "").secrets
        except ValueError:
            return ()

    def check(self) -> None:
        """Raise ModelFailure if there is nowhere to send a request."""
        if self.address() is None:
            variables = " or ".join(self.provider.url_variables)
            raise ModelFailure("client", f"There is no address. Set {variables}, or pass base_url=.")

    def api_version(self, address: Address | None) -> str | None:
        """The version that the user chose, for a provider whose parameters depend on one."""
        return None

    def url(self, address: Address | None, wire_format: str, model: str, defaults: Mapping[str, Any]) -> str:
        """`defaults` has what litellm knows of the model, such as its regions."""
        assert address is not None
        return address.join(self.path(wire_format, model))

    def path(self, wire_format: str, model: str) -> str:
        return self.provider.paths[wire_format].format(model=quote(model, safe="@/"))
