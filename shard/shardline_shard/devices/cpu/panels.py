"""A matrix packed in panels, as kernels/panel.h lays them out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_shard.devices.cpu.memory import Arena
from shardline_shard.engine.limits import blocks_for


class Panels:
    def __init__(
        self, arena: Arena, shape: tuple[int, int], dtype: torch.dtype, width: int
    ) -> None:
        count, inputs, lanes = blocks_for(shape[0], width), shape[1], width // 2
        self._width = width
        # `_rows` views the memory as [panel, half, lane, inputs].
        if dtype == torch.bfloat16:
            self.memory = arena.zeros((count, inputs, lanes, 2), dtype)
            self._rows = self.memory.permute(0, 3, 2, 1)
        else:
            self.memory = arena.zeros((count, inputs, 2, lanes), dtype)
            self._rows = self.memory.permute(0, 2, 3, 1)

    def write(self, start: int, rows: Tensor) -> None:
        """Copy whole panels in one go, and the ragged ends row by row."""
        width = self._width
        head = min(-start % width, len(rows))
        first, count = (start + head) // width, (len(rows) - head) // width
        tail = head + count * width
        self._rows[first : first + count] = rows[head:tail].reshape(count, *self._rows.shape[1:])
        if ragged := [*range(head), *range(tail, len(rows))]:
            places = self._locate([start + row for row in ragged])
            self._rows[places] = rows[ragged].to(self.memory.dtype)

    def read(self, ids: Sequence[int]) -> Tensor:
        return self._rows[self._locate(ids)]

    def _locate(self, ids: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        width, lanes = self._width, self._width // 2
        panel, half, lane = torch.tensor([(i // width, i // lanes % 2, i % lanes) for i in ids]).T
        return panel, half, lane
