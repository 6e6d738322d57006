"""What padding wastes on a static device, when the real scheduler plays a load of chats.

Nothing is computed or timed: each step is cut into runs as the executor cuts it, and the graphs'
multiply-adds and blocks of KV are counted from their shapes. See docs/devices.md.
"""

import math
import random
import sys
from collections import Counter
from typing import NamedTuple

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.limits import blocks_for
from shardline_shard.base.plan import Choice, ChunkResult
from shardline_shard.base.request import Request
from shardline_shard.base.tensor_parallel import Share
from shardline_shard.engine.engine import Engine
from shardline_shard.executors.memory import Needs, plan_memory
from shardline_shard.executors.static.buckets import BLOCK_SIZE, Ladder, buckets_for
from shardline_shard.model.layers.attention import Attention
from shardline_shard.ops.static.ops import GATHER_PASSES
from tests.support.engines import VOCABULARY
from tests.support.shapes import spec_of

CHIPS = 8
CHIP_GIB = {"Llama-3-8B": 15.75, "Llama-3-70B": 31.25, "Qwen3.5-35B-A3B": 15.75}  # v5e, or v6e
# Lengths are log-normal: the median, and the standard deviation of the logarithm.
PROMPT, REPLY = (400, 1.0), (250, 0.7)
TARGET = 0.25


class Waste(NamedTuple):
    arithmetic: float
    kv: float
    all_reads: float  # the padding's share of the weights and KV together
    unchosen: float  # all the arithmetic over what is needed, with experts that a token passed over
    num_graphs: int
    batch_size: int


class Counting:
    def __init__(self, spec, limits):
        self.sums, self.is_counting = Counter(), False
        self._ladder = Ladder(buckets_for(limits))
        table = spec.weights()
        layers = [weight for name, weight in table.items() if "." in name]
        self._head = spec.vocab_size * spec.hidden_size
        self._dense = sum(math.prod(w.shape) for w in layers if not w.stacked)
        self._experts = sum(math.prod(w.shape) for w in layers if w.stacked)
        self._routing = getattr(spec.layers[0].feed_forward, "routing", None)
        mixers = [layer.mixer for layer in spec.layers]
        self._width = sum(m.heads * m.head_dim for m in mixers if isinstance(m, Attention))

    def run(self, plan):
        most = self._ladder.most_prefill_tokens
        spans = [range(c.start, c.end) for c in plan]
        spans = [each[at : at + most] for each in spans for at in range(0, len(each), most)]
        blocks = [blocks_for(each.stop, BLOCK_SIZE) for each in spans]
        for own, bucket in (
            self._ladder.runs([*map(len, spans)], blocks) if self.is_counting else ()
        ):
            self._count(spans[own], bucket)
        return [ChunkResult(choice=Choice(50, -1.0) if c.samples else None) for c in plan]

    def _count(self, spans, bucket):
        routing, tokens, keys = (
            self._routing,
            bucket.rows * bucket.tokens,
            bucket.blocks * BLOCK_SIZE,
        )
        chosen = self._experts * routing.chosen / routing.count if routing else 0
        seen = sum((each.start + each.stop + 1) * len(each) / 2 for each in spans)
        needed = sum(map(len, spans)) * (self._dense + chosen) + len(spans) * self._head
        # In a decode graph each block meets one query, and one more product joins a row's blocks.
        scored = 2 * keys + bucket.rows * bucket.blocks if bucket.tokens == 1 else 2 * keys * tokens
        takes_all = routing and GATHER_PASSES * tokens * routing.chosen > routing.count
        self.sums.update(
            needed=needed + 2 * seen * self._width,
            done=tokens * (self._dense + chosen) + bucket.rows * self._head + scored * self._width,
            unchosen=tokens * (self._experts - chosen) * bool(takes_all),
            live=sum(each.stop for each in spans),
            read=keys,
            runs=1,
        )


def simulate(name, num_clients, num_requests=2000):
    """Each client sends its next request when its last has ended. Counting begins once as many
    have ended as there are clients, and stops before the load runs down."""
    spec, config = spec_of(name), ShardConfig("", device="tpu", num_shard=CHIPS)
    weight_bytes = sum(w.loaded_bytes(2, False) for w in spec.weights(Share(0, CHIPS)).values())
    needs = Needs.of(spec, config, config.kind, "bfloat16")
    limits = plan_memory(
        config, config.kind, needs, int(CHIP_GIB[name] * 2**30) - weight_bytes
    ).limits
    device, rng = Counting(spec, limits), random.Random(0)
    engine, num_sent, num_ended = Engine(device, config.kind, limits, VOCABULARY), 0, 0
    while num_ended < num_clients + num_requests:
        while num_sent - num_ended < min(num_clients, limits.max_batch_size):
            prompt, reply = (rng.lognormvariate(math.log(m), s) for m, s in (PROMPT, REPLY))
            ids, num_sent = (50,) * min(7000, math.ceil(prompt)), num_sent + 1
            request = Request(ids, min(1024, math.ceil(reply)), cache_salt=str(num_sent))
            engine.admit(engine.prepare(request), waits=True)
        device.is_counting = num_ended >= num_clients
        for sequence, output in engine.step():
            engine.confirm(sequence)
            num_ended += output.end is not None
    sums, token_bytes = device.sums, needs.block_bytes / BLOCK_SIZE
    all_bytes = sums["read"] * token_bytes + sums["runs"] * weight_bytes
    return Waste(
        1 - sums["needed"] / sums["done"],
        1 - sums["live"] / sums["read"],
        (sums["read"] - sums["live"]) * token_bytes / all_bytes,
        (sums["done"] + sums["unchosen"]) / sums["needed"],
        len(buckets_for(limits)),
        limits.max_batch_size,
    )


def main():
    print(
        "| Shape | Graphs | Batch | Clients | Arithmetic | KV read | All reads | With all experts |"
    )
    print("|---" * 8 + "|")
    missed = []
    for name in CHIP_GIB:
        for num_clients in (16, 50, 256):
            own = simulate(name, num_clients, 300 + 3 * num_clients)
            cells = own.num_graphs, own.batch_size, num_clients, *(f"{n:.0%}" for n in own[:3])
            print(f"| {name} | {' | '.join(map(str, cells))} | {own.unchosen:.1f}x |", flush=True)
            missed += [f"{name} with {num_clients}"] * (max(own[:2]) >= TARGET)
    if missed:
        sys.exit(f"Padding wastes {TARGET:.0%} or more: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
