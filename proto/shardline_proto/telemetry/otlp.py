"""Spans, sent to a collector over OTLP/gRPC by a thread of their own."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

log = logging.getLogger(__name__)

CLOSE_WAIT_S = 0.5  # it comes out of the time that a process has to exit

Attributes = Mapping[str, str | int | float | None]


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        ids = span.get_span_context()
        self.trace_id = f"{ids.trace_id:032x}"
        self.traceparent = f"00-{self.trace_id}-{ids.span_id:016x}-{ids.trace_flags:02x}"

    def add_stage(self, name: str, began_at: float, ended_at: float) -> None:
        """A child span that is already over. Its times are by time.monotonic."""
        offset_s = time.time() - time.monotonic()
        began_ns, ended_ns = (int((at + offset_s) * 1e9) for at in (began_at, ended_at))
        parent = trace.set_span_in_context(self._span)
        self._tracer.start_span(name, parent, start_time=began_ns).end(ended_ns)

    def end(self, attributes: Attributes, error: str | None = None) -> None:
        self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})
        if error:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end()


class Exporter:
    def __init__(self, endpoint: str, service_name: str, role: str) -> None:
        # It would log each retry, and each header that a client has malformed.
        if not (library_log := logging.getLogger("opentelemetry")).level:
            library_log.setLevel(logging.CRITICAL)
        resource = Resource.create({"service.name": service_name, "shardline.role": role})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_Sender(endpoint)))
        self._tracer = self._provider.get_tracer("shardline")

    def begin(self, name: str, traceparent: str, tracestate: str) -> Span:
        headers = {"traceparent": traceparent, "tracestate": tracestate}
        parent = TraceContextTextMapPropagator().extract(headers)
        return Span(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSE_WAIT_S)


class _Sender(OTLPSpanExporter):
    """Logs one line for each outage."""

    def __init__(self, endpoint: str) -> None:
        # A proxy that is set for the Hub is not the way to a collector. Exporters before 1.35
        # take no options for their channel, and gRPC reads this ahead of https_proxy.
        os.environ["grpc_proxy"] = ""  # noqa: SIM112
        super().__init__(endpoint)
        self._url = endpoint
        self._is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        has_failed = result is SpanExportResult.FAILURE
        if has_failed and not self._is_failing:
            log.warning(
                "The collector at %s takes no traces, so they are dropped until it does. "
                "--otlp-endpoint must be its gRPC port, usually 4317.",
                self._url,
            )
        elif self._is_failing and not has_failed:
            log.info("The collector at %s takes traces again", self._url)
        self._is_failing = has_failed
        return result
