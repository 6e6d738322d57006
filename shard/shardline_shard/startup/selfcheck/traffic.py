"""Play probes through the production path, and keep the logits behind each token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

from shardline_shard.base.errors import ErrorCode, Refusal, RequestError
from shardline_shard.base.request import Guide, Request, Sampling
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.sequence import Sequence

NEW_TOKENS = 12
# Greedy text soon repeats itself, and a model that is sure of the next token hides a fault.
DRAWING = Sampling(temperature=1.0, top_k=20)


class Failed(Refusal):
    """A check has found a fault. The device can still be asked more."""


@dataclass
class Probe:
    """A request, how its caller behaves, and what it was given."""

    label: str
    prompt_ids: tuple[int, ...]
    sampling: Sampling = DRAWING
    adapter: str = ""
    guide: Guide | None = None
    num_tokens: int = NEW_TOKENS
    sees_logits: bool = True
    joins_at: int = 0  # a step
    leaves_after: int | None = None  # so many tokens
    stalls: bool = False  # it collects nothing while anybody else can run
    num_given: int | None = None  # of `prompt_ids`, before those that count as resumed output
    generated_ids: list[int] = field(default_factory=list)
    reported: list[float] = field(default_factory=list)  # their logprobs
    logits: list[Tensor] = field(default_factory=list)  # behind each of them
    num_cached: int = 0  # of its prompt's tokens

    @property
    def token_ids(self) -> tuple[int, ...]:
        return (*self.prompt_ids, *self.generated_ids)

    @property
    def logprobs(self) -> Tensor:
        return torch.stack(self.logits).log_softmax(dim=1)

    def keep(self, logits: Tensor) -> None:
        self.logits.append(logits.clone())

    def again(self, label: str) -> "Probe":
        return Probe(label, self.prompt_ids, self.sampling, self.adapter)


def play(engine: Engine, probes: Iterable[Probe], blame: str = "{} failed.") -> list[list[range]]:
    """Returns the positions that each step computed. The engine is left idle, come what may."""
    waiting = sorted(probes, key=lambda probe: probe.joins_at)
    running: dict[Sequence, Probe] = {}
    steps: list[list[range]] = []
    try:
        for step in count():
            while waiting and waiting[0].joins_at <= step and (own := _admit(engine, waiting[0])):
                running[own] = waiting.pop(0)
            if not (waiting or running):
                break
            if computed := _step(engine, running, blame):
                steps.append(computed)
            elif engine.last_plan:  # planned ahead, for requests that have left since
                continue
            elif stalled := [sequence for sequence in running if sequence.num_uncollected]:
                for sequence in stalled:
                    engine.confirm(sequence)
            elif running or (waiting and waiting[0].joins_at <= step):
                raise Failed("the engine stopped making progress")
    finally:
        for sequence in running:
            engine.cancel(sequence)
    return steps


def _admit(engine: Engine, probe: Probe) -> Sequence | None:
    """Past the longest prompt, tokens are given as a resumed request's are."""
    ids, limits = probe.prompt_ids, engine.limits
    given = probe.num_given or min(len(ids), limits.max_input_tokens)
    probe.num_given = given
    request = Request(
        ids[:given],
        min(len(ids) + probe.num_tokens, limits.max_total_tokens) - given,
        generated_ids=ids[given:],
        sampling=probe.sampling,
        ignore_eos=True,
        guide=probe.guide,
        on_logits=probe.keep if probe.sees_logits else None,
        adapter=probe.adapter,
    )
    try:
        return engine.submit(request)
    except RequestError as error:
        if error.code is not ErrorCode.BUSY:
            raise
        return None


def _step(engine: Engine, running: dict[Sequence, Probe], blame: str) -> list[range]:
    outputs = engine.step()
    chunks = (chunk for sequence, chunk in engine.last_plan.items() if sequence in running)
    computed = [range(c.start, c.end) for c in chunks if c.end > c.start]
    for sequence, output in outputs:
        if (probe := running.get(sequence)) is None:  # it has left, amid a draft's tokens
            continue
        if isinstance(output.end, RequestError):
            raise Failed(f"{blame.format(probe.label)} {output.end}")
        probe.num_cached = sequence.num_cached or 0
        probe.generated_ids += [token.id for token in output.tokens]
        probe.reported += [token.logprob for token in output.tokens]
        if not probe.stalls:
            engine.confirm(sequence)
        if output.end or len(probe.generated_ids) == probe.leaves_after:
            engine.cancel(sequence)
            del running[sequence]
    return computed
