"""The batch workload with a mix of adapters, over the same without, and how long updates take."""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import torch
from huggingface_hub import snapshot_download

from tests.bench.load import WORKLOADS, alternate, complete, prompts_for, summary
from tests.support.models import SMOLLM2, Reference
from tests.support.processes import Http


async def rate(url, names, seed):
    """Output tokens a second. The requests take the names in turn."""
    workload = WORKLOADS["batch"]
    waiting = zip(itertools.cycle(names), prompts_for(workload, seed), strict=False)

    async def client():
        for name, prompt in waiting:
            await complete(url, name, prompt, workload.output_tokens)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(workload.num_clients)))
    return workload.num_requests * workload.output_tokens / (time.perf_counter() - began)


def seconds_for(server, path, **body):
    reply = server.post(path, body)
    reply.raise_for_status()
    return reply.elapsed.total_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--mixed", type=int, nargs="+", default=[8, 32], help="adapters in a run")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=5)
    args = parser.parse_args()
    names = [f"a{number}" for number in range(max(args.mixed))]
    with tempfile.TemporaryDirectory() as root:
        base = Reference(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors"]))
        with torch.no_grad():
            base.model.model.norm.weight *= 1.01
        base.model.bfloat16().save_pretrained(Path(root, "next"))
        model = peft.get_peft_model(
            base.model, peft.LoraConfig(r=args.rank, target_modules="all-linear")
        )
        for name in names:
            for key, parameter in model.named_parameters():
                if "lora_B" in key:
                    parameter.data.normal_(std=0.002)
            model.save_pretrained(Path(root, name))

        with Http("serve", SMOLLM2, "--update-root", root, self_check=True) as server:
            load = partial(seconds_for, server.ready(), "/v1/load_lora_adapter")
            first, *others = (load(lora_name=name, lora_path=name) for name in names)
            print(f"Loading: the first {first:.2f} s, the rest {statistics.median(others):.2f}")
            mixes = [[SMOLLM2], *(names[:count] for count in args.mixed)]
            plain, *mixed = alternate([partial(rate, server.url, m) for m in mixes], args.rounds)
            print(f"No adapter: {summary(plain)} tokens a second")
            for count, own in zip(args.mixed, mixed, strict=True):
                ratio = statistics.median(a / b for a, b in zip(own, plain, strict=True))
                print(f"{count} adapters: {summary(own)}, {ratio:.2f}x")
            taken_s = seconds_for(server, "/update_weights_from_disk", model_path="next")
            print(f"New weights took {taken_s:.1f} s")


if __name__ == "__main__":
    main()
