"""Set-up: where spans go, and what they may hold. The OTel SDK is imported only when this is called."""

import inspect
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from opentelemetry import trace

from spanwise.tracing import content, lifecycle
from spanwise.tracing.provider import application_provider, dispatcher, logger

if TYPE_CHECKING:
    from spanwise.tracing.export_queue import ExportQueue
    from spanwise.tracing.standard_setup import Target

DEFAULT_DIRECTORY = ".traces"


@dataclass
class _Configured:
    provider: trace.TracerProvider | None = None
    endpoint: str | None = None
    directory: Path | None = None
    default_directory: Path | None = None
    queues: dict["Target", "ExportQueue"] = field(default_factory=dict)


_configured = _Configured()
_lock = threading.Lock()


def configure_tracing(
    *,
    service_name: str | None = None,
    otlp_endpoint: str | None = None,
    directory: str | os.PathLike[str] | None = None,
    capture_content: bool | None = None,
    redact: Callable[[str], str] | None = None,
) -> None:
    """Send spans to OTLP, a directory, or both. With no destination at all they go to `.traces/`.

    An existing provider is joined, and keeps its sampler and resource. A later call changes only what it names.
    An argument or `OTEL_*` variable that makes no sense raises `TypeError` or `ValueError`, and changes nothing.

    Args:
        service_name: The `service.name` of every span. A provider keeps its first one for good.
        otlp_endpoint: A receiver's base URL, such as `http://localhost:4318`.
        directory: A folder for trace files, which `agent-trace` opens.
        capture_content: Whether spans hold prompts, arguments, results and answers. They do not by default.
        redact: Takes each piece of content, and returns what a span may hold of it.
    """
    from spanwise.tracing import variables

    _check_arguments(service_name, otlp_endpoint, capture_content, redact)
    variables.check_spelling()
    with _lock:
        if not variables.flag("OTEL_SDK_DISABLED"):
            folder = _configured.directory if directory is None else _folder(directory)
            _route_spans(service_name, otlp_endpoint or _configured.endpoint, folder)
        # In this order, so that a run on another thread captures nothing unredacted.
        if redact is not None:
            content.settings.redact = redact
        if capture_content is not None:
            content.settings.capture = capture_content


def configured_endpoint() -> str | None:
    return _configured.endpoint


def default_directory() -> Path:
    """Fixed when it is first asked for, so that a later change of the working directory does not move it."""
    _configured.default_directory = _configured.default_directory or Path(DEFAULT_DIRECTORY).absolute()
    return _configured.default_directory


def _check_arguments(service_name: object, otlp_endpoint: object, capture_content: object, redact: object) -> None:
    if not isinstance(service_name, str | None) or not isinstance(otlp_endpoint, str | None):
        raise TypeError("service_name and otlp_endpoint must be strings.")
    if not isinstance(capture_content, bool | None):
        raise TypeError(f"capture_content must be True or False, not {capture_content!r}.")
    if redact is not None and (not callable(redact) or inspect.iscoroutinefunction(redact)):
        raise TypeError("redact must be a sync function that takes a string and returns one.")


def _folder(directory: str | os.PathLike[str]) -> Path:
    folder = Path(directory).expanduser().absolute()
    if os.path.isfile(folder):
        raise ValueError(f"directory must be a folder, and {folder} is a file.")
    return folder


def _route_spans(service_name: str | None, endpoint: str | None, folder: Path | None) -> None:
    from spanwise.tracing import standard_setup

    provider = application_provider()
    # An application's provider already follows the variables, and exporting again would double every span.
    follow_variables = provider is None or provider is _configured.provider
    targets = standard_setup.choose_targets(endpoint, folder, default_directory(), follow_variables)
    if provider is None:
        _configured.provider = standard_setup.install_providers(service_name, endpoint)
    elif service_name and hasattr(provider, "resource"):
        kept = provider.resource.attributes.get("service.name")
        if kept != service_name:
            logger.warning("The service name stays %r, not %r, since the provider already exists.", kept, service_name)
    _configured.endpoint, _configured.directory = endpoint, folder

    # A destination that stays keeps its queue, and the spans that wait in it.
    earlier = _configured.queues
    _configured.queues = {target: earlier.get(target) or standard_setup.open_queue(target) for target in targets}
    dispatcher.replace(list(earlier.values()), list(_configured.queues.values()))
    for target in earlier.keys() - _configured.queues.keys():
        earlier[target].stop()
    if targets:
        lifecycle.prepare_for_exit()
        lifecycle.prepare_again_at_next_span()
