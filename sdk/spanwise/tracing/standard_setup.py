"""The providers and destinations that `configure_tracing`'s arguments and the standard variables ask for."""

import os
from pathlib import Path
from typing import Any, Literal

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import ConsoleSpanExporter

from spanwise.tracing import metrics, otlp, variables
from spanwise.tracing.destination import ExporterDestination
from spanwise.tracing.directory import DirectoryProcessor
from spanwise.tracing.export_queue import ExportQueue
from spanwise.tracing.provider import dispatcher

Target = Path | otlp.OtlpSettings | Literal["console"]

EXPORTERS = ("otlp", "console", "none")
_ROOT_SAMPLERS = ("always_on", "always_off", "traceidratio")


def choose_targets(
    endpoint: str | None, folder: Path | None, default_folder: Path, follow_variables: bool
) -> list[Target]:
    """Where spans go. Unless `follow_variables`, a variable can turn OTLP off but adds no destination."""
    targets: list[Target] = [folder] if folder else []
    if follow_variables:
        exporters = variables.choices("OTEL_TRACES_EXPORTER", EXPORTERS)
        has_endpoint = endpoint or variables.text(otlp.variable("traces", "ENDPOINT"))
        wants_otlp = "otlp" in exporters if exporters else has_endpoint
        if "console" in exporters:
            targets.append("console")
        if not (exporters or wants_otlp or folder):
            targets.append(default_folder)
    else:
        wants_otlp = endpoint and (variables.text("OTEL_TRACES_EXPORTER") or "").lower() not in ("none", "console")
    if wants_otlp:
        _refuse_credential_providers()
        targets.append(otlp.read_settings("traces", endpoint))
    return targets


def _refuse_credential_providers() -> None:
    for name in os.environ:
        if name.startswith("OTEL_PYTHON_EXPORTER_OTLP_") and name.endswith("CREDENTIAL_PROVIDER"):
            raise ValueError(f"{name} works only with OTel's own OTLPSpanExporter. Give one to register_global_tracer.")


def open_queue(target: Target) -> ExportQueue:
    """Each protocol's libraries are imported now and only if needed, since imports fail at exit and hang in a fork."""
    if isinstance(target, Path):
        return DirectoryProcessor(target)
    if target == "console":
        return ExportQueue(ExporterDestination(ConsoleSpanExporter()))
    if target.uses_grpc:
        from spanwise.tracing.otlp_grpc import GrpcDestination

        return ExportQueue(GrpcDestination(target))
    from spanwise.tracing.otlp_http import HttpDestination

    return ExportQueue(HttpDestination(target))


def install_providers(service_name: str | None, endpoint: str | None) -> TracerProvider:
    """Set the global tracer provider, and a meter provider if metrics are asked for and there is none."""
    resource = Resource.create({"service.name": service_name} if service_name else {})
    provider = TracerProvider(_sampler(), resource, shutdown_on_exit=False)
    exporters = [] if metrics.has_provider() else _metric_exporters(endpoint)
    trace.set_tracer_provider(provider)
    if exporters:
        from opentelemetry.metrics import set_meter_provider
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

        readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
        meter_provider = MeterProvider(readers, resource, shutdown_on_exit=False)
        set_meter_provider(meter_provider)
        # Among the processors, it is flushed and shut down whenever they are.
        dispatcher.add(meter_provider)
    return provider


def _sampler() -> sampling.Sampler:
    names = [*_ROOT_SAMPLERS, *(f"parentbased_{name}" for name in _ROOT_SAMPLERS)]
    name = variables.choice("OTEL_TRACES_SAMPLER", names) or "parentbased_always_on"
    root: sampling.Sampler = sampling.ALWAYS_OFF if name.endswith("always_off") else sampling.ALWAYS_ON
    if name.endswith("traceidratio"):
        ratio = variables.number("OTEL_TRACES_SAMPLER_ARG", 0, 1)
        root = sampling.TraceIdRatioBased(1.0 if ratio is None else ratio)
    return sampling.ParentBased(root) if name.startswith("parentbased_") else root


def _metric_exporters(endpoint: str | None) -> list[Any]:
    """None unless asked for, since trace backends such as Jaeger refuse metrics."""
    has_own_endpoint = variables.text("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT")
    names = variables.choices("OTEL_METRICS_EXPORTER", EXPORTERS) or (["otlp"] if has_own_endpoint else [])
    exporters: list[Any] = []
    if "console" in names:
        from opentelemetry.sdk.metrics.export import ConsoleMetricExporter

        exporters.append(ConsoleMetricExporter())
    if "otlp" in names:
        settings = otlp.read_settings("metrics", None if has_own_endpoint else endpoint)
        if settings.uses_grpc:
            from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

            exporters.append(over_grpc.OTLPMetricExporter(settings.endpoint))
        else:
            from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

            exporters.append(over_http.OTLPMetricExporter(settings.endpoint))
    return exporters
