"""The running sequences' block tables in one array, of which a step changes only a few entries."""

import numpy as np

from shardline_shard.ops.spans import Integers, Spans, integers


class BlockTables:
    """Position p of a span is in block `blocks[table, row, p // block_size]`, if it sees p."""

    def __init__(self, shape: tuple[int, int, int], block_size: int) -> None:
        """There must be a row for each sequence of a step."""
        self.blocks = np.zeros(shape, np.int32)
        self._block_size = block_size
        self._row_by_key: dict[int, int] = {}
        self._keys = [0] * shape[1]
        self._known = np.zeros(shape[1], np.int64)  # how many tokens each row's blocks hold
        self._used_at = np.zeros(shape[1], np.int64)
        self._num_updates = 0

    def update(self, spans: Spans) -> tuple[Integers, list[int]]:
        """Each span's row, and the places in one flattened table that have changed."""
        find, size, width = self._row_by_key.get, self._block_size, self.blocks.shape[2]
        rows = integers([find(span.key, -1) for span in spans])
        self._num_updates += 1
        self._used_at[rows[rows >= 0]] = self._num_updates
        for index in np.flatnonzero(rows < 0).tolist():
            rows[index] = self._row_for(spans[index].key)

        changed: list[int] = []
        ends, known = spans.ends, self._known[rows]
        short = np.flatnonzero(ends > known)
        bounds = (known[short] // size).tolist(), ((ends[short] - 1) // size + 1).tolist()
        for index, row, first, end in zip(
            short.tolist(), rows[short].tolist(), *bounds, strict=True
        ):
            for number, table in enumerate(spans[index].tables):
                self.blocks[number, row, first:end] = table[first:end]
            self._known[row] = end * size
            changed += range(row * width + first, row * width + end)
        return rows, changed

    def _row_for(self, key: int) -> int:
        """The one that has been unused longest."""
        if (row := self._row_by_key.get(key)) is None:
            row = int(self._used_at.argmin())
            assert self._used_at[row] < self._num_updates, "a step has too many sequences"
            self._row_by_key.pop(self._keys[row], None)
            self._keys[row], self._known[row], self._used_at[row] = key, 0, self._num_updates
            if key:
                self._row_by_key[key] = row
        return row
