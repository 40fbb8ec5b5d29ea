"""Sends spans or scores as OTLP over gRPC."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.sdk.trace import ReadableSpan

from spanwise.tracing.destination import Destination, Refused, TooLarge, Unavailable
from spanwise.tracing.otlp import ANSWER_TIMEOUT, CONNECT_TIMEOUT, OtlpSettings, check_partial_success, quote
from spanwise.tracing.otlp_protobuf import SERVICES

# OTLP forbids sending again after any other code, except a RESOURCE_EXHAUSTED that names a delay.
_PASSING_CODES = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_COMPRESSIONS = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
# RESOURCE_EXHAUSTED means either a quota or a size limit, and no receiver limits size below this.
_SMALLEST_SIZE_LIMIT = 64_000
_OPTIONS = (
    # A new channel then connects at once, and does not inherit an earlier one's backoff of up to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    # A connection whose other end is gone fails soon, and no ping gives up on a receiver that is only stalled.
    ("grpc.keepalive_time_ms", int(ANSWER_TIMEOUT * 1000)),
    ("grpc.keepalive_timeout_ms", int(CONNECT_TIMEOUT * 1000)),
    ("grpc.http2.bdp_probe", 0),
)


class GrpcDestination(Destination):
    def __init__(self, settings: OtlpSettings) -> None:
        self.name, self.cargo = settings.name, settings.cargo
        self._service = SERVICES[self.cargo]
        self._settings = settings
        self._channel: grpc.Channel | None = None

    def after_fork(self) -> None:
        self._channel = None

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        body = self._service.encode(spans)
        gevent_patches = sys.modules.get("gevent.monkey")
        if gevent_patches and gevent_patches.is_module_patched("threading"):
            # This thread is then a greenlet, and gRPC's wait would stop all the others.
            outcome = sys.modules["gevent"].get_hub().threadpool.apply(self._export, (body,))
        else:
            outcome = self._export(body)
        if isinstance(outcome, Exception):
            raise outcome
        check_partial_success(self._service.answer.FromString(outcome), self.cargo)

    def _export(self, body: bytes) -> bytes | Exception:
        try:
            self._channel = self._channel or self._connect()
            export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(self._service.grpc_method)
            return export(body, timeout=self._settings.timeout, metadata=tuple(self._settings.headers.items()))
        except OSError as error:
            return Unavailable(f"{type(error).__name__}: {error}")
        except grpc.RpcError as error:
            if self._channel and error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                self._channel.close()
                self._channel = None
            return _failure(error, len(body))

    def _connect(self) -> grpc.Channel:
        settings = self._settings
        url = urlsplit(settings.endpoint)
        target = url.netloc or settings.endpoint
        compression = _COMPRESSIONS.get(settings.compression)
        insecure = url.scheme == "http" if settings.insecure is None else settings.insecure
        if insecure and url.scheme != "https":
            return grpc.insecure_channel(target, _OPTIONS, compression)
        paths = (settings.certificate, settings.client_key, settings.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(Path(path).read_bytes() if path else None for path in paths))
        return grpc.secure_channel(target, credentials, _OPTIONS, compression)


def _failure(error: grpc.RpcError, size: int) -> Exception:
    code = error.code().name
    cause = f"{code}{quote(error.details())}"
    delay = _retry_delay(error)
    if code in _PASSING_CODES or (code == "RESOURCE_EXHAUSTED" and delay is not None):
        return Unavailable(cause, delay or 0)
    return TooLarge(cause) if code == "RESOURCE_EXHAUSTED" and size > _SMALLEST_SIZE_LIMIT else Refused(cause)


def _retry_delay(error: grpc.RpcError) -> float | None:
    """The Collector puts it among the status's details. Some servers give it a trailer of its own."""
    retry = RetryInfo()
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == "google.rpc.retryinfo-bin":
            retry.ParseFromString(value)
        elif key == "grpc-status-details-bin":
            for detail in Status.FromString(value).details:
                detail.Unpack(retry)
    return retry.retry_delay.ToTimedelta().total_seconds() if retry.HasField("retry_delay") else None
