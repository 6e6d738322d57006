"""Account for one call to the router: in the metrics, in its trace and in one line of the log."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardline_router import errors
from shardline_router.model import ServedModel
from shardline_router.scheduling.job import Job
from shardline_router.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from shardline_proto.telemetry.otlp import Span

CALL: ContextVar["Call"] = ContextVar("call")

_FAILURES = (
    (errors.TemplateFailed, "template"),
    (errors.Overloaded, "overloaded"),
    (errors.GenerationFailed, "generation"),
    (errors.Unavailable, "unavailable"),
    (errors.RouterError, "validation"),
    ((asyncio.CancelledError, ConnectionError, type(None)), "dropped"),
    (BaseException, "incomplete"),
)


@dataclass
class Call:
    """It makes one request for each prompt or choice. Its summary never holds the user's text."""

    metrics: Metrics
    client: str = ""  # its address, by which clients take turns
    span: "Span | None" = None
    began_at: float = field(default_factory=time.monotonic)
    num_requests: int = 0
    num_renewals: int = 0  # of requests whose versions went while they waited
    body_bytes: int = 0  # as parsed
    field_at_fault: str | None = None
    failure: str | None = None  # the first, by its label in the metrics
    model: ServedModel | None = None  # that it was given, of the versions that the shards have
    _jobs: list[list[Job]] = field(default_factory=list)

    @property
    def version(self) -> str:
        """Of the weights, and after a + of any adapter. Several only if some had to begin anew."""
        return ",".join(sorted({"+".join(j.request.versions) for own in self._jobs for j in own}))

    def refuse(self, kind: str) -> None:
        """For a call that never reached the pipeline."""
        self.metrics.requests.value += 1
        self._fail(1, kind)

    @contextmanager
    def accounting(self, count: int) -> Iterator[list[Job]]:
        """Around `count` requests. Add those that reach the queue to the list."""
        self.num_requests += count
        self.metrics.requests.value += count
        self._jobs.append(jobs := list[Job]())
        cause: type = type(None)  # not the error itself, whose frames hold the prompts
        try:
            yield jobs
        except BaseException as error:
            cause = type(error)
            raise
        finally:
            for job in jobs:
                self._measure(job)
                if self.span:
                    _trace(self.span, job)
                cause = job.error_type or cause  # a stream sends its error, and raises none
            if num_failed := count - sum(job.finish is not None for job in jobs):
                self._fail(num_failed, next(n for kind, n in _FAILURES if issubclass(cause, kind)))

    def summary(self) -> dict[str, str | int | float | None]:
        jobs = [job for own in self._jobs for job in own]
        if not jobs:
            return {"field": self.field_at_fault, "error": self.failure}
        finishes = [job.finish for job in jobs if job.finish]
        waits = [(job.started_at or time.monotonic()) - job.queued_at for job in jobs]
        firsts = [job.first_token_at - self.began_at for job in jobs if job.first_token_at]
        return {
            "adapter": jobs[0].request.parameters.adapter or None,
            "version": self.version or None,
            "prompt_tokens": sum(len(job.request.prompt_ids) for job in jobs),
            "cached_tokens": sum(finish.cached_tokens for finish in finishes),
            "generated_tokens": sum(len(job.generated_ids) for job in jobs),
            "queue_s": round(max(waits), 4),
            "first_token_s": round(min(firsts), 4) if firsts else None,
            "resumes": sum(job.num_resumes for job in jobs) or None,
            "finish_reason": ",".join(sorted({each.reason.value for each in finishes})) or None,
            "error": self.failure,
        }

    def _fail(self, count: int, kind: str) -> None:
        self.failure = self.failure or kind
        self.metrics.failures[kind].value += count

    def _measure(self, job: Job) -> None:
        metrics = self.metrics
        metrics.input_length.observe(len(job.request.prompt_ids))
        metrics.max_new_tokens.observe(job.request.max_new_tokens)
        metrics.generated_tokens.value += len(job.generated_ids)
        if adapter := job.request.parameters.adapter:
            metrics.adapter_requests[adapter].value += 1
            metrics.adapter_tokens[adapter].value += len(job.generated_ids)
        if not (job.finish and job.started_at):
            return
        inference_s = job.last_token_at - job.started_at
        metrics.successes.value += 1
        metrics.total_s.observe(job.last_token_at - job.received_at)
        metrics.validation_s.observe(job.queued_at - job.received_at)
        metrics.queue_s.observe(job.started_at - job.queued_at)
        metrics.inference_s.observe(inference_s)
        metrics.mean_token_s.observe(inference_s / job.finish.generated_tokens)
        metrics.output_length.observe(job.finish.generated_tokens)
        metrics.prompt_tokens.value += job.finish.prompt_tokens
        metrics.cached_tokens.value += job.finish.cached_tokens
        metrics.drafted_tokens.value += job.finish.drafted_tokens
        metrics.prefix_hits.value += job.finish.cached_tokens > 0


def _trace(span: "Span", job: Job) -> None:
    now = time.monotonic()
    span.add_stage("validate", job.received_at, job.queued_at)
    span.add_stage("queue", job.queued_at, job.started_at or now)
    if job.started_at:
        span.add_stage("inference", job.started_at, job.last_token_at if job.finish else now)
