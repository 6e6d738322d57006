"""The sampler's own graphs, for all that the model's graphs do not choose by themselves."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.ops.static.scalars import TypedScalars
from shardline_shard.ops.static.store import Store
from shardline_shard.sampling import sampler
from shardline_shard.sampling.answers import Answerer
from shardline_shard.sampling.rows import Row, penalties_of
from shardline_shard.sampling.sampler import HUGE, Candidates, Settings

NUM_UNFILTERED = Settings._fields.index("top_k")  # a graph given only these settings has no filter
PENALTIES_EACH = 512  # for each row. A scatter is slow, so it is short, and run as often as needed


def choose(logits: Tensor, scores: Tensor, masks: Tensor, settings: Tensor) -> list[Tensor]:
    columns = (settings[:, at : at + 1] for at in range(settings.shape[1]))
    return [*sampler.choose(logits, Candidates(scores, masks), Settings(*columns))]


class SamplerGraph:
    """Like a Graph, but with no weights or caches. Its later inputs are already on the device."""

    def __init__(self, spelled_mask: Tensor, vocab_size: int) -> None:
        self.store = Store(lambda values, _: values)
        self._spelled_mask, self._vocab_size = spelled_mask, vocab_size

    def inputs(self, bucket: Bucket) -> list[Tensor]:
        """Examples, which ask for the likeliest of some made-up logits."""
        rows = bucket.sequences
        logits = torch.arange(rows * self._vocab_size).sin().view(rows, -1)
        if bucket.stage == "penalise":
            count = rows * PENALTIES_EACH
            return [torch.zeros(count, dtype=torch.int32), torch.ones(2, count), logits]
        settings = _settings([Row()] * rows, bucket.stage)
        return [self._spelled_mask.repeat(rows, 1), settings, logits, logits.clone()]

    def run(
        self, bucket: Bucket, weights: object, caches: object, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        with TypedScalars():
            if bucket.stage == "penalise":
                return [sampler.penalise(inputs[2], *inputs[:2])]
            return choose(*inputs[2:], *inputs[:2])


def sample(
    run: Callable[[str, Sequence[Tensor]], Sequence[Tensor]],
    answerer: Answerer,
    plain_choices: Tensor,
    logits: Tensor,
    rows: list[Row],
) -> tuple[Tensor, Tensor]:
    """`run` runs a stage's graph. The model's has already given `plain_choices`."""
    is_filtered = any(min(row.settings[NUM_UNFILTERED:]) < HUGE for row in rows)
    lists_top, scores = any(row.num_top for row in rows), logits
    if any(row.penalties is not None for row in rows):
        places, changes = penalties_of(rows, answerer.vocab_size)
        for start in range(0, len(places), size := len(rows) * PENALTIES_EACH):
            part = np.arange(start, start + size).clip(max=len(places) - 1)  # a repeat is harmless
            given = map(torch.from_numpy, (places[part], changes.take(part, axis=1)))
            [scores] = run("penalise", [*given, scores])
    elif not (is_filtered or lists_top or any(row.mask is not None for row in rows)):
        return plain_choices.cpu(), logits
    stage, masks = "filter" if is_filtered else "choose", torch.from_numpy(answerer.masks_of(rows))
    choices, logprobs = run(stage, [masks, _settings(rows, stage), logits, scores])
    return choices.cpu(), logprobs.cpu() if lists_top else logprobs


def _settings(rows: list[Row], stage: str) -> Tensor:
    count = None if stage == "filter" else NUM_UNFILTERED
    return torch.tensor([row.settings[:count] for row in rows], dtype=torch.float32)
