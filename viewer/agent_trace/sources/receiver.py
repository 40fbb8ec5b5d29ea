"""An OTLP receiver, HTTP and gRPC, that saves what it is sent as files for the viewer to follow."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Self

import grpc
from aiohttp import web
from google.protobuf.json_format import MessageToJson
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from agent_trace.formats import otlp_json, otlp_proto, records
from agent_trace.spans import LogData, SpanData, ViewerError
from agent_trace.text import printable

MAX_REQUEST = 32 * 2**20
_FILE_SIZE = 16 * 2**20
_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_Batch = tuple[list[SpanData], list[LogData]]
# For each signal's HTTP path, its gRPC service and how its protobuf is read.
_SIGNALS: dict[str, tuple[str, Callable[[bytes], _Batch]]] = {
    "/v1/traces": ("trace.v1.TraceService", lambda request: (otlp_proto.decode(request), [])),
    "/v1/logs": ("logs.v1.LogsService", lambda request: ([], otlp_proto.decode_logs(request))),
}
_CODES = {404: grpc.StatusCode.UNIMPLEMENTED, 413: grpc.StatusCode.RESOURCE_EXHAUSTED, 503: grpc.StatusCode.UNAVAILABLE}


class Receiver:
    """Listens from `__enter__` to `__exit__`. A port of 0 becomes the one that the system chose."""

    def __init__(self, directory: Path, host: str, http_port: int, grpc_port: int) -> None:
        self.host, self.http_port, self.grpc_port = host, http_port, grpc_port
        self._directory = directory
        self._path: Path | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="otlp-http", daemon=True)
        application = web.Application(client_max_size=MAX_REQUEST, middlewares=[_refuse_with_status])
        services = []
        for path, (service, decode) in _SIGNALS.items():
            application.router.add_post(path, partial(self._export_http, decode))
            export: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
                "Export": grpc.unary_unary_rpc_method_handler(partial(self._export_grpc, decode))
            }
            services.append(grpc.method_handlers_generic_handler(f"opentelemetry.proto.collector.{service}", export))
        self._http = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        self._grpc = grpc.server(
            ThreadPoolExecutor(2),
            services,
            options=[("grpc.max_receive_message_length", MAX_REQUEST), ("grpc.so_reuseport", 0)],
        )

    @property
    def address(self) -> str:
        return f"OTLP on {self.host}: HTTP {self.http_port}, gRPC {self.grpc_port}"

    def __enter__(self) -> Self:
        self._make_directory()
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._start_http(), self._loop).result()
            host = f"[{self.host}]" if ":" in self.host else self.host
            self.grpc_port = self._grpc.add_insecure_port(f"{host}:{self.grpc_port}")
        except (OSError, RuntimeError) as error:
            self.__exit__()
            raise ViewerError(f"cannot listen for {self.address}. Try --listen with another port. ({error})") from error
        self._grpc.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._grpc.stop(grace=1).wait()
        asyncio.run_coroutine_threadsafe(self._http.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start_http(self) -> None:
        await self._http.setup()
        await web.TCPSite(self._http, self.host, self.http_port).start()
        self.http_port = self._http.addresses[0][1]

    async def _export_http(self, decode: Callable[[bytes], _Batch], request: web.Request) -> web.Response:
        # This also keeps web pages out: a browser asks first before it sends either type to another origin.
        if request.content_type not in (_JSON, _PROTOBUF):
            raise web.HTTPUnsupportedMediaType(text=f"send {_PROTOBUF} or {_JSON}")
        is_json = request.content_type == _JSON
        try:
            body = await request.read()
            self._save(*(records.decode_otlp(body) if is_json else decode(body)))
        except (*records.DAMAGE, web.RequestPayloadError) as damage:
            raise web.HTTPBadRequest(text=records.describe(damage)) from damage
        except OSError as error:
            raise web.HTTPServiceUnavailable(text=f"cannot save: {error.strerror}") from error
        return web.Response(body=b"{}" if is_json else b"", content_type=request.content_type)

    def _export_grpc(self, decode: Callable[[bytes], _Batch], request: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            self._save(*decode(request))
        except records.DAMAGE as damage:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, records.describe(damage))
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"cannot save: {error.strerror}")
        return b""

    def _make_directory(self) -> None:
        if not self._directory.is_dir():
            self._directory.mkdir(mode=0o700, parents=True)
            (self._directory / ".gitignore").write_text("*\n")

    def _save(self, spans: list[SpanData], logs: list[LogData]) -> None:
        # A log record that belongs to no trace could never be shown.
        logs = [log for log in logs if log.trace_id or log.event.name.startswith("gen_ai.")]
        lines = otlp_json.encode(spans) + b"\n" if spans else b""
        lines += otlp_json.encode_logs(logs) + b"\n" if logs else b""
        if not lines:
            return
        with self._lock:
            self._make_directory()
            name = f"{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}-{os.urandom(4).hex()}.received.jsonl"
            self._path = self._path or self._directory / name
            with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(lines)
                if file.tell() >= _FILE_SIZE:
                    self._path = None


@web.middleware
async def _refuse_with_status(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """OTLP requires the body of a refusal to be a `Status`, encoded as the request was."""
    try:
        return await handler(request)
    except web.HTTPError as refusal:
        code = _CODES.get(refusal.status, grpc.StatusCode.INVALID_ARGUMENT).value[0]
        status = Status(code=code, message=printable(refusal.text or ""))
        if request.content_type == _JSON:
            return web.Response(status=refusal.status, text=MessageToJson(status), content_type=_JSON)
        return web.Response(status=refusal.status, body=status.SerializeToString(), content_type=_PROTOBUF)
