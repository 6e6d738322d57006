"""The sampler's own graphs, for all that the model's graphs do not choose by themselves."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from shardline_shard.executors.static.buckets import Bucket
from shardline_shard.ops.static.scalars import TypedScalars
from shardline_shard.ops.static.store import Store
from shardline_shard.sampling import sampler
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.rows import Rows
from shardline_shard.sampling.sampler import HUGE, Candidates, Settings

NUM_UNFILTERED = Settings._fields.index("top_k")  # a graph given only these settings has no filter
PENALTIES_EACH = 512  # for each row. A scatter is slow, so it is short, and run as often as needed


class SamplerGraph:
    """Like a Graph, but with no weights or caches. Its later inputs are already on the device."""

    def __init__(self, spelled_mask: Tensor, vocab_size: int, most_rows: int) -> None:
        self.store = Store(lambda values, _: values)
        self._spelled_mask, self._vocab_size, self._most_rows = spelled_mask, vocab_size, most_rows

    def inputs(self, bucket: Bucket) -> list[Tensor]:
        """Examples, which ask for the likeliest of some made-up logits."""
        rows = bucket.rows
        logits = torch.arange(rows * self._vocab_size).sin().view(rows, -1)
        if bucket.stage == "penalise":
            count = rows * PENALTIES_EACH
            return [torch.zeros(count, dtype=torch.int32), torch.ones(2, count), logits]
        settings = _sent(np.array([Settings()] * rows), bucket.stage)
        return [self._spelled_mask.repeat(rows, 1), settings, logits, logits.clone()]

    def run(
        self, bucket: Bucket, weights: object, caches: object, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        with TypedScalars():
            if bucket.stage == "penalise":
                return [sampler.penalise(inputs[2], *inputs[:2])]
            return self.choose(*inputs[2:], *inputs[:2])

    def choose(self, logits: Tensor, scores: Tensor, masks: Tensor, table: Tensor) -> list[Tensor]:
        """All graphs' choices have one shape, so that any graph of the next step can take them."""
        columns = (table[:, at : at + 1] for at in range(table.shape[1]))
        choices, logprobs = sampler.choose(logits, Candidates(scores, masks), Settings(*columns))
        return [F.pad(choices, (0, 0, 0, self._most_rows - len(choices))), logprobs]


def sample(
    run: Callable[[str, Sequence[Tensor | None]], Sequence[Tensor]],
    chooser: Chooser,
    plain_choices: Tensor,
    logits: Tensor,
    rows: Rows,
) -> tuple[Tensor, Tensor]:
    """`run` runs a stage's graph. The model's has already given `plain_choices`."""
    count, is_filtered = len(rows.settings), rows.settings[:, NUM_UNFILTERED:].min() < HUGE
    lists_top, scores = any(each.num_top for each in rows.extras.values()), logits
    masks = chooser.masks_of(rows)
    if penalties := chooser.penalties_of(rows):
        places, changes = penalties
        for start in range(0, len(places), size := count * PENALTIES_EACH):
            part = np.arange(start, start + size).clip(max=len(places) - 1)  # a repeat is harmless
            given = map(torch.from_numpy, (places[part], changes.take(part, axis=1)))
            [scores] = run("penalise", [*given, scores])
    elif not (is_filtered or lists_top or masks is not None):
        return plain_choices, logits
    stage = "filter" if is_filtered else "choose"
    given_masks = None if masks is None else torch.from_numpy(masks)
    choices, logprobs = run(stage, [given_masks, _sent(rows.settings, stage), logits, scores])
    return choices, logprobs.cpu() if lists_top else logprobs


def _sent(settings: NDArray[np.float64], stage: str) -> Tensor:
    count = None if stage == "filter" else NUM_UNFILTERED
    return torch.from_numpy(settings[:, :count].astype(np.float32))
