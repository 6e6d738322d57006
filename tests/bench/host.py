"""The engine's own time for a step of 64 requests, on a device that answers at once."""

import statistics
import sys
import time

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from shardline_shard.base.kinds import Capabilities
from shardline_shard.base.limits import Limits
from shardline_shard.base.plan import Choice, ChunkResult
from shardline_shard.base.request import Request
from shardline_shard.engine.engine import Engine
from shardline_shard.sampling.detokenizer import Vocabulary
from tests.support.engines import random_prompts
from tests.support.models import SMOLLM2

REQUESTS, STEPS, TARGET_MS = 64, 1000, 1


class Instant:
    """It is idle from when its results have been read until it is given the next step."""

    def __init__(self):
        self.idle_s, self._read_at = [], time.perf_counter()

    def run(self, plan):
        self.idle_s.append(time.perf_counter() - self._read_at)
        return self._read([ChunkResult(choice=Choice(300 + c.end % 900, -1.0)) for c in plan])

    def _read(self, results):
        yield from results
        self._read_at = time.perf_counter()


def measure(vocabulary, is_asynchronous):
    can, device = Capabilities(True, True, True, is_asynchronous=is_asynchronous), Instant()
    engine = Engine(device, can, Limits(2047, 2048, 2**20, REQUESTS, 2**14, 16), vocabulary)
    for prompt in random_prompts([128] * REQUESTS):
        engine.submit(Request(prompt, STEPS, stop=("no such text",)))
    steps_s = []
    for _ in range(STEPS):
        began = time.perf_counter()
        outputs = engine.step()
        steps_s.append(time.perf_counter() - began)
        assert len(outputs) == REQUESTS
        for sequence, _ in outputs:
            engine.confirm(sequence)
    return [1000 * statistics.median(each) for each in (steps_s, device.idle_s)]


def main():
    vocabulary = Vocabulary(Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json")), [0])
    rows = {
        name: measure(vocabulary, name == "Asynchronous")
        for name in ("Synchronous", "Asynchronous")
    }
    print("| Device | The engine's time for a step | The device waits |\n|---|---|---|")
    for name, (step_ms, idle_ms) in rows.items():
        print(f"| {name} | {step_ms:.2f} ms | {idle_ms:.2f} ms |")
    if any(step_ms >= TARGET_MS for step_ms, _ in rows.values()):
        sys.exit(f"A step takes over {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
