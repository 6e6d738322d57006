"""The work that a dense model needs, and the most that this machine could do of it."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support.models import SMOLLM2

PACKED_BYTES = 12.25 / 8


class Work(NamedTuple):
    """Multiply-adds for a token: in the layers, in the head, and for each token that it sees."""

    layers: float
    head: float
    attention: float

    def multiply_adds(self, start, end, num_outputs):
        """In the matrices and in attention, for the tokens from position `start` up to `end`."""
        matrices = (end - start) * self.layers + num_outputs * self.head
        return matrices, (end**2 - start**2) / 2 * self.attention


WORK = {SMOLLM2: Work(106e6, 28.3e6, 30 * 2 * 576), "dense": Work(973e6, 100.7e6, 16 * 2 * 2048)}


class Rates(NamedTuple):
    """In a second: bytes read, and multiply-adds as the matrices and as attention do them."""

    read: float
    int16: float
    float32: float

    def __str__(self):
        read, int16, float32 = (rate / 1e9 for rate in self)
        return f"{read:.0f} GB/s; {int16:.0f} G multiply-adds in int16, {float32:.0f} G in float32"


def measure():
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(__file__).with_suffix(".c"), Path(folder, "limit")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", probe], check=True)
        return Rates(*map(float, subprocess.check_output(probe).split()))


def most_tokens_per_second(work, workload, rates):
    """With no overhead. Only a lone client's decoding is bound by memory."""

    def seconds(*span):
        matrices, attention = work.multiply_adds(*span)
        return matrices / rates.int16 + attention / rates.float32

    shared, length = workload.shared_tokens, workload.shared_tokens + workload.own_tokens
    steps = workload.output_tokens - 1
    prompt_s = seconds(shared, length, 1) + seconds(0, shared, 0) / workload.num_requests
    decoding_s = seconds(length, length + steps, steps)
    if workload.num_clients == 1:
        decoding_s = max(decoding_s, steps * (work.layers + work.head) * PACKED_BYTES / rates.read)
    return workload.output_tokens / (prompt_s + decoding_s)
