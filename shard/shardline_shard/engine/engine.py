"""Step the requests of all callers: plan, run, record.

One thread calls `step`. Any thread may submit, confirm and cancel meanwhile, and none of them waits
for the device, which runs outside the lock.

An asynchronous device is given each step before the tokens of the last are read. While it runs,
those are turned into text and into the grammars' masks. So a request that ends unforeseen, or is
cancelled, is computed for one step more.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Chunk, ChunkResult, Executor
from shardline_shard.base.request import Output, Request
from shardline_shard.engine.drafts import Drafter
from shardline_shard.engine.reply import Reply
from shardline_shard.engine.scheduler import Results, Scheduler
from shardline_shard.engine.sequence import Sequence
from shardline_shard.sampling.detokenizer import Vocabulary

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
    set_asides: int  # preemptions, as shard.proto spells them


class StepTime(NamedTuple):
    number: int
    has_prompts: bool
    forward_s: float
    text_s: float


class _Flight(NamedTuple):
    """A step that the device has begun."""

    plan: dict[Sequence, Chunk]
    results: Iterable[ChunkResult | RequestError]
    weights: str
    taken_back: set[Sequence]


class Engine:
    def __init__(
        self, executor: Executor, capabilities: Capabilities, limits: Limits, vocabulary: Vocabulary
    ) -> None:
        self.capabilities = capabilities
        self.limits = limits
        self.vocabulary = vocabulary
        self.step_began_at: float | None = None  # while the device is running one
        self.running_plan: dict[Sequence, Chunk] = {}  # that step's
        self.last_plan: dict[Sequence, Chunk] = {}  # what the latest call of `step` finished
        self.on_step: Callable[[StepOutputs], None] | None = None  # for another thread's probes
        self.is_swapping = False  # the running step has other weights than the last
        self._weights = ""
        self._executor = executor
        self._scheduler = Scheduler(limits, capabilities)
        self._replies: dict[Sequence, Reply] = {}
        self._changed = threading.Condition()
        self._drafts = capabilities.checks_drafts and limits.max_draft_tokens > 0
        # A draft follows from the last token, so it cannot be planned before that is known.
        self._plans_ahead = capabilities.is_asynchronous and not self._drafts
        self._flight: _Flight | None = None
        self._num_steps = 0
        self._step_times: deque[StepTime] = deque(maxlen=256)
        self._num_computed_tokens = 0

    def submit(self, request: Request) -> Sequence:
        return self.admit(self.prepare(request))

    def prepare(self, request: Request) -> Reply:
        """The part of admission whose cost grows with the request. Raises RequestError."""
        self.check_fit(request)
        self._scheduler.prepare(sequence := Sequence(request))
        if self._drafts and not request.on_logits:
            sequence.drafter = Drafter(sequence.token_ids)
        return Reply(sequence, self.vocabulary)

    def admit(self, reply: Reply, *, waits: bool = False) -> Sequence:
        """Unless it `waits` for room, raises RequestError if there is none now."""
        sequence = reply.sequence
        with self._changed:
            if not waits and len(self._replies) >= self.limits.max_batch_size:
                raise RequestError(ErrorCode.BUSY, "The shard holds as many requests as it may.")
            self._scheduler.add(sequence, waits=waits)
            self._replies[sequence] = reply
            self._changed.notify()
        if guide := sequence.request.guide:
            guide.follow(self._wake)
        return sequence

    def confirm(self, sequence: Sequence) -> None:
        """Note that the caller has one more of the sequence's outputs, so it may run further."""
        with self._changed:
            sequence.num_uncollected -= 1
            if sequence.num_uncollected == self.limits.max_outputs_ahead - 1:
                self._changed.notify()

    def cancel(self, sequence: Sequence) -> None:
        """Free the sequence's blocks at once. A planned step may still write to them, which is
        safe, because only a later plan can hand them out."""
        with self._changed:
            if self._replies.pop(sequence, None):
                self._scheduler.remove(sequence)
                self._changed.notify()
        if guide := sequence.request.guide:
            guide.compiled.cancel()

    def step(self, *, wait: bool = False) -> StepOutputs:
        """Finish one forward pass, if anything can run or, with `wait`, as soon as it can."""
        self.last_plan = {}
        if not (flight := self._flight or self._launch(self._watch(self._plan(wait)))):
            return []
        self.last_plan, began_at = flight.plan, self.step_began_at or 0
        ahead = self._plan(wait=False) if self._plans_ahead else {}
        # Weights are swapped in place, and so only once nothing runs on them.
        following = self._launch(ahead) if _weights_of(ahead) == flight.weights else None
        chunks, answers = [*flight.plan.values()], [*flight.results]
        ran_at = time.monotonic()
        self._watch(ahead)

        def results() -> Results:
            each = zip(flight.plan, chunks, answers, strict=True)
            return (r for r in each if r[0] not in flight.taken_back) if flight.taken_back else each

        with self._changed:
            self._scheduler.commit(results())
        if any([chunk.request.guide for chunk in chunks]):  # noqa: C419 (a list is quicker)
            self._compute_masks(results(), following)
        self._flight = following or self._launch(ahead)

        recording_at = time.monotonic()
        with self._changed:
            outputs = self._record(results())
            self._num_steps += 1
            self._num_computed_tokens += sum([chunk.end - chunk.start for chunk in chunks])
            has_prompts = bool([1 for c in chunks if c.start < len(c.request.prompt_ids)])
            seconds = ran_at - began_at, time.monotonic() - recording_at
            self._step_times.append(StepTime(self._num_steps, has_prompts, *seconds))
        if on_step := self.on_step:
            on_step(outputs)
        return outputs

    def run_only(self, weights: str | None) -> None:
        """Keep requests with any other weights waiting, until this is called with None."""
        with self._changed:
            self._scheduler.only_weights = weights
            self._changed.notify()

    def reset_prefix_cache(self) -> None:
        with self._changed:
            self._scheduler.states.blocks.withdraw_all()
            self._scheduler.states.slots.withdraw_all()

    @contextmanager
    def rehearsing(self, step_tokens: int) -> Iterator[None]:
        """For the self-check, while idle: take prompts in short chunks, into scattered blocks.

        The prefix cache is empty at the start, and at the end.
        """
        limits = replace(self.limits, max_batch_prefill_tokens=step_tokens)
        self._scheduler = Scheduler(limits, self.capabilities)
        self._scheduler.states.blocks.scatter()
        self._scheduler.states.slots.scatter()
        try:
            yield
        finally:
            self._scheduler = Scheduler(self.limits, self.capabilities)

    def steps_after(self, number: int) -> list[StepTime]:
        with self._changed:
            return [*takewhile(lambda s: s.number > number, reversed(self._step_times))][::-1]

    def load(self) -> Load:
        with self._changed:
            pool, as_tokens = self._scheduler.states.blocks, self.limits.as_tokens
            return Load(
                num_requests=len(self._replies),
                kv_tokens_used=as_tokens(pool.num_blocks - pool.num_free),
                free_requests=max(0, self.limits.max_batch_size - len(self._replies)),
                free_tokens=as_tokens(self._scheduler.num_spare_blocks),
            )

    def counters(self) -> Counters:
        return Counters(self._num_steps, self._num_computed_tokens, self._scheduler.num_preemptions)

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

    def _plan(self, wait: bool) -> dict[Sequence, Chunk]:
        with self._changed:
            while not (plan := self._scheduler.plan()) and wait:
                self._changed.wait()
            return plan

    def _watch(self, plan: dict[Sequence, Chunk]) -> dict[Sequence, Chunk]:
        """Note that the device has nothing to do before this."""
        now, weights = time.monotonic(), _weights_of(plan) if plan else self._weights
        self.running_plan, self.step_began_at = plan, now if plan else None
        self.is_swapping, self._weights = weights != self._weights, weights
        for sequence in [sequence for sequence in plan if not sequence.started_at]:
            sequence.started_at = now
        return plan

    def _launch(self, plan: dict[Sequence, Chunk]) -> _Flight | None:
        if not plan:
            return None
        return _Flight(plan, self._executor.run([*plan.values()]), _weights_of(plan), set())

    def _compute_masks(self, results: Results, following: _Flight | None) -> None:
        for sequence, _, result in results:
            if (guide := sequence.request.guide) and not isinstance(result, RequestError):
                guide.look_ahead(sequence.token_ids, len(sequence.request.prompt_ids))
                chunk = following.plan.get(sequence) if following else None
                if following and chunk and chunk.samples and sequence.is_compiling:
                    following.taken_back.add(sequence)
                    with self._changed:
                        self._scheduler.take_back(sequence)

    def _record(self, results: Results) -> StepOutputs:
        outputs, replies = [], self._replies
        for sequence, chunk, result in results:
            if (reply := replies.get(sequence)) is None:  # it has ended since the step was planned
                continue
            try:
                own = reply.record(chunk, result)
            except Exception as error:
                log.exception("Could not produce a request's output")
                message = f"The shard could not produce this request's output: {error!r}"
                own = [Output(end=RequestError(ErrorCode.INTERNAL, message))]
            for output in own:
                outputs.append((sequence, output))
                sequence.num_uncollected += 1
                if output.end is not None:
                    self.cancel(sequence)
        return outputs


def _weights_of(plan: dict[Sequence, Chunk]) -> str:
    return next((sequence.request.weights for sequence in plan), "")
