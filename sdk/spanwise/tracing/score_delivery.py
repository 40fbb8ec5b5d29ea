"""Where scores go. Each destination has a queue among those of spans, and so is flushed whenever they are."""

import sys
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan

from spanwise.tracing import configure, lifecycle, otlp, standard_setup, variables
from spanwise.tracing.destination import Destination
from spanwise.tracing.directory import DirectoryDestination, DirectoryProcessor
from spanwise.tracing.export_queue import ExportQueue
from spanwise.tracing.otlp_json import encode_scores_line
from spanwise.tracing.provider import application_provider, dispatcher, logger
from spanwise.tracing.standard_setup import Target

_queues: dict[Target, ExportQueue] = {}
_lock = threading.RLock()
_check_spelling_once = cache(variables.check_spelling)


def resource() -> Resource:
    return getattr(application_provider(), "resource", None) or _default_resource()


@cache
def _default_resource() -> Resource:
    # Not `Resource.create`, whose thread pool cannot start in an exit handler.
    return Resource({"service.name": "unknown_service"}).merge(OTELResourceDetector().detect())


def deliver(score: ReadableSpan) -> None:
    """Raises ValueError if an `OTEL_*` variable makes no sense."""
    if variables.flag("OTEL_SDK_DISABLED"):
        return
    _check_spelling_once()
    for target in _choose_targets():
        (_queues.get(target) or _open_queue(target)).put(score)
    lifecycle.score_recorded()


def _choose_targets() -> list[Target]:
    """OTLP only if it is asked for, since trace backends such as Jaeger refuse log records."""
    targets: list[Target] = [queue.directory for queue in dispatcher.queues() if isinstance(queue, DirectoryProcessor)]
    own_endpoint = variables.text("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT")
    exporters = variables.choices("OTEL_LOGS_EXPORTER", standard_setup.EXPORTERS) or (["otlp"] if own_endpoint else [])
    if "otlp" in exporters:
        targets.append(otlp.read_settings("logs", None if own_endpoint else configure.configured_endpoint()))
    if "console" in exporters:
        targets.append("console")
    if targets:
        return targets
    if application_provider() or variables.text(otlp.variable("traces", "ENDPOINT")):
        _warn_of_separation()
    return [configure.default_directory()]


@cache
def _warn_of_separation() -> None:
    folder = configure.default_directory()
    logger.warning("Scores go to %s, apart from their spans. Set OTEL_LOGS_EXPORTER=otlp to send them too.", folder)


def _open_queue(target: Target) -> ExportQueue:
    with _lock:
        if target not in _queues:
            if isinstance(target, Path):
                queue = ExportQueue(DirectoryDestination(target, "scores"))
            else:
                queue = ExportQueue(_Console()) if target == "console" else standard_setup.open_queue(target)
            dispatcher.add(queue)
            _queues[target] = queue
        return _queues[target]


class _Console(Destination):
    name, cargo = "the console", "scores"

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        sys.stdout.write(encode_scores_line(spans).decode())
        sys.stdout.flush()
