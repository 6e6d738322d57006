"""Bits a weight, perplexity, and KL from transformers in float32, for us and for GGUF files."""

import argparse
from pathlib import Path

import torch

from shardline_shard.base.config import ShardConfig
from shardline_shard.checkpoint.inspection import inspect
from shardline_shard.checkpoint.record import Record
from shardline_shard.ops.cpu.matrices import Matrix
from tests.bench.folders import model_id
from tests.bench.steps import Bare
from tests.support.engines import prose
from tests.support.models import SMOLLM2, Reference

STRETCH = 512


def by_llama_cpp(path):
    from llama_cpp import Llama  # of llama-cpp-python, which is installed apart

    peer = Llama(
        str(path), n_ctx=STRETCH, n_threads=torch.get_num_threads(), logits_all=True, verbose=False
    )

    def logits(ids):
        peer.reset()
        peer.eval(ids)
        return torch.from_numpy(peer.scores[: len(ids)])

    return path.stat().st_size, logits


def by_shardline(model, quantize):
    bare = Bare(model, quantize=quantize)
    matrices = {id(m): m for m in bare.weights.values() if isinstance(m, Matrix)}.values()
    size = sum(tensor.nbytes for m in matrices for tensor in m.memory if tensor is not None)
    return size, lambda ids: bare.logits([(ids, 0)], range(len(ids)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", type=model_id, default=SMOLLM2)
    parser.add_argument("--quantize", nargs="*", default=[])
    parser.add_argument("--gguf", nargs="*", type=Path, default=[])
    parser.add_argument("--stretches", type=int, choices=range(1, 9), default=8)
    args = parser.parse_args()

    checkpoint = inspect(ShardConfig(args.model_id), Record(), download=True)
    texts = torch.tensor(prose(checkpoint.text.tokenizer, args.stretches * STRETCH)).split(STRETCH)
    reference = Reference(args.model_id)
    expected, count = (
        [reference.logprobs(t.tolist()) for t in texts],
        reference.model.num_parameters(),
    )
    del reference

    def report(name, size, logits):
        loss = divergence = 0.0
        for ids, theirs in zip(texts, expected, strict=True):
            ours = theirs if logits is None else logits(ids.tolist()).log_softmax(1)
            loss -= ours[:-1].gather(1, ids[1:, None]).mean() / len(texts)
            divergence += (theirs.exp() * (theirs - ours)).sum(1).mean() / len(texts)
        print(
            f"| {name} | {8 * size / count:.1f} | {divergence:.2g} | {loss.exp():.2f} |", flush=True
        )

    print("| | Bits a weight | KL | Perplexity |\n|---|---|---|---|")
    report("transformers", 4 * count, None)
    for quantize in (None, *args.quantize):
        report(f"Shardline {quantize or ''}", *by_shardline(args.model_id, quantize))
    for path in args.gguf:
        report(path.name, *by_llama_cpp(path))


if __name__ == "__main__":
    main()
