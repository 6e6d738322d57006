"""A span for each request, from its admission to its end."""

import time
from typing import TYPE_CHECKING

from shardline_proto import shard_pb2 as pb
from shardline_proto.telemetry.tracing import begin_span
from shardline_shard.base.errors import RequestError
from shardline_shard.base.request import Finish, Output
from shardline_shard.engine.sequence import Sequence

if TYPE_CHECKING:
    from shardline_proto.telemetry.otlp import Span


class Spans:
    """Those of one batch, by request id. It stays empty unless traces are on."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[Span, Sequence, float]] = {}
        self._first_token_at: dict[int, float] = {}

    def begin(self, message: pb.Request, sequence: Sequence) -> None:
        if span := begin_span("shard", message.traceparent):
            self._open[message.id] = span, sequence, time.monotonic()

    def note(self, request_id: int, output: Output) -> None:
        if request_id in self._open:
            if output.tokens:
                self._first_token_at.setdefault(request_id, time.monotonic())
            if output.end:
                self.end(request_id, output.end)

    def end(self, request_id: int, end: Finish | RequestError | None = None) -> None:
        """Without `end`, its caller has dropped it."""
        if request_id not in self._open:
            return
        (span, sequence, began_at), now = self._open.pop(request_id), time.monotonic()
        first_token_at = self._first_token_at.pop(request_id, None)
        if sequence.started_at:
            span.add_stage("prefill", max(began_at, sequence.started_at), first_token_at or now)
        if first_token_at:
            span.add_stage("decode", first_token_at, now)
        # An error's message may quote the request, so only its code is sent.
        error = end.code.name.lower() if isinstance(end, RequestError) else None
        ending = end.reason.name.lower() if isinstance(end, Finish) else error or "dropped"
        attributes = {
            "shardline.prompt_tokens": len(sequence.request.prompt_ids),
            "shardline.cached_tokens": sequence.num_cached,
            "shardline.resumed_tokens": len(sequence.request.generated_ids),
            "shardline.generated_tokens": len(sequence.token_ids)
            - len(sequence.request.prompt_ids),
            "shardline.end": ending,
        }
        span.end(attributes, error)
