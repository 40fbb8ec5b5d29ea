"""The OTLP settings in the standard variables, and what the two protocols share.

Spans have senders of our own, since OTel's exporters do not say whether a failure will pass, or that a receiver kept
only part of a batch.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from spanwise.tracing import variables
from spanwise.tracing.destination import Cargo, Refused

CONNECT_TIMEOUT = 10.0
# Long, because a stalled receiver still handles a request that we gave up on, and would get its spans twice.
ANSWER_TIMEOUT = 300.0

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+) *=(.*)", re.ASCII)

Signal = Literal["traces", "metrics", "logs"]


@dataclass(frozen=True)
class OtlpSettings:
    """How to reach a receiver. The three certificate fields are paths."""

    signal: Signal
    uses_grpc: bool
    endpoint: str = field(repr=False)
    headers: dict[str, str] = field(repr=False, hash=False)
    timeout: float
    compression: str
    insecure: bool | None
    certificate: str | None
    client_certificate: str | None
    client_key: str | None

    @property
    def cargo(self) -> Cargo:
        return "scores" if self.signal == "logs" else "spans"

    @property
    def name(self) -> str:
        """For warnings, so without the parts of the URL that can hold a secret."""
        return f"OTLP at {(urlsplit(self.endpoint).netloc or self.endpoint).rpartition('@')[2]}"


def variable(signal: Signal, setting: str) -> str:
    """The name of the variable in force: the signal's own if that is set, or else the general one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return own if variables.text(own) else f"OTEL_EXPORTER_OTLP_{setting}"


def read_settings(signal: Signal, endpoint: str | None) -> OtlpSettings:
    """`endpoint` is a base URL that takes the place of the variables'."""
    source = "otlp_endpoint" if endpoint else variable(signal, "ENDPOINT")
    address = endpoint or variables.text(source) or ""
    protocol = variables.choice(variable(signal, "PROTOCOL"), ("http/protobuf", "grpc"))
    # gRPC also takes targets that are no URLs, such as collector:4317.
    if address and (endpoint or protocol != "grpc") and not _is_http_url(address):
        raise ValueError(f"{source} must start with http:// or https:// and a host, as in http://localhost:4318.")
    uses_grpc = protocol == "grpc" if protocol else urlsplit(address).port == 4317
    url = urlsplit(address or f"http://localhost:{4317 if uses_grpc else 4318}")
    if not uses_grpc and source != f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT":
        url = url._replace(path=f"{url.path.rstrip('/').removesuffix('/v1/traces')}/v1/{signal}")
    return OtlpSettings(
        signal=signal,
        uses_grpc=uses_grpc,
        endpoint=address if uses_grpc and address else url.geturl(),
        headers=_headers(variable(signal, "HEADERS")),
        timeout=variables.number(variable(signal, "TIMEOUT"), 0.001, 1e6) or ANSWER_TIMEOUT,
        compression=variables.choice(variable(signal, "COMPRESSION"), ("gzip", "deflate", "none")) or "none",
        insecure=variables.flag(variable(signal, "INSECURE")),
        certificate=_existing_path(variable(signal, "CERTIFICATE")),
        client_certificate=_existing_path(variable(signal, "CLIENT_CERTIFICATE")),
        client_key=_existing_path(variable(signal, "CLIENT_KEY")),
    )


def _is_http_url(address: str) -> bool:
    try:
        url = urlsplit(address)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _headers(name: str) -> dict[str, str]:
    headers = {}
    for position, entry in enumerate((variables.text(name) or "").split(","), 1):
        if not entry.strip():
            continue
        match = _HEADER.fullmatch(entry.strip())
        value = unquote(match[2]).strip() if match else ""
        if not (match and value.isascii() and value.isprintable()):
            # The entry is not quoted, since it is usually a key.
            raise ValueError(f"Entry {position} of {name} is malformed. Write name=value,name=value in ASCII.")
        headers[match[1].lower()] = value
    return headers


def _existing_path(name: str) -> str | None:
    path = variables.text(name)
    if path and not os.access(path, os.R_OK):
        raise ValueError(f"{name} must be the path of a file that this process can read.")
    return path


def quote(words: str | None) -> str:
    """A receiver's own words, made safe for one line of a log."""
    return f" {words[:300]!r}" if words else ""


def check_partial_success(answer: Any, cargo: Cargo) -> None:
    partial = answer.partial_success
    rejected = partial.rejected_spans if cargo == "spans" else partial.rejected_log_records
    if rejected > 0:
        raise Refused(f"the receiver rejected them{quote(partial.error_message)}", rejected)
