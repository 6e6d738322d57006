"""Compare the probes with the reference, and refuse to start if they differ."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from operator import itemgetter

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.base.host import free_memory_bytes
from shardline_shard.base.phases import SelfCheck
from shardline_shard.base.plan import Span
from shardline_shard.base.store import Store
from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.library import one_line
from shardline_shard.checkpoint.matching import end_names
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.engine.engine import Engine
from shardline_shard.model.rope import rotations
from shardline_shard.model.spec import ModelSpec
from shardline_shard.ops.interface import Heads
from shardline_shard.startup.selfcheck.choices import run_steered, wrong_choice
from shardline_shard.startup.selfcheck.divergence import Yardstick
from shardline_shard.startup.selfcheck.probes import (
    generate,
    run_long,
    run_plainly,
    run_together,
    short_probes,
)
from shardline_shard.startup.selfcheck.reference import Answers, Reference, Turn, turn_of
from shardline_shard.startup.selfcheck.traffic import Probe

log = logging.getLogger(__name__)

ROPE_TOLERANCE = 1e-3  # relative
NOTES = ("", ". Alone, all agree", ". Short ones agree", ". Uncached, all agree")  # for each stage
REMEDY = (
    "The shard would serve wrong text. Try --disable-custom-kernels or another --dtype{}; "
    "--skip-self-check starts it regardless."
)


@dataclass(frozen=True)
class Verdict:
    level: SelfCheck
    detail: str


@dataclass(frozen=True)
class Subject:
    """What is being checked."""

    config: ShardConfig
    checkpoint: Checkpoint
    fingerprint: str
    reader: Reader
    engine: Engine
    adapter: str = ""  # the probes choose it, and the reader has it merged
    after_probes: Callable[[], None] = lambda: None

    @property
    def yardstick(self) -> Yardstick:
        has_experts = any(".experts." in name for name in self.checkpoint.tensors)
        own = self.config.kv_cache_dtype or ("int8" if self.config.int8 else self.checkpoint.dtype)
        return Yardstick(own, has_experts)

    def reference(self, spec: ModelSpec) -> Reference:
        tensors = self.checkpoint.tensors
        held = (name for name in tensors.keys() - end_names(spec) if ".embed_tokens" not in name)
        largest = max(math.prod(tensors[name].shape) for name in held)
        if 4 * largest > free_memory_bytes():
            raise MemoryError("too little memory is free for a layer's matrix")
        raw = {**self.checkpoint.config, "vocab_size": spec.vocab_size}
        return Reference(raw, spec.family, self.reader)


def check(subject: Subject) -> Verdict:
    """Raises Refusal, saying what differed."""
    engine, config = subject.engine, subject.config
    alone = short_probes(engine, vocab_size := subject.checkpoint.vocab_size, subject.adapter)
    if config.skip_self_check:
        generate(engine, [alone[0].again("its first token")], 1)
        return Verdict(SelfCheck.SKIPPED, "only one token was generated")

    for probe in alone:
        generate(engine, [probe])
    together = run_together(engine, alone, in_every_slot=config.kind.static_shapes)
    steered = run_steered(engine, alone[0].prompt_ids, vocab_size)
    long, cached = run_long(engine, vocab_size, subject.adapter)
    subject.after_probes()
    stages, yardstick = [alone, together, long, [cached]], subject.yardstick
    if fault := wrong_choice(engine, chain(*stages, steered)):
        raise _refusal(f"the sampler is wrong: {fault}", config)
    why_not = "transformers itself runs this model"
    try:
        if isinstance(spec := subject.checkpoint.model, ModelSpec):
            return _verify(subject, spec, stages, yardstick)
    except _Differs as difference:
        raise _refusal(str(difference), config) from None
    except Refusal:
        raise
    except Exception as error:  # an endpoint must not go down because its reference cannot run
        why_not = f"transformers could not run as the reference ({one_line(error)})"
        log.warning("The self-check has no reference: %s.", why_not)

    plain = [*alone, *(run_plainly(engine, probe) for probe in (*long, cached))]
    twins = {(probe.prompt_ids, probe.sampling): probe for probe in plain}
    for stage in stages[1:]:
        drifts = {
            p.label: yardstick.against_twin(p, twins[p.prompt_ids, p.sampling]) for p in stage
        }
        label, worst = max(drifts.items(), key=itemgetter(1))
        if worst > yardstick.limit:
            raise _refusal(
                f"{label} differs from the same alone by {yardstick.describe(worst)}", config
            )
    return Verdict(SelfCheck.CONSISTENT, f"a batch agrees with its probes alone; {why_not}")


class _Differs(Exception):
    pass


def _verify(
    subject: Subject, spec: ModelSpec, stages: list[list[Probe]], yardstick: Yardstick
) -> Verdict:
    """`stages` are simplest first, so that the first to differ says most about the cause."""
    longest = subject.engine.limits.max_total_tokens
    counts = {probe.token_ids: len(probe.generated_ids) for probe in chain(*stages)}
    # Rope is the same in all layers of one kind, and may change for long sequences.
    mixers: list[object] = [layer.mixer for layer in spec.layers]
    heads = ((i, m) for i, m in enumerate(mixers) if isinstance(m, Heads))
    kinds = {(m.rope, m.window): i for i, m in heads if m.rope is not None}
    places = [(i, rope, n) for n in (2, longest) for (rope, _), i in kinds.items()]

    def judge(answers: Answers, source: str) -> Verdict:
        for (layer, rope, length), theirs in zip(places, answers.turns, strict=True):
            for fault in _rope_faults(_own_turn(spec, rope, length), theirs):
                raise _Differs(
                    f"rope differs from transformers' in layer {layer}, at length {length}: {fault}"
                )
        scores = dict(zip(counts, answers.scores, strict=True))
        worst = 0.0
        for stage, note in zip(stages, NOTES, strict=True):
            results = {p.label: yardstick.against_reference(p, scores[p.token_ids]) for p in stage}
            label, own = max(results.items(), key=itemgetter(1))
            if (worst := max(worst, own)) > yardstick.limit:
                raise _Differs(
                    f"{label} differs from transformers by {yardstick.describe(worst)}{note}"
                )
        return Verdict(
            SelfCheck.VERIFIED, f"against transformers ({source}), {yardstick.describe(worst)}"
        )

    raw = subject.checkpoint.config
    versions = [*map(version, ("shardline", "torch", "transformers"))]
    question = versions, subject.fingerprint, raw, counts, places
    store = Store(subject.config.cache_dir, Answers, question)
    if cached := store.read():
        try:
            return judge(cached, "cached")
        except (_Differs, ValueError, RuntimeError):
            pass  # a file can be damaged, so only fresh scores can convict

    reference = subject.reference(spec)
    answers = Answers(
        reference.score(list(counts), list(counts.values())),
        [reference.turn(layer, length) for layer, _, length in places],
    )
    store.write(answers)
    return judge(answers, "computed")


def _own_turn(spec: ModelSpec, rope: int, length: int) -> Turn:
    own = rotations(spec.ropes, [Span([0], 1, (), length, length)])
    assert own is not None
    return turn_of(*own[rope, 0, :, : spec.ropes[rope].dim // 2])


def _rope_faults(ours: Turn, theirs: Turn) -> Iterator[str]:
    values: list[tuple[str, float, float]] = [
        ("the number of pairs", len(ours.angles), len(theirs.angles)),
        ("the amplitude", ours.amplitude, theirs.amplitude),
    ]
    for index, (own, other) in enumerate(zip(ours.angles, theirs.angles, strict=False)):
        values.append((f"frequency {index}", own, other))
    for name, own, other in values:
        if not math.isclose(own, other, rel_tol=ROPE_TOLERANCE):
            yield f"{name} is {own:.4g}, not {other:.4g}"


def _refusal(difference: str, config: ShardConfig) -> Refusal:
    flags = ["--quantize"] * config.int8 + ["--kv-cache-dtype"] * bool(config.kv_cache_dtype)
    remedy = REMEDY.format("".join(f", or leave out {flag}" for flag in flags))
    return Refusal(f"The self-check failed: {difference}. {remedy}")
