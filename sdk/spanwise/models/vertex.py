"""Vertex AI's addresses, and signing in to it."""

import asyncio
import importlib
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from spanwise.errors import FailureKind, ModelFailure, import_extra
from spanwise.items import parse_object
from spanwise.models.authentication import ApiKey, KeySource
from spanwise.models.endpoint import Address, Endpoint, first_set, parse_address
from spanwise.models.providers import Provider

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class GoogleSignIn(ApiKey):
    """Access tokens from Google credentials, renewed before they expire. An `api_key` is an access token too."""

    def __init__(self, provider: Provider, api_key: KeySource, credentials: str | dict[str, Any] | None) -> None:
        super().__init__(provider, api_key)
        self._given = credentials
        self._credentials: Any = None
        self._transport: Any = None
        self._lock = threading.Lock()
        # The project that the credentials belong to, once they are loaded.
        self.project: str | None = None

    async def prepare(self) -> None:
        if self._transport is None and not self.is_set():
            self._transport = await asyncio.to_thread(import_extra, "google.auth.transport.requests", "vertex")

    async def key(self) -> str | None:
        if self.is_set():
            return await super().key()
        if not (self._credentials and self._credentials.valid):
            await asyncio.to_thread(self._renew)
        return str(self._credentials.token)

    def _renew(self) -> None:
        with self._lock:
            try:
                self._credentials = self._credentials or self._load()
                if not self._credentials.valid:
                    self._credentials.refresh(self._transport.Request())
                return
            except Exception as error:
                is_transient = type(error).__name__ == "TransportError" or getattr(error, "retryable", False)
                kind: FailureKind = "network" if is_transient else "auth"
                message = f"Could not sign in to Google. {type(error).__name__}: {error}"
        raise ModelFailure(kind, message)

    def _load(self) -> Any:
        auth: Any = importlib.import_module("google.auth")
        given = self._given or first_set(["VERTEXAI_CREDENTIALS"])
        if given is None:
            credentials, project = auth.default(scopes=_SCOPES)
        else:
            credentials, project = auth.load_credentials_from_dict(_read(given), scopes=_SCOPES)
        self.project = project or credentials.quota_project_id
        return credentials


def _read(credentials: str | dict[str, Any]) -> dict[str, Any]:
    """No error may quote `credentials`, which can be the private key itself."""
    if isinstance(credentials, dict):
        return credentials
    text = str(credentials).lstrip("\ufeff")
    try:
        found = parse_object(text) or parse_object(Path(text).read_text("utf-8-sig"))
    except (OSError, ValueError):
        found = None
    if found is None:
        raise ValueError("The credentials are neither JSON nor the path of a JSON file that can be read.")
    return found


class VertexEndpoint(Endpoint):
    def __init__(
        self, provider: Provider, base_url: str | None, project: str | None, location: str | None, sign_in: GoogleSignIn
    ) -> None:
        super().__init__(provider, base_url)
        self._project, self._location, self._sign_in = project, location, sign_in

    def check(self) -> None:
        self.address()

    def url(self, address: Address | None, wire_format: str, model: str, defaults: Mapping[str, Any]) -> str:
        project = self._project or first_set(["VERTEXAI_PROJECT"]) or self._sign_in.project
        if not project:
            raise ModelFailure("client", "There is no Google Cloud project. Set VERTEXAI_PROJECT, or pass project=.")
        # A location that was asked for is never replaced, since it may be where the data has to stay.
        location = self._location or first_set(["VERTEXAI_LOCATION", "VERTEX_LOCATION"])
        location = location or (defaults.get("supported_regions") or ["us-central1"])[0]
        if not re.fullmatch(r"[a-z][a-z0-9-]*", location):
            raise ModelFailure("client", f"{location!r} is not a Vertex AI location, such as europe-west1 or global.")
        path = self.path(wire_format, model)
        address = address or parse_address(regional_url(location))
        if "/models/" in address.path:
            # The base URL is the model's own, and lacks only the method.
            parent, _, name = address.path.rpartition("/")
            return replace(address, path=parent).join(f"{name}:{path.rpartition(':')[2]}")
        version = "" if address.path.endswith("/v1beta1") else "v1/"
        return address.join(f"{version}projects/{quote(project, safe=':')}/locations/{location}/{path}")


def regional_url(location: str) -> str:
    if location == "global":
        return "https://aiplatform.googleapis.com"
    if "-" not in location:
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{location}-aiplatform.googleapis.com"
