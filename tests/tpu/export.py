"""Write the graphs of a model of Llama-3-8B's shape as StableHLO, with no weights allocated."""

import argparse
import json
import re
from pathlib import Path

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.checkpoint.model_config import find_family, read_spec
from shardline_shard.checkpoint.record import Record
from shardline_shard.executors.static.buckets import BLOCK_SIZE, Bucket
from shardline_shard.executors.static.graph import Graph
from shardline_shard.executors.static.xla import XlaRuntime
from shardline_shard.model.layout import weight_table
from shardline_shard.model.weights import Weights
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.store import Store

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000,
}
CHIPS, KV_TOKENS, CONTEXT = 8, 65_536, 2048
BUCKETS = [Bucket(32, 1, CONTEXT // BLOCK_SIZE), Bucket(1, 512, CONTEXT // BLOCK_SIZE)]


class Shapes:
    """A checkpoint with no values."""

    def __init__(self, spec):
        self._shapes = dict(s for w in weight_table(spec).values() for s in w.stored_shapes())

    def stretches(self, name, rows, columns):
        whole = torch.empty(self._shapes[name])
        yield whole[rows, columns] if whole.ndim > 1 else whole[rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--int8", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    config = ShardConfig("", device="xla", num_shard=CHIPS, cache_dir=args.folder)
    runtime = XlaRuntime(config, "bfloat16")
    from torch_xla.core import xla_builder, xla_model  # after the runtime has set its variables

    split_axes = {}  # by shape

    def place(values, axis=None):
        split_axes["x".join(map(str, values.shape))] = axis
        return xla_builder.create_placeholder_tensor(values.shape, values.dtype)

    def annotate(argument):
        """A placeholder cannot be sharded or donated, so that is written in afterwards."""
        axis, tiles = split_axes.get(argument[1]), ["1"] * (argument[1].count("x") + 1)
        sharding = "replicated"
        if axis is not None:
            tiles[axis] = str(CHIPS)
            sharding = f"devices=[{','.join(tiles)}]<=[{CHIPS}]"
        donor = ", jax.buffer_donor = true" * (axis == 1)
        return f'{argument[0]} {{mhlo.sharding = "{{{sharding}}}"{donor}}}'

    raw = LLAMA_3_8B | {"num_hidden_layers": args.layers}
    spec, store = read_spec(raw, find_family(raw), "", Record(), ""), Store(place)
    ops = StaticOps(store, torch.bfloat16, CHIPS, args.layers, args.int8, runtime.least_pool_bytes)
    with torch.device("meta"):
        weights = Weights(spec, ops, Shapes(spec), runtime.shares)
        group, is_spelled = runtime.collectives(store), torch.ones(spec.vocab_size)
        blocks = KV_TOKENS // BLOCK_SIZE
        graph = Graph(spec, store, ops, weights, runtime.shares, group, blocks, is_spelled)

    caches = [*store.caches.values()]
    slots = len(caches[0])
    for bucket in BUCKETS:
        inputs = tuple(map(place, graph.inputs(bucket)))
        text = xla_model.get_stablehlo(graph.run(bucket, [*store.weights.values()], caches, inputs))
        head, body = text.split(") -> ", 1)
        head = re.sub(r"%arg\d+: tensor<((?:\d+x)*\d+)x\w+>", annotate, head)
        assert head.count("buffer_donor") == len(caches)
        text = f"{head}) -> {body}"
        (args.folder / f"{bucket}.mlir").write_text(text)

    held = weight_table(spec, runtime.shares[0])
    del held["embedding"]  # a step reads only a few of its rows
    facts = {
        "chips": CHIPS,
        "cache_slots": slots,
        "cache_bytes": sum(cache.nbytes for cache in store.caches) // CHIPS,
        "weight_bytes": sum(weight.loaded_bytes(2, args.int8) for weight in held.values()),
        "live_bytes": sum(cache.nbytes for cache in store.caches) // CHIPS * blocks // (blocks + 1),
    }
    (args.folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
