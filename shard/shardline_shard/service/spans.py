"""A span for each request, from its admission to its end."""

import time
from typing import TYPE_CHECKING

from shardline_shard.base.errors import RequestError
from shardline_shard.base.request import Finish, Output
from shardline_shard.engine.sequence import Sequence

if TYPE_CHECKING:
    from shardline_proto.telemetry.otlp import Span


class Trace:
    def __init__(self, span: "Span", sequence: Sequence) -> None:
        self._span, self._sequence, self._began_at = span, sequence, time.monotonic()
        self._first_token_at: float | None = None
        self._end: Finish | RequestError | None = None  # it stays so if the caller drops it

    def note(self, output: Output) -> None:
        self._end = output.end
        if output.tokens and not self._first_token_at:
            self._first_token_at = time.monotonic()

    def end(self) -> None:
        span, sequence, end, now = self._span, self._sequence, self._end, time.monotonic()
        if sequence.started_at:
            began_at = max(self._began_at, sequence.started_at)
            span.add_stage("prefill", began_at, self._first_token_at or now)
        if self._first_token_at:
            span.add_stage("decode", self._first_token_at, now)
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
