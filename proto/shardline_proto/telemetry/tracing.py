"""The process's traces. Until they are started, there are no spans and no OpenTelemetry."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardline_proto.telemetry.otlp import Exporter, Span

_exporter: "Exporter | None" = None


def start_tracing(endpoint: str, service_name: str, role: str) -> None:
    from shardline_proto.telemetry.otlp import Exporter

    global _exporter
    _exporter = Exporter(endpoint, service_name, role)


def begin_span(name: str, traceparent: str, tracestate: str = "") -> "Span | None":
    """For work that a caller asked for. Without a valid `traceparent`, it begins a trace."""
    return _exporter.begin(name, traceparent, tracestate) if _exporter else None


def stop_tracing() -> None:
    """Send the spans that are waiting, if the collector takes them promptly."""
    if _exporter:
        _exporter.close()
