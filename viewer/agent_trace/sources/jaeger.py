"""Jaeger's query API: the one that its own pages use, or else version 3, which is all that 2.21 and later have."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import httpx

from agent_trace.formats import otlp_json, records
from agent_trace.formats.framing import MAX_RECORD
from agent_trace.sources.reader import Reader
from agent_trace.sources.store import Store
from agent_trace.spans import ViewerError

POLL_SECONDS = 5
# Jaeger searches by when a span started, and a long one arrives well after that.
_OVERLAP_SECONDS = 900


class _NotFound(ViewerError):
    pass


class JaegerSource:
    """The newest traces of every service, or one trace if `url` is its page or `trace_id` is a whole id."""

    def __init__(self, url: str, store: Store, limit: int, trace_id: str | None = None) -> None:
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise ViewerError(f"--jaeger needs a URL such as http://localhost:16686 ({error})") from error
        base, _, page = address.path.rstrip("/").removesuffix("/search").partition("/trace/")
        self._base = address.copy_with(path=f"{base}/api/", query=None, fragment=None)
        self.name = f"Jaeger at {address.netloc.decode()}"
        self._store = store
        self._trace_id = page or (trace_id if re.fullmatch("[0-9a-fA-F]{32}", trace_id or "") else "")
        self._limit = limit
        self._reader = Reader(self.name, store)
        self._span_counts: dict[str, int] = {}
        self._asked = self._answered = 0.0
        self._has_only_v3 = False

    def poll(self, wait: bool) -> Iterator[float]:
        if time.time() - self._asked < POLL_SECONDS:
            return
        self._asked = time.time()
        with httpx.Client(base_url=self._base, timeout=30) as client:
            try:
                yield from self._read(client)
            except records.DAMAGE as error:
                problem = "did not answer as Jaeger's query API (usually on port 16686)"
                raise ViewerError(f"{self.name} {problem}") from error
        self._answered = self._asked

    def _read(self, client: httpx.Client) -> Iterator[float]:
        services = self._services(client)
        if self._trace_id and self._has_only_v3:
            self._take_v3(self._get(client, f"v3/traces/{self._trace_id}"))
        elif self._trace_id:
            self._take(self._get(client, f"traces/{self._trace_id}"))
        else:
            for done, service in enumerate(services, 1):
                if self._search(client, service) >= self._limit:
                    self._store.notice = f"read only the newest {self._limit} traces of {service}; raise --limit"
                yield done / len(services)

    def _services(self, client: httpx.Client) -> list[Any]:
        if not self._has_only_v3:
            # An unknown path gets 404, or the HTML of Jaeger's own page.
            with suppress(_NotFound, json.JSONDecodeError):
                return list(json.loads(self._get(client, "services"))["data"] or ())
        services = list(json.loads(self._get(client, "v3/services")).get("services") or ())
        self._has_only_v3 = True
        return services

    def _search(self, client: httpx.Client, service: str) -> int:
        """Take a service's newest traces, and return their number."""
        since = max(self._answered - _OVERLAP_SECONDS, 1e-6)
        if not self._has_only_v3:
            return self._take(self._get(client, "traces", service=service, limit=self._limit, start=round(since * 1e6)))
        query = {
            "query.serviceName": service,
            "query.searchDepth": self._limit,
            "query.startTimeMin": datetime.fromtimestamp(since, UTC).isoformat(),
            "query.startTimeMax": datetime.fromtimestamp(self._asked + _OVERLAP_SECONDS, UTC).isoformat(),
        }
        try:
            return self._take_v3(self._get(client, "v3/traces", **query))
        except _NotFound:  # how it says that no trace matches
            return 0

    def _take_v3(self, body: bytes) -> int:
        spans, _ = records.decode_otlp(body)
        known = self._store.traces
        new = [each for each in spans if each.trace_id not in known or each.span_id not in known[each.trace_id].spans]
        if new:
            self._reader.feed(otlp_json.encode(new) + b"\n")
        return len({span.trace_id for span in spans})

    def _take(self, body: bytes) -> int:
        traces = list(json.loads(body)["data"] or ())
        for trace in traces:
            match trace:
                case {"traceID": str(trace_id), "spans": list(spans)}:
                    if self._span_counts.get(trace_id) != len(spans):
                        self._span_counts[trace_id] = len(spans)
                        self._reader.feed(json.dumps({"data": [trace]}).encode() + b"\n")
                case _:
                    self._reader.skip("not a Jaeger trace")
        return len(traces)

    def _get(self, client: httpx.Client, path: str, **query: Any) -> bytes:
        body = bytearray()
        try:
            with client.stream("GET", path, params=query) as response:
                if response.status_code != 200:
                    problem = _NotFound if response.status_code == 404 else ViewerError
                    raise problem(f"{self.name} answered {response.status_code} to {response.url.path}")
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_RECORD:
                        raise ViewerError(f"{self.name} sent more than {MAX_RECORD >> 20} MB; lower --limit")
            return bytes(body)
        except httpx.HTTPError as error:
            raise ViewerError(f"cannot reach {self.name}: {error}") from error
