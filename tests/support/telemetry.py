"""Read a router's metrics, and collect traces on loopback."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def growth(server, before=None):
    """How far each sample has moved since `before`, which is an earlier result."""
    return {name: value - (before or {}).get(name, 0) for name, value in server.gauges().items()}


def attributes(owner):
    return {each.key: each.value.ListFields()[0][1] for each in owner.attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self._received = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *error):
        self._server.stop(0).wait()

    def Export(self, request, context):
        self._received += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Its spans by name, each with the attributes of the process that sent it."""
        return {
            span.name: (span, attributes(sent.resource))
            for sent in list(self._received)
            for scope in sent.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace_id
        }
