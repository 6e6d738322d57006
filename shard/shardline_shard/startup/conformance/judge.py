"""Compare what clients were given with transformers or, failing that, with the device itself."""

import logging
from collections.abc import Sequence
from itertools import groupby

from shardline_shard.checkpoint.library import one_line
from shardline_shard.model.spec import ModelSpec
from shardline_shard.startup.conformance.traffic import Client, Failed, play
from shardline_shard.startup.selfcheck.reference import TOP_TOKENS, Distributions
from shardline_shard.startup.selfcheck.verdict import Subject

log = logging.getLogger(__name__)

# The reference runs on the host in float32, and holds the logits of all the tokens of one pass.
REFERENCE_TOKENS = 1024


class Judge:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        model = subject.checkpoint.model
        self._spec = model if isinstance(model, ModelSpec) else None  # while it has a reference

    def compare(self, clients: Sequence[Client]) -> str:
        """Says how near the furthest is, or raises Failed."""
        yardstick = self._subject.yardstick
        alike = {_key(client): client for client in clients}
        scored = self._reference([each for each in alike.values() if self._is_in_reach(each)])
        expected = {key: scored.get(key) or self._rebuilt(each) for key, each in alike.items()}
        results = [(yardstick.against_reference(c, expected[_key(c)]), c) for c in clients]
        worst, client = max(results, key=lambda result: result[0])
        if worst > yardstick.limit:
            other = "transformers" if _key(client) in scored else "the same computed again alone"
            count = sum(divergence > yardstick.limit for divergence, _ in results)
            raise Failed(
                f"{client.label} differs from {other} by {yardstick.describe(worst)}; {count} of "
                f"{len(clients)} requests are past it"
            )
        num_scored = sum(_key(client) in scored for client in clients)
        return (
            f"{num_scored} of {len(clients)} requests against transformers"
            + ", the others against the same computed again alone" * (num_scored < len(clients))
            + f"; at worst {yardstick.describe(worst)}"
        )

    def _is_in_reach(self, client: Client) -> bool:
        """Rope that scales with the length is not the same in one pass as token by token."""
        length, spec = len(client.token_ids), self._spec
        return bool(spec and length <= REFERENCE_TOKENS and not spec.kv_variant(length, length))

    def _reference(self, clients: list[Client]) -> dict[object, Distributions]:
        scored: dict[object, Distributions] = {}
        if not (clients and self._spec):
            return scored
        clients.sort(key=lambda client: len(client.token_ids))
        try:
            reference = self._subject.reference(self._spec)
            for bits, group in groupby(clients, lambda c: (len(c.token_ids) - 1).bit_length()):
                alike, size = list(group), REFERENCE_TOKENS >> bits
                for batch in (alike[at : at + size] for at in range(0, len(alike), size)):
                    scores = reference.score(
                        [c.token_ids for c in batch], [len(c.generated_ids) for c in batch]
                    )
                    scored.update(zip(map(_key, batch), scores, strict=True))
        except Exception as error:
            log.warning("transformers could not run as the reference (%s).", one_line(error))
            self._spec = None
        return scored

    def _rebuilt(self, client: Client) -> Distributions:
        """Each token's logits again, from a request that is resumed just before it."""
        expected = Distributions([], [])
        for length in range(len(client.prompt_ids), len(client.token_ids)):
            ids = client.token_ids[:length]
            again = Client(
                f"{client.label}, resumed", ids, num_tokens=1, num_given=client.num_given
            )
            play(self._subject.engine, [again])
            top = again.logprobs[0].topk(min(TOP_TOKENS, len(again.logits[0])))
            expected.ids.append(top.indices.tolist())
            expected.logprobs.append(top.values.tolist())
        return expected


def _key(client: Client) -> object:
    return client.token_ids, len(client.generated_ids)
