"""Compare the probes with the reference, and refuse to start if they differ."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq, itemgetter
from typing import Any

import torch
from torch import Tensor

from shardline_shard.checkpoint.inspection import Checkpoint
from shardline_shard.checkpoint.library import one_line
from shardline_shard.checkpoint.reader import Reader
from shardline_shard.config import ShardConfig
from shardline_shard.devices.host import free_memory_bytes
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.plan import Chunk
from shardline_shard.engine.request import Request
from shardline_shard.errors import Refusal
from shardline_shard.model.decoder import Decoder
from shardline_shard.selfcheck.probes import Probe, generate, probe_prompts, run_probes
from shardline_shard.selfcheck.reference import Distributions, Reference, Turn, turn_of
from shardline_shard.selfcheck.store import Answers, Store
from shardline_shard.state import SelfCheck

log = logging.getLogger(__name__)

# A probe's mean KL divergence, in nats. docs/models.md has the margins on both sides.
LIMITS = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "int8": 5e-2}
ROPE_TOLERANCE = 1e-3  # relative
REMEDY = (
    "The shard would serve wrong text. Try --disable-custom-kernels or another --dtype{}; "
    "--skip-self-check starts it regardless."
)


@dataclass(frozen=True)
class Verdict:
    level: SelfCheck
    detail: str
    divergence: float = 0.0  # of the worst probe


@dataclass(frozen=True)
class Subject:
    """What is being checked."""

    config: ShardConfig
    checkpoint: Checkpoint
    fingerprint: str
    reader: Reader
    engine: Engine
    decoder: Decoder[Any, Any, Any] | None  # none if transformers runs the model


def check(subject: Subject) -> Verdict:
    """Raises Refusal, saying what differed."""
    engine, config = subject.engine, subject.config
    prompts = probe_prompts(engine, subject.checkpoint.vocab_size)
    if config.skip_self_check:
        generate(engine, [Probe("its first token", prompts[0])], 1)
        return Verdict(SelfCheck.SKIPPED, "only one token was generated")

    alone, together = run_probes(engine, prompts)
    precision = "int8" if config.quantize else subject.checkpoint.dtype
    limit, why_not = LIMITS[precision], "transformers itself runs this model"
    try:
        if subject.decoder:
            return _verify(subject, subject.decoder, [*alone, *together], limit)
    except _Differs as difference:
        raise _refusal(str(difference), config) from None
    except Refusal:
        raise
    except Exception as error:  # an endpoint must not go down because its reference cannot run
        why_not = f"transformers could not run as the reference ({one_line(error)})"
        log.warning("The self-check has no reference: %s.", why_not)

    firsts = {probe.prompt_ids: probe for probe in alone}
    worst, probe = max(((_drift(firsts[p.prompt_ids], p), p) for p in together), key=itemgetter(0))
    if not worst <= limit:
        raise _refusal(f"{probe.label} differs from the same alone {_by(worst, limit)}", config)
    return Verdict(SelfCheck.CONSISTENT, f"a batch agrees with its probes alone; {why_not}", worst)


class _Differs(Exception):
    pass


def _verify(
    subject: Subject, decoder: Decoder[Any, Any, Any], probes: list[Probe], limit: float
) -> Verdict:
    spec, longest = decoder.spec, subject.engine.limits.max_total_tokens
    counts = {probe.token_ids: len(probe.generated_ids) for probe in probes}
    # Rope is the same in all layers of one kind, and may change for long sequences.
    kinds = {(each.attention.rope, each.attention.window): i for i, each in enumerate(spec.layers)}
    places = [(layer, n) for n in (2, longest) for layer in kinds.values() if spec.ropes]

    def judge(answers: Answers, source: str) -> Verdict:
        for (layer, length), theirs in zip(places, answers.turns, strict=True):
            for fault in _rope_faults(_own_turn(decoder, layer, length), theirs):
                raise _Differs(
                    f"rope differs from transformers' in layer {layer}, at length {length}: {fault}"
                )
        scores = dict(zip(counts, answers.scores, strict=True))
        results = [
            (_divergence(scores[probe.token_ids], probe.logprobs), probe) for probe in probes
        ]
        if failed := [each for each in results if not each[0] <= limit]:
            worst, probe = max(failed, key=itemgetter(0))
            only_batched = "" if any("alone" in p.label for _, p in failed) else " Alone, all agree"
            raise _Differs(
                f"{probe.label} differs from transformers {_by(worst, limit)}.{only_batched}"
            )
        worst = max(results, key=itemgetter(0))[0]
        detail = f"KL divergence from transformers ({source}) is {worst:.1e}, under {limit:g}"
        return Verdict(SelfCheck.VERIFIED, detail, worst)

    raw = subject.checkpoint.config
    question = {"model": subject.fingerprint, "config": raw, "counts": counts, "places": places}
    store = Store(subject.config.cache_dir, question)
    if cached := store.read():
        try:
            return judge(cached, "cached")
        except (_Differs, ValueError, RuntimeError):
            pass  # the fingerprint samples the weights, so only fresh scores can convict

    largest = max(math.prod(entry.shape) for entry in subject.checkpoint.tensors.values())
    if 4 * largest > free_memory_bytes():
        raise MemoryError("too little memory is free for its largest tensor")
    reference = Reference({**raw, "vocab_size": spec.vocab_size}, spec.family, subject.reader)
    answers = Answers(
        reference.score(list(counts), list(counts.values())),
        [reference.turn(layer, length) for layer, length in places],
    )
    store.write(answers)
    return judge(answers, "computed")


def _divergence(reference: Distributions, logprobs: Tensor) -> float:
    """Mean KL divergence over the reference's likeliest tokens, with all the rest as one more."""
    ours = logprobs.gather(1, torch.tensor(reference.ids))
    p, q = (_with_rest(each.double().exp()) for each in (torch.tensor(reference.logprobs), ours))
    return (p * (p.log() - q.log())).sum(dim=1).mean().item()


def _with_rest(probabilities: Tensor) -> Tensor:
    # The floor on the rest is above float32's rounding of the total.
    rest = (1 - probabilities.sum(dim=1, keepdim=True)).clamp(min=1e-5)
    return torch.cat([probabilities.clamp(min=1e-300), rest], dim=1)


def _drift(first: Probe, second: Probe) -> float:
    """Mean KL divergence up to the first token on which the two part ways."""
    same = takewhile(bool, map(eq, first.generated_ids, second.generated_ids))
    count = len(list(same)) + 1
    p, q = first.logprobs[:count], second.logprobs[:count]
    return (p.exp() * (p - q)).sum(dim=1).mean().item()


def _own_turn(decoder: Decoder[Any, Any, Any], layer: int, length: int) -> Turn:
    prompt = (0,) * length
    rotations = decoder.rotations([Chunk(Request(prompt, 1), prompt, 1, 2, (), range(0))])
    assert rotations is not None
    return turn_of(*rotations[decoder.spec.layers[layer].attention.rope, 0])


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


def _by(divergence: float, limit: float) -> str:
    return f"by a mean KL divergence of {divergence:.2g}, where the limit is {limit:g}"


def _refusal(difference: str, config: ShardConfig) -> Refusal:
    remedy = REMEDY.format(", or leave out --quantize" if config.quantize else "")
    return Refusal(f"The self-check failed: {difference.rstrip('.')}. {remedy}")
