"""A request's progress through the engine."""

from typing import Any

from shardline_shard.base.request import Request
from shardline_shard.engine.blocks import block_key
from shardline_shard.engine.drafts import Drafter


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.token_ids = [*request.prompt_ids, *request.generated_ids]
        self.tables: list[list[int]] = []  # none until it starts, and while it is preempted
        self.tables_key = 0  # see Span.key
        self.num_freed: list[int] = []  # of each table's first blocks, which its window has passed
        self.slots = 0, 0  # where its recurrent state is, and where its next chunk leaves it
        self.num_computed = 0  # tokens that its state has taken in
        self.num_to_redo = 0  # drafts that were right, but have yet to reach the recurrent state
        self.copy_points: set[int] = set()  # positions where a copy of that state is wanted
        self.reply_copy = b""  # the key of the latest copy within its reply
        self.length = len(self.token_ids)  # counts tokens that planned steps have yet to choose
        self.steady_until = 0  # before this position, decoding needs no bookkeeping but counting
        self.place = 0  # of its latest chunk, in that plan
        self.notes: dict[str, Any] = {}  # see Chunk
        self.num_published = 0  # blocks that have been offered to the prefix cache
        self.num_shared_blocks = 0  # with other sequences, when it was admitted
        self.leader: Sequence | None = None  # the one of those that it shares most with
        self.drafter: Drafter | None = None
        self.num_cached: int | None = None  # prompt tokens that were cached when it first started
        self.started_at: float | None = None  # when a step first took it, by the monotonic clock
        self.num_uncollected = 0  # outputs that its caller has not confirmed
        # Prompt positions that still owe a logprob. The first has none.
        self.unscored = range(1, len(request.prompt_ids) if request.prompt_logprobs else 1)
        self.variant = 0  # see Capabilities.kv_variant
        self.keys: list[bytes] = []

    @property
    def num_pending(self) -> int:
        """Many for a prompt or a recompute, one when decoding."""
        return self.length - self.num_computed

    @property
    def is_compiling(self) -> bool:
        guide = self.request.guide
        return guide is not None and not guide.compiled.done()

    @property
    def num_left(self) -> int:
        """How many more tokens may be planned."""
        return self.request.max_new_tokens - (self.length - len(self.request.prompt_ids))

    @property
    def next_predicted(self) -> int:
        """The first position whose token is still to be scored or chosen."""
        return self.unscored.start if self.unscored else self.length

    @property
    def num_reusable(self) -> int:
        """How many tokens may come from the prefix cache, which holds no logits."""
        return self.next_predicted - 1

    def change_variant(self, variant: int) -> None:
        self.variant, self.keys = variant, []

    def _root_key(self) -> bytes:
        """KV is shared only within one variant, one salt, and one version of each kind."""
        request = self.request
        names = repr((request.weights, request.adapter, request.cache_salt)).encode()
        return block_key(names, [self.variant])

    def key(self, index: int, block_size: int) -> bytes:
        """The prefix key of full block number `index`."""
        while len(self.keys) <= index:
            start = len(self.keys) * block_size
            previous = self.keys[-1] if self.keys else self._root_key()
            self.keys.append(block_key(previous, self.token_ids[start : start + block_size]))
        return self.keys[index]
