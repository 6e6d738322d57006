"""Generate short probes through the production path, and keep the logits behind each token."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardline_shard.engine.engine import Engine
from shardline_shard.engine.request import Request, Sampling
from shardline_shard.engine.sequence import Sequence
from shardline_shard.errors import ErrorCode, Refusal, RequestError
from shardline_shard.sampling.sampler import Scores

# Each with the most tokens to take from it. Uneven lengths put them in uneven places of a batch.
TEXTS = (
    ("Marta left the key under the blue pot, so when her brother came home he looked under", 19),
    ('def area(width, height):\n    """The area of a rectangle."""\n    return', 14),
    ("Three things to bring on a long walk:", 7),
)
NEW_TOKENS = 12
# Where a batch has no fixed slots, this many stand for all: more than a kernel's tile of rows.
MAX_TOGETHER = 8


@dataclass
class Probe:
    label: str
    prompt_ids: tuple[int, ...]
    generated_ids: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # behind each generated token
    adapter: str = ""

    @property
    def token_ids(self) -> tuple[int, ...]:
        return (*self.prompt_ids, *self.generated_ids)

    @property
    def logprobs(self) -> Tensor:
        return torch.stack(self.logits).log_softmax(dim=1)

    def keep(self, logits: Scores) -> None:
        self.logits.append(torch.tensor(logits))


def probe_prompts(engine: Engine, vocab_size: int) -> list[tuple[int, ...]]:
    most = min(engine.limits.max_input_tokens, engine.limits.max_total_tokens // 2)
    encode = engine.vocabulary.tokenizer.encode
    return [
        tuple(i for i in encode(text).ids if i < vocab_size)[: min(length, most)] or (0,)
        for text, length in TEXTS
    ]


def run_probes(
    engine: Engine, prompts: list[tuple[int, ...]], adapter: str = "", *, in_every_slot: bool
) -> tuple[list[Probe], list[Probe]]:
    """Each prompt alone, and then all of them together, over and over, in one batch."""
    alone = [Probe(f"probe {index + 1} alone", prompt) for index, prompt in enumerate(prompts)]
    for probe in alone:
        probe.adapter = adapter
        generate(engine, [probe], NEW_TOKENS)
    slots = min(engine.limits.max_batch_size, engine.limits.num_blocks)
    count = slots if in_every_slot else min(MAX_TOGETHER, engine.limits.max_batch_size)
    together = [
        Probe(
            f"probe {slot % len(prompts) + 1} in slot {slot + 1} of a batch",
            prompts[slot % len(prompts)],
            adapter=adapter,
        )
        for slot in range(count)
    ]
    # An adapter must find its own rows among the base model's.
    company = [Probe("a probe of the base model", prompts[0])] if adapter else []
    generate(engine, [*together[:1], *company, *together[1:]], tokens_to_overlap(engine, together))
    return alone, together


def tokens_to_overlap(engine: Engine, probes: Iterable[Probe]) -> int:
    """So many that the first probe is still decoding when the last has begun to."""
    limits = engine.limits
    steps = sum(len(probe.prompt_ids) for probe in probes) // limits.max_batch_prefill_tokens
    return min(max(NEW_TOKENS, steps + NEW_TOKENS // 2), limits.max_outputs_ahead)


def generate(engine: Engine, probes: list[Probe], num_tokens: int) -> None:
    waiting = list(probes)
    running: dict[Sequence, Probe] = {}
    while waiting or running:
        try:
            while waiting:
                running[engine.submit(_request(engine, waiting[0], num_tokens))] = waiting[0]
                del waiting[0]
        except RequestError as error:
            if error.code is not ErrorCode.BUSY:
                raise
        for sequence, output in engine.step():
            probe = running[sequence] if output.end is None else running.pop(sequence)
            if isinstance(output.end, RequestError):
                for other in running:
                    engine.cancel(other)
                raise Refusal(f"The model failed on {probe.label}. {output.end}")
            probe.generated_ids += [token.id for token in output.tokens]


def _request(engine: Engine, probe: Probe, num_tokens: int) -> Request:
    room = engine.limits.max_total_tokens - len(probe.prompt_ids)
    return Request(
        probe.prompt_ids,
        min(num_tokens, room),
        # Greedy text soon repeats itself, and a model that is sure of the next token hides a fault.
        sampling=Sampling(temperature=1.0, top_k=20, seed=len(probe.prompt_ids)),
        ignore_eos=True,
        on_logits=probe.keep,
        adapter=probe.adapter,
    )
