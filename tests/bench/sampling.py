"""The sampler's time for one row on a CPU, as a share of the numpy reference's.

python -m tests.bench.sampling [THREADS]
"""

import sys
import time
from functools import partial

import numpy as np
import torch

from shardline_shard.base.plan import Chunk
from shardline_shard.base.request import Request, Sampling
from shardline_shard.sampling.answers import answer
from shardline_shard.sampling.chooser import Chooser
from tests.support import reference_sampler
from tests.support.sampling import Sieve

ROUNDS = 100
VOCABULARIES = (49_152, 49_152), (152_064, 152_064), (152_064, 151_665)  # ids, and those spelled
NUCLEUS = Sampling(temperature=1.0, top_p=0.9)
CASES = {  # the spread of the logits, and the request
    "greedy": (3, {}),
    "greedy, sampler's logprobs": (3, {"sampler_logprobs": True}),
    "greedy, top 5": (3, {"top_n_tokens": 5}),
    "greedy, grammar": (3, {"guide": Sieve(152_064)}),
    "greedy, penalty": (3, {"sampling": Sampling(repetition_penalty=1.1)}),
    "temperature": (3, {"sampling": Sampling(temperature=1.0)}),
    "top-k": (3, {"sampling": Sampling(temperature=1.0, top_k=40)}),
    "top-p, peaked": (6, {"sampling": NUCLEUS}),
    "top-p": (3, {"sampling": NUCLEUS}),
    "top-p, flat": (1, {"sampling": NUCLEUS}),
    "top-p, sampler's logprobs": (3, {"sampling": NUCLEUS, "sampler_logprobs": True}),
    "typical-p": (3, {"sampling": Sampling(temperature=1.0, typical_p=0.9)}),
}


def ratio(size, num_spelled, spread, options):
    """Of the best times, taken in turns."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, spread, (1, size)).astype(np.float32)
    prompt = rng.integers(size, size=500).tolist()
    chunk = Chunk(Request(tuple(prompt), 1, **options), prompt, 499, 500, [], range(0), length=500)
    choosable = np.arange(num_spelled) if num_spelled < size else None
    ours = partial(answer, Chooser(size, range(num_spelled)), [chunk], [torch.from_numpy(logits)])
    theirs = partial(reference_sampler.answer, chunk, logits, choosable)
    times = np.array([[_seconds(ours), _seconds(theirs)] for _ in range(ROUNDS)]).min(axis=0)
    return times[0] / times[1]


def _seconds(work):
    began = time.thread_time()
    work()
    return time.thread_time() - began


@torch.inference_mode()
def main(threads=1):
    torch.set_num_threads(int(threads))
    print(" " * 28, *(f"{spelled:,} of {size:,}".rjust(20) for size, spelled in VOCABULARIES))
    for name, case in CASES.items():
        print(name.ljust(28), *(f"{ratio(*each, *case):20.2f}" for each in VOCABULARIES))


if __name__ == "__main__":
    main(*sys.argv[1:])
