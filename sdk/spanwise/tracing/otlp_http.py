"""Sends spans or scores as OTLP over HTTP."""

import gzip
import socket
import ssl
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime

import requests
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.sdk.trace import ReadableSpan
from requests.adapters import HTTPAdapter

from spanwise.tracing.destination import Destination, Refused, TooLarge, Unavailable
from spanwise.tracing.otlp import CONNECT_TIMEOUT, OtlpSettings, check_partial_success, quote
from spanwise.tracing.otlp_protobuf import SERVICES

# OTLP forbids sending again after any other status.
_PASSING_STATUSES = (429, 502, 503, 504)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}


class HttpDestination(Destination):
    def __init__(self, settings: OtlpSettings) -> None:
        self.name, self.cargo = settings.name, settings.cargo
        self._settings = settings
        self._headers = {"content-type": "application/x-protobuf", **settings.headers}
        if settings.compression in _COMPRESSORS:
            self._headers["content-encoding"] = settings.compression
        # Made at the first send, since gunicorn applies gevent's patches only after it has forked.
        self._session: requests.Session | None = None

    def after_fork(self) -> None:
        self._session = None

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        service = SERVICES[self.cargo]
        response = self._post(service.encode(spans))
        if response.status_code // 100 != 2:
            raise _failure(response)
        if "html" in response.headers.get("content-type", "") and response.content.lstrip().startswith(b"<"):
            raise Refused("it answered with a web page, so it is no OTLP receiver")
        answer = service.answer()
        _parse(response, answer)
        check_partial_success(answer, self.cargo)

    def _post(self, body: bytes) -> requests.Response:
        settings = self._settings
        certificate, key = settings.client_certificate, settings.client_key
        self._session = self._session or _new_session()
        try:
            return self._session.post(
                settings.endpoint,
                data=_COMPRESSORS.get(settings.compression, bytes)(body),
                headers=self._headers,
                timeout=(min(CONNECT_TIMEOUT, settings.timeout), settings.timeout),
                verify=settings.certificate or True,
                cert=(certificate, key) if certificate and key else certificate,
                allow_redirects=False,
            )
        except OSError as error:
            # The outer errors quote the URL, which can hold a key.
            root: BaseException = error
            while root.__context__:
                root = root.__context__
            raise Unavailable(f"{type(root).__name__}: {root}") from None


def _new_session() -> requests.Session:
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # A connection whose other end is gone fails soon, and does not use up the long wait for an answer.
        options.append((socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(CONNECT_TIMEOUT * 1000)))
    adapter = HTTPAdapter()
    # urllib3 would use the SSLContext class that it imported, which recurses for ever once gevent has replaced it.
    adapter.init_poolmanager(1, 1, socket_options=options, ssl_context=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    session = requests.Session()
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session


def _failure(response: requests.Response) -> Exception:
    status = Status()
    _parse(response, status)
    cause = f"HTTP {response.status_code}{quote(status.message)}"
    if response.status_code in _PASSING_STATUSES:
        return Unavailable(cause, _seconds_to_wait(response.headers.get("retry-after", "")))
    return TooLarge(cause) if response.status_code == 413 else Refused(cause)


def _parse(response: requests.Response, message: Message) -> None:
    """Fill `message` if the body is one. Proxies and some backends answer with bodies of their own."""
    with suppress(DecodeError, json_format.ParseError, UnicodeDecodeError):
        if "json" in response.headers.get("content-type", ""):
            json_format.Parse(response.content, message, ignore_unknown_fields=True)
        else:
            message.ParseFromString(response.content)


def _seconds_to_wait(retry_after: str) -> float:
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
