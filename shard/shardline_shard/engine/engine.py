"""Step the requests of all callers: plan, run, record.

One thread calls `step`. Any thread may submit, confirm and cancel meanwhile, and none of them waits
for the device, which runs outside the lock.
"""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from shardline_shard.engine.limits import Limits
from shardline_shard.engine.plan import Capabilities, Chunk, ChunkResult, Executor
from shardline_shard.engine.reply import Reply
from shardline_shard.engine.request import Output, Request
from shardline_shard.engine.scheduler import Scheduler
from shardline_shard.engine.sequence import Sequence
from shardline_shard.errors import ErrorCode, RequestError
from shardline_shard.sampling.text import Vocabulary

log = logging.getLogger(__name__)

StepOutputs = list[tuple[Sequence, Output]]


@dataclass(frozen=True, slots=True)
class Load:
    num_requests: int
    kv_tokens_used: int
    free_requests: int
    free_tokens: int


@dataclass(frozen=True, slots=True)
class Counters:
    steps: int
    computed_tokens: int
    set_asides: int


class StepTime(NamedTuple):
    number: int
    has_prompts: bool
    forward_s: float
    text_s: float


class Engine:
    def __init__(
        self, executor: Executor, capabilities: Capabilities, limits: Limits, vocabulary: Vocabulary
    ) -> None:
        self.capabilities = capabilities
        self.limits = limits
        self.vocabulary = vocabulary
        self.step_began_at: float | None = None  # while the device is running one
        self._executor = executor
        self._scheduler = Scheduler(limits, capabilities)
        self._replies: dict[Sequence, Reply] = {}
        self._changed = threading.Condition()
        self._num_steps = 0
        self._step_times: deque[StepTime] = deque(maxlen=256)
        self._num_computed_tokens = 0

    def submit(self, request: Request) -> Sequence:
        return self.admit(self.prepare(request))

    def prepare(self, request: Request) -> Reply:
        """The part of admission whose cost grows with the request. Raises RequestError."""
        self.check_fit(request)
        return Reply(Sequence(request), self.vocabulary)

    def admit(self, reply: Reply) -> Sequence:
        """Raises RequestError if there is no room now."""
        sequence = reply.sequence
        with self._changed:
            if len(self._replies) >= self.limits.max_batch_size:
                raise RequestError(ErrorCode.BUSY, "The shard holds as many requests as it may.")
            if self._scheduler.blocks_needed(sequence) > self._scheduler.num_spare_blocks:
                raise RequestError(ErrorCode.BUSY, "The shard has no KV room for this prompt now.")
            self._scheduler.add(sequence)
            self._replies[sequence] = reply
            self._changed.notify()
        if guide := sequence.request.guide:
            guide.compiled.add_done_callback(lambda _: self._wake())
        return sequence

    def confirm(self, sequence: Sequence) -> None:
        """Note that the caller has one more of the sequence's outputs, so it may run further."""
        with self._changed:
            sequence.num_uncollected -= 1
            self._changed.notify()

    def cancel(self, sequence: Sequence) -> None:
        """Free the sequence's blocks at once. A running step may still write to them, which is
        safe, because only the next plan can hand them out."""
        with self._changed:
            if self._replies.pop(sequence, None):
                self._scheduler.remove(sequence)
                self._changed.notify()
        if guide := sequence.request.guide:
            guide.compiled.cancel()

    def step(self, *, wait: bool = False) -> StepOutputs:
        """Run one forward pass, if anything can run or, with `wait`, as soon as it can."""
        with self._changed:
            while not (plan := self._scheduler.plan()):
                if not wait:
                    return []
                self._changed.wait()

        self.step_began_at = began_at = time.monotonic()
        results = self._executor.run(list(plan.values()))
        self.step_began_at, ran_at = None, time.monotonic()

        with self._changed:
            self._num_steps += 1
            outputs = []
            for (sequence, chunk), result in zip(plan.items(), results, strict=True):
                self._num_computed_tokens += chunk.end - chunk.start
                if isinstance(result, RequestError):
                    self._scheduler.pool.withdraw(chunk.blocks)  # they may hold NaN
                if output := self._record(sequence, chunk, result):
                    outputs.append((sequence, output))
            has_prompts = any(c.start < len(c.request.prompt_ids) for c in plan.values())
            seconds = ran_at - began_at, time.monotonic() - ran_at
            self._step_times.append(StepTime(self._num_steps, has_prompts, *seconds))
            return outputs

    def steps_after(self, number: int) -> list[StepTime]:
        with self._changed:
            return [*takewhile(lambda s: s.number > number, reversed(self._step_times))][::-1]

    def load(self) -> Load:
        with self._changed:
            pool, size = self._scheduler.pool, self.limits.block_size
            return Load(
                num_requests=len(self._replies),
                kv_tokens_used=(pool.num_blocks - pool.num_free) * size,
                free_requests=self.limits.max_batch_size - len(self._replies),
                free_tokens=self._scheduler.num_spare_blocks * size,
            )

    def counters(self) -> Counters:
        return Counters(self._num_steps, self._num_computed_tokens, self._scheduler.num_set_asides)

    def check_fit(self, request: Request) -> None:
        """Raise RequestError for a request that even an idle engine would refuse."""
        length, limits = len(request.prompt_ids), self.limits
        if length > limits.max_input_tokens:
            raise RequestError(
                ErrorCode.NEVER_FITS,
                f"The prompt has {length} tokens, and the limit is {limits.max_input_tokens}.",
            )
        if length + request.max_new_tokens > limits.max_total_tokens:
            raise RequestError(
                ErrorCode.NEVER_FITS,
                f"The prompt ({length} tokens) plus max_new_tokens ({request.max_new_tokens}) "
                f"exceeds the limit of {limits.max_total_tokens} tokens. Shorten the prompt or "
                f"set max_new_tokens to {limits.max_total_tokens - length} or less.",
            )

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _record(
        self, sequence: Sequence, chunk: Chunk, result: ChunkResult | RequestError
    ) -> Output | None:
        reply = self._replies.get(sequence)
        if reply is None:  # cancelled while the step ran
            return None
        try:
            output = reply.record(chunk, result)
        except Exception as error:
            log.exception("Could not produce a request's output")
            message = f"The shard could not produce this request's output: {error!r}"
            output = Output(end=RequestError(ErrorCode.INTERNAL, message))
        if output is not None:
            sequence.num_uncollected += 1
            if output.end is not None:
                self.cancel(sequence)
        return output
