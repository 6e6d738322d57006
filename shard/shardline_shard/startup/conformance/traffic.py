"""Play a script of requests through the engine, and keep what each was given."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Request
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.sequence import Sequence
from shardline_shard.startup.selfcheck.probes import NEW_TOKENS, Probe


class Failed(Exception):
    """A check has found a fault. The device can still be asked more."""


@dataclass
class Client(Probe):
    """A probe, and how its caller behaves."""

    num_tokens: int = NEW_TOKENS
    sees_logits: bool = True
    joins_at: int = 0  # a step
    leaves_after: int | None = None  # so many tokens
    stalls: bool = False  # it collects nothing while anybody else can run
    num_given: int | None = None  # of `prompt_ids`, before those that count as resumed output


@dataclass(frozen=True)
class Computed:
    """One request's share of a step."""

    num_tokens: int
    end: int


def play(engine: Engine, clients: Iterable[Client]) -> list[list[Computed]]:
    """Returns what each step computed. The engine is left idle, come what may."""
    waiting = sorted(clients, key=lambda client: client.joins_at)
    running: dict[Sequence, Client] = {}
    steps: list[list[Computed]] = []
    try:
        for step in count():
            while waiting and waiting[0].joins_at <= step and (own := _admit(engine, waiting[0])):
                running[own] = waiting.pop(0)
            if not (waiting or running):
                break
            if computed := _step(engine, running):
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


def _admit(engine: Engine, client: Client) -> Sequence | None:
    """Past the longest prompt, tokens are given as a resumed request's are."""
    ids, limits = client.prompt_ids, engine.limits
    given = client.num_given or min(len(ids), limits.max_input_tokens)
    client.num_given = given
    request = Request(
        ids[:given],
        min(len(ids) + client.num_tokens, limits.max_total_tokens) - given,
        generated_ids=ids[given:],
        sampling=client.sampling,
        ignore_eos=True,
        on_logits=client.keep if client.sees_logits else None,
    )
    try:
        return engine.submit(request)
    except RequestError as error:
        if error.code is not ErrorCode.BUSY:
            raise
        return None


def _step(engine: Engine, running: dict[Sequence, Client]) -> list[Computed]:
    outputs = engine.step()
    chunks = (chunk for sequence, chunk in engine.last_plan.items() if sequence in running)
    computed = [Computed(c.end - c.start, c.end) for c in chunks if c.end > c.start]
    for sequence, output in outputs:
        if (client := running.get(sequence)) is None:  # it has left, amid a draft's tokens
            continue
        if isinstance(output.end, RequestError):
            raise Failed(f"{client.label} failed. {output.end}")
        client.generated_ids += [token.id for token in output.tokens]
        client.reported += [token.logprob for token in output.tokens]
        if not client.stalls:
            engine.confirm(sequence)
        if output.end or len(client.generated_ids) == client.leaves_after:
            engine.cancel(sequence)
            del running[sequence]
    return computed
