"""The checks. Each says what it found, or raises Failed."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from shardline_shard.base.errors import Refusal
from shardline_shard.base.request import Sampling
from shardline_shard.startup.conformance.judge import Judge
from shardline_shard.startup.conformance.shapes import Shape, has_buckets, shapes_of, shapes_run
from shardline_shard.startup.selfcheck.choices import wrong_choice
from shardline_shard.startup.selfcheck.probes import tokens_to_overlap
from shardline_shard.startup.selfcheck.texts import TEXTS
from shardline_shard.startup.selfcheck.traffic import DRAWING, NEW_TOKENS, Failed, Probe, play
from shardline_shard.startup.selfcheck.verdict import Subject, check

NUM_SHORT_PROMPTS = 7  # a prime, so that slots a power of two apart never hold the same
SAMPLINGS = (*(Sampling(temperature=each) for each in (0, 0.1, 1, 2)), DRAWING)
SPEED_PROMPT_TOKENS, SPEED_NEW_TOKENS, SPEED_CLIENTS = 512, 32, 32


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


class Checks:
    def __init__(self, subject: Subject, progress: Callable[[str], None]) -> None:
        self._subject, self._progress = subject, progress
        self._engine, self._limits = subject.engine, subject.engine.limits
        self._judge = Judge(subject)
        self._num_slots = min(self._limits.max_batch_size, self._limits.num_blocks_each)
        self._half = self._limits.max_total_tokens // 2
        self._random = random.Random(0)
        encode, size = self._engine.vocabulary.tokenizer.encode, subject.checkpoint.vocab_size
        self._words = [i for text, _ in TEXTS for i in encode(text).ids if i < size] or [0]

    def run(self) -> Iterator[Result]:
        for name, own in {
            "reference": self._reference,
            "sampling": self._sampling,
            "every slot": self._slots,
            "every bucket": self._buckets,
            "joining and leaving": self._comings_and_goings,
            "speed": self._speed,
        }.items():
            self._progress(name)
            try:
                yield Result(name, True, own())
            except Failed as failure:
                yield Result(name, False, str(failure))

    def _reference(self) -> str:
        config = replace(self._subject.config, skip_self_check=False)
        try:
            verdict = check(replace(self._subject, config=config))
        except Refusal as refusal:
            raise Failed(str(refusal)) from None
        return f"{verdict.level.value}: {verdict.detail}"

    def _sampling(self) -> str:
        """A device may choose some of a batch's tokens itself, and leave others to the host."""
        most = self._limits.max_input_tokens
        probes = [
            Probe(f"request {i + 1}", self._short(i)[:most], replace(sampling, seed=i))
            for i, sampling in enumerate(SAMPLINGS * 2)
        ]
        play(self._engine, probes)
        if fault := wrong_choice(self._engine, probes):
            raise Failed(fault)
        return "greedy and drawn tokens, and their logprobs, agree with the logits"

    def _slots(self) -> str:
        probes = [Probe(f"slot {i + 1}", self._short(i)) for i in range(self._num_slots)]
        widest = max(map(len, play(self._engine, self._overlapping(probes))))
        return f"{len(probes)} slots, up to {widest} in one step; {self._judge.compare(probes)}"

    def _buckets(self) -> str:
        shapes, reached, watched = shapes_of(self._subject), set[Shape](), []
        for count, shape in enumerate(shapes, 1):
            self._progress(f"bucket {count} of {len(shapes)}, {shape}")
            probes = self._probes_for(shape, shapes)
            for step in play(self._engine, probes):
                reached.update(shapes_run(step, shapes, self._subject))
            watched += [probe for probe in probes if probe.sees_logits]
        self._progress("the buckets' tokens")
        missed = ", ".join(str(shape) for shape in shapes if shape not in reached)
        limited = f" (within these limits no request reached {missed})" * bool(missed)
        return f"{len(reached)} of {len(shapes)} shapes{limited}; {self._judge.compare(watched)}"

    def _probes_for(self, shape: Shape, shapes: list[Shape]) -> list[Probe]:
        """One that fills the shape's context, and short ones to fill its rows."""
        label, total = f"the long request of {shape}", self._limits.max_total_tokens
        if shape.tokens > 1:
            # It must be too long for the next context down, and its last stretch for the next size.
            shorter = max(
                (s.context for s in shapes if s[:2] == shape[:2] and s < shape), default=0
            )
            below = max(s.tokens for s in (Shape(1, 1, 0), *shapes) if s.tokens < shape.tokens)
            budget, most = self._limits.max_batch_prefill_tokens, max(s.tokens for s in shapes)
            stride = budget if self._engine.capabilities.chunks_prompts else total
            longest = min(shape.context, total - 1)
            lengths = sorted(range(longest, shorter, -1), key=lambda n: n + NEW_TOKENS > total)
            fitting = (n for n in lengths if below <= (n - 1) % stride % most < shape.tokens)
            return [Probe(label, self._fresh(next(fitting, longest)))]

        rows = min(shape.sequences, self._num_slots)
        if has_buckets(self._subject):
            return self._sharing_a_prompt(shape, rows)
        others = [
            Probe(f"row {row + 1} of {shape}", self._short(row), sees_logits=row == rows - 1)
            for row in range(1, rows)
        ]
        num_tokens = tokens_to_overlap(self._engine, others)
        spare = self._limits.num_blocks_each - len(others)
        length = min(shape.context, total, spare * self._limits.block_size) - num_tokens
        long = Probe(label, self._fresh(max(1, length)), num_tokens=num_tokens)
        return [long, *self._overlapping(others)]

    def _sharing_a_prompt(self, shape: Shape, rows: int) -> list[Probe]:
        """Their contexts add up to the shape's, and the prefix cache holds most of that once."""
        size, num_tokens = self._limits.block_size, self._limits.max_outputs_ahead
        length = min(shape.context // (rows * size) * size, self._limits.max_total_tokens)
        shared = self._fresh(max(0, length - num_tokens - 2))
        probes = [
            Probe(f"row {row + 1} of {shape}", shared + self._fresh(2), num_tokens=num_tokens)
            for row in range(rows)
        ]
        for probe in probes[1:-1]:
            probe.sees_logits = False
        return probes

    def _comings_and_goings(self) -> str:
        pause = self._limits.max_outputs_ahead
        probes = [
            Probe("the request that stalls", self._short(0), num_tokens=pause + 8, stalls=True),
            Probe("the request that stays", self._short(1), num_tokens=pause + 8),
            Probe("the request that leaves", self._short(2), joins_at=1, leaves_after=8),
            Probe("the one-token prompt", self._fresh(1), joins_at=4),
            Probe("the request that takes a freed place", self._short(3), joins_at=10),
            Probe("the long prompt", self._fresh(min(100, self._half)), joins_at=12),
            Probe("the request that joins a stalled one", self._short(4), joins_at=pause + 2),
        ]
        play(self._engine, probes)
        if (load := self._engine.load()).num_requests or load.kv_tokens_used:
            raise Failed(f"{load.kv_tokens_used} tokens of KV are held after all requests ended")
        return self._judge.compare(probes)

    def _speed(self) -> str:
        def rate(count: int, length: int, num_tokens: int) -> tuple[int, float]:
            timed = partial(Probe, "a timed request", num_tokens=num_tokens, sees_logits=False)
            probes = [timed(self._fresh(length), Sampling()) for _ in range(count)]
            began_at = time.perf_counter()
            play(self._engine, probes)
            return sum(len(c.generated_ids) for c in probes), time.perf_counter() - began_at

        length, count = min(SPEED_PROMPT_TOKENS, self._half), min(SPEED_CLIENTS, self._num_slots)
        _, first_s = rate(1, length, 1)
        alone, alone_s = rate(1, 1, SPEED_NEW_TOKENS)
        together, together_s = rate(count, 1, SPEED_NEW_TOKENS)
        return (
            f"{1000 * first_s:.0f} ms to the first token of a {length}-token prompt; "
            f"{alone / alone_s:.1f} tokens/s for one request, "
            f"{together / together_s:.1f} for {count}"
        )

    def _overlapping(self, probes: list[Probe]) -> list[Probe]:
        num_tokens = tokens_to_overlap(self._engine, probes)
        for probe in probes:
            probe.num_tokens = num_tokens
        return probes

    def _short(self, index: int) -> tuple[int, ...]:
        index %= NUM_SHORT_PROMPTS
        return tuple((self._words * 40)[4 * index :][: min(2 + index, self._half)])

    def _fresh(self, length: int) -> tuple[int, ...]:
        """A prompt of which the prefix cache has nothing."""
        return tuple(self._random.choices(self._words, k=length))
