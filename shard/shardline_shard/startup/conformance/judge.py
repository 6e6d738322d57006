"""Compare what probes were given with transformers or, failing that, with the device itself."""

import logging
from collections.abc import Sequence
from itertools import groupby

from shardline_shard.checkpoint.library import one_line
from shardline_shard.model.spec import ModelSpec
from shardline_shard.startup.selfcheck.reference import TOP_TOKENS, Distributions
from shardline_shard.startup.selfcheck.traffic import Failed, Probe, play
from shardline_shard.startup.selfcheck.verdict import Subject

log = logging.getLogger(__name__)

# The reference runs on the host in float32, and holds the logits of all the tokens of one pass.
REFERENCE_TOKENS = 1024


class Judge:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        model = subject.checkpoint.model
        self._spec = model if isinstance(model, ModelSpec) else None  # while it has a reference

    def compare(self, probes: Sequence[Probe]) -> str:
        """Says how near the furthest is, or raises Failed."""
        yardstick = self._subject.yardstick
        alike = {_key(probe): probe for probe in probes}
        scored = self._reference([each for each in alike.values() if self._is_in_reach(each)])
        expected = {key: scored.get(key) or self._rebuilt(each) for key, each in alike.items()}
        results = [(yardstick.against_reference(c, expected[_key(c)]), c) for c in probes]
        worst, probe = max(results, key=lambda result: result[0])
        if worst > yardstick.limit:
            other = "transformers" if _key(probe) in scored else "the same computed again alone"
            count = sum(divergence > yardstick.limit for divergence, _ in results)
            raise Failed(
                f"{probe.label} differs from {other} by {yardstick.describe(worst)}; {count} of "
                f"{len(probes)} requests are past it"
            )
        num_scored = sum(_key(probe) in scored for probe in probes)
        return (
            f"{num_scored} of {len(probes)} requests against transformers"
            + ", the others against the same computed again alone" * (num_scored < len(probes))
            + f"; at worst {yardstick.describe(worst)}"
        )

    def _is_in_reach(self, probe: Probe) -> bool:
        """Rope that scales with the length is not the same in one pass as token by token."""
        length, spec = len(probe.token_ids), self._spec
        return bool(spec and length <= REFERENCE_TOKENS and not spec.kv_variant(length, length))

    def _reference(self, probes: list[Probe]) -> dict[object, Distributions]:
        scored: dict[object, Distributions] = {}
        if not (probes and self._spec):
            return scored
        probes.sort(key=lambda probe: len(probe.token_ids))
        try:
            reference = self._subject.reference(self._spec)
            for bits, group in groupby(probes, lambda c: (len(c.token_ids) - 1).bit_length()):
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

    def _rebuilt(self, probe: Probe) -> Distributions:
        """Each token's logits again, from a request that is resumed just before it."""
        expected = Distributions([], [])
        for length in range(len(probe.prompt_ids), len(probe.token_ids)):
            ids = probe.token_ids[:length]
            again = Probe(f"{probe.label}, resumed", ids, num_tokens=1, num_given=probe.num_given)
            play(self._subject.engine, [again])
            top = again.logprobs[0].topk(min(TOP_TOKENS, len(again.logits[0])))
            expected.ids.append(top.indices.tolist())
            expected.logprobs.append(top.values.tolist())
        return expected


def _key(probe: Probe) -> object:
    return probe.token_ids, len(probe.generated_ids)
