"""The work that SmolLM2-135M needs, and the most that this machine could do of it."""

import subprocess
import tempfile
from pathlib import Path

# Multiply-adds for a token in the layers, in the head, and for each token that it sees.
LAYERS, HEAD, ATTENTION = 106e6, 28.3e6, 30 * 2 * 576
WEIGHT_BYTES = (LAYERS + HEAD) * 12.25 / 8  # packed


def multiply_adds(start, end, num_outputs):
    """For the tokens from position `start` up to `end`."""
    return (end - start) * LAYERS + num_outputs * HEAD + (end**2 - start**2) / 2 * ATTENTION


def measure():
    """Bytes read a second, and float32 multiply-adds a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, probe = Path(__file__).with_suffix(".c"), Path(folder, "limit")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", probe], check=True)
        return tuple(map(float, subprocess.check_output(probe).split()))


def most_tokens_per_second(workload, bytes_per_s, multiply_adds_per_s):
    """With no overhead. Only a lone client's decoding is bound by memory."""
    shared, length = workload.shared_tokens, workload.shared_tokens + workload.own_tokens
    steps = workload.output_tokens - 1
    prompt = multiply_adds(shared, length, 1) + multiply_adds(0, shared, 0) / workload.num_requests
    decoding_s = multiply_adds(length, length + steps, steps) / multiply_adds_per_s
    if workload.num_clients == 1:
        decoding_s = max(decoding_s, steps * WEIGHT_BYTES / bytes_per_s)
    return workload.output_tokens / (prompt / multiply_adds_per_s + decoding_s)
