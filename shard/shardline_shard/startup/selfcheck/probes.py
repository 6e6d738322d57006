"""The self-check's probes: short ones, a batch of them, and long ones in scattered blocks."""

from collections.abc import Iterable
from dataclasses import replace

from shardline_shard.base.request import Sampling
from shardline_shard.engine.engine import Engine
from shardline_shard.startup.selfcheck.texts import SENTENCES, TEXTS
from shardline_shard.startup.selfcheck.traffic import DRAWING, NEW_TOKENS, Probe, play

# Where a batch has no fixed slots, this many stand for all: more than a kernel's tile of rows.
MAX_TOGETHER = 8
MAX_WATCHED = 32  # of a static batch's rows, since each one's logits are kept and scored
MAX_BLOCK_TOKENS = 64  # a larger block holds a whole sequence
CUE_TOKENS = 6  # repeated from earlier in a prompt, to draw attention there


def short_probes(engine: Engine, vocab_size: int, adapter: str) -> list[Probe]:
    most = min(engine.limits.max_input_tokens, engine.limits.max_total_tokens // 2)
    prompts = [_encode(engine, text, vocab_size)[: min(length, most)] for text, length in TEXTS]
    probes = [
        Probe(f"probe {number} alone", prompt, replace(DRAWING, seed=len(prompt)), adapter)
        for number, prompt in enumerate(prompts, 1)
    ]
    # A static device takes a draw with no filter in another graph.
    probes[-1].sampling = replace(probes[-1].sampling, temperature=0.7, top_k=None)
    return probes


def run_together(engine: Engine, alone: list[Probe], *, in_every_slot: bool) -> list[Probe]:
    """The same probes, over and over, in one batch. Returns those that are to be checked."""
    slots = min(engine.limits.max_batch_size, engine.limits.num_blocks)
    count = slots if in_every_slot else min(MAX_TOGETHER, engine.limits.max_batch_size)
    together = [
        alone[index].again(f"probe {index + 1} in slot {slot + 1} of a batch")
        for slot, index in enumerate(slot % len(alone) for slot in range(count))
    ]
    watched = {at * (count - 1) // (MAX_WATCHED - 1) for at in range(MAX_WATCHED)}
    for slot, probe in enumerate(together):
        probe.sees_logits = slot in watched
    # An adapter must find its own rows among the base model's.
    company = [Probe("a probe of the base model", alone[0].prompt_ids)] if alone[0].adapter else []
    generate(engine, [*together[:1], *company, *together[1:]], tokens_to_overlap(engine, together))
    return [probe for probe in together if probe.sees_logits]


def run_long(engine: Engine, vocab_size: int, adapter: str) -> tuple[list[Probe], Probe]:
    """Two prompts of three blocks side by side, and then one that begins with two cached blocks.

    Each ends by quoting its second block, so that its answer depends on that. Chunks end inside
    blocks, and answers run into a fourth.
    """
    limits, size = engine.limits, min(engine.limits.block_size, MAX_BLOCK_TOKENS)
    length = min(3 * size - 5, limits.max_input_tokens, limits.max_total_tokens - NEW_TOKENS)
    # The reference takes one pass, which is not the same where rope scales with the length.
    while length > 1 and engine.capabilities.kv_variant(length + NEW_TOKENS, length + NEW_TOKENS):
        length -= 1

    def quoting(label: str, sentences: Iterable[str], start: int) -> Probe:
        ids = _encode(engine, " ".join(sentences), vocab_size)[: max(1, length - CUE_TOKENS)]
        prompt = (ids + ids[start : start + CUE_TOKENS])[: max(1, length)]
        return Probe(label, prompt, Sampling(), adapter)

    label = "long probe {} (in chunks and scattered blocks)"
    pair = [
        quoting(label.format(1), SENTENCES, size),
        quoting(label.format(2), SENTENCES[::-1], size),
    ]
    cached = quoting("the probe from the prefix cache", SENTENCES, size - CUE_TOKENS // 2)
    with engine.rehearsing(step_tokens=size + 5):
        generate(engine, pair)
        generate(engine, [cached])
    return pair, cached


def run_plainly(engine: Engine, probe: Probe) -> Probe:
    """Its twin: alone, in one chunk, with nothing cached."""
    with engine.rehearsing(step_tokens=len(probe.prompt_ids)):
        generate(engine, [twin := probe.again(f"the twin of {probe.label}")])
    return twin


def tokens_to_overlap(engine: Engine, probes: Iterable[Probe]) -> int:
    """So many that the first probe is still decoding when the last has begun to."""
    limits = engine.limits
    lengths, row = (
        [len(probe.prompt_ids) for probe in probes],
        engine.capabilities.prompt_row_tokens,
    )
    steps = sum(length + -length % row for length in lengths) // limits.max_batch_prefill_tokens
    return min(max(NEW_TOKENS, steps + NEW_TOKENS // 2), limits.max_outputs_ahead)


def generate(engine: Engine, probes: list[Probe], num_tokens: int = NEW_TOKENS) -> None:
    for probe in probes:
        probe.num_tokens = num_tokens
    play(engine, probes, blame="The model failed on {}.")


def _encode(engine: Engine, text: str, vocab_size: int) -> tuple[int, ...]:
    return tuple(i for i in engine.vocabulary.tokenizer.encode(text).ids if i < vocab_size) or (0,)
