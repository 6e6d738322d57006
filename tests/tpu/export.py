"""Write the graphs of a large model's shape as StableHLO, with no weights allocated."""

import argparse
import json
import re
from pathlib import Path

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.limits import Limits
from shardline_shard.executors.static.buckets import BLOCK_SIZE, ROW_TOKENS, Bucket
from shardline_shard.executors.static.graph import Graph
from shardline_shard.executors.static.xla import XlaRuntime, widest_dtype
from shardline_shard.model.weights import Loader
from shardline_shard.ops.static.ops import StaticOps
from shardline_shard.ops.static.store import Store
from tests.support.shapes import Unwritten, spec_of

MODELS = {"llama": "Llama-3-8B", "llama-70b": "Llama-3-70B", "hybrid": "Qwen3.5-35B-A3B"}
CHIPS, BATCH, CONTEXT = 8, 32, 2048
BLOCKS = CONTEXT // BLOCK_SIZE
BUCKETS = [Bucket(BATCH, 1, BATCH * BLOCKS), Bucket(1, 1, BLOCKS), Bucket(16, ROW_TOKENS, BLOCKS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=MODELS, default="llama")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--int8", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    spec = spec_of(MODELS[args.model], **{"num_hidden_layers": args.layers} if args.layers else {})
    config = ShardConfig("", device="xla", num_shard=CHIPS, cache_dir=args.folder)
    runtime = XlaRuntime(config, widest_dtype(spec, "bfloat16"))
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

    store, layout = Store(place), spec.states(runtime.shares[0])
    ops = StaticOps(store, torch.bfloat16, CHIPS, args.int8, runtime.least_pool_bytes)
    sizes = CONTEXT - 1, CONTEXT, 512, BATCH, BATCH * CONTEXT // BLOCK_SIZE, BLOCK_SIZE
    limits = Limits(*sizes, num_slots=2 * BATCH if layout.slot_bytes else 0)
    with torch.device("meta"):
        weights = Loader(spec, ops, Unwritten(spec), runtime.shares).load_all()
        group, mask = (
            runtime.collectives(store, torch.bfloat16),
            torch.ones(spec.vocab_size // 8).byte(),
        )
        graph = Graph(spec, store, ops, weights, runtime.shares, group, limits, mask)

    caches = [*store.caches.values()]
    for bucket in BUCKETS:
        inputs = tuple(map(place, graph.inputs(bucket)))
        text = xla_model.get_stablehlo(graph.run(bucket, [*store.weights.values()], caches, inputs))
        head, body = text.split(") -> ", 1)
        head = re.sub(r"%arg\d+: tensor<((?:\d+x)*\d+)x\w+>", annotate, head)
        assert head.count("buffer_donor") == len(caches)
        text = f"{head}) -> {body}"
        (args.folder / f"{bucket}.mlir").write_text(text)

    held = spec.weights(runtime.shares[0])
    del held["embedding"]  # a step reads only a few of its rows
    facts = {
        "chips": CHIPS,
        "batch": BATCH,
        "cache_lengths": [*map(len, store.caches)],
        "cache_bytes": sum(cache.nbytes for cache in store.caches) // CHIPS,
        "weight_bytes": sum(weight.loaded_bytes(2, args.int8) for weight in held.values()),
        # KV is read, and a recurrent state is written too.
        "live_bytes": limits.num_blocks * layout.block_bytes(BLOCK_SIZE, 2)
        + 2 * BATCH * layout.slot_bytes,
    }
    (args.folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
