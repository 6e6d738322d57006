"""Time the engine in real models' shapes, against what the same card does in a copy and a product.

Times are the wall clock's around `Engine.step`, so they include planning, sampling and text.
"""

import json
import math
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import transformers

from shardline_shard.base.config import ShardConfig
from shardline_shard.base.group import Group
from shardline_shard.base.request import Request, Sampling
from shardline_shard.checkpoint import inspection
from shardline_shard.checkpoint.entries import Stored
from shardline_shard.checkpoint.record import Record
from shardline_shard.engine.engine import Engine
from shardline_shard.executors.backend import Loading
from shardline_shard.executors.gpu.load import load
from shardline_shard.model.layers.attention import Attention
from shardline_shard.ops.gpu import vendor
from shardline_shard.sampling.chooser import Chooser
from shardline_shard.sampling.detokenizer import Vocabulary
from tests.support import tokenizers
from tests.support.engines import random_prompts, tokens_of
from tests.support.models import FAMILIES, TINY
from tests.support.shapes import SHAPES

LAYER_BYTES, OTHER_BYTES = 7 * 10**8, 4 * 10**9  # with its KV, and room to spare

WARM = Sampling(temperature=0.8, top_p=0.9)
# The requests, their prompts' length, and how they sample.
DECODES = [(1, 512, Sampling()), (1, 8000, Sampling()), (32, 512, Sampling()), (32, 512, WARM)]
DECODES += [(256, 256, Sampling())]
PREFILLS = [512, 2048, 8000]
# NVIDIA's figures for the SXM card, and the shares of them that Llama-3-8B in 16 bits should reach.
H100_BYTES_PER_S, H100_FLOPS, DECODE_GOAL, PREFILL_GOAL = 3.35e12, 989e12, 0.85, 0.6


def checks(gpu, is_small):
    half = "bfloat16" if gpu.has_bfloat16 else "float16"
    run = partial(measure, gpu, is_small, dtype=half)
    for name in ("Llama-3-8B", "hybrid", "experts"):
        yield f"the shape of {name}, in {half}", partial(run, name=name)
    if not is_small:
        yield f"int8 in {half}", partial(run, quantize="int8")
        yield f"int4 in {half}", partial(run, quantize="int4")
        yield f"{half}, with 8-bit KV", partial(run, kv_cache_dtype="fp8_e4m3fn")
        for name in ("Llama-3-8B", "experts"):
            yield f"{name}, without torch's own kernels", partial(only_triton, run, name=name)
        yield f"{half}, without graphs", partial(run, cuda_graphs=())


def only_triton(run, folder, **settings):
    with patch.multiple(vendor, has_sound_attention=lambda *_: 0, has_sound_products=lambda *_: 0):
        run(folder, **settings)


def measure(gpu, is_small, folder, name="Llama-3-8B", **settings):
    gpu.runtime.empty_cache()
    bytes_per_s, flops = limits_of(gpu, getattr(torch, settings["dtype"]), is_small)
    print(f"A copy moves {bytes_per_s / 1e9:,.0f} GB/s. A product does {flops / 1e12:.0f} TFLOP/s.")
    gpu.runtime.empty_cache()
    shape = SHAPES[name]
    if is_small:
        family = shape["model_type"]
        name, shape = f"A tiny {family}", TINY | FAMILIES[family] | {"model_type": family}
        shape["vocab_size"] = 512
    elif name == "Llama-3-8B":
        layers = min(32, max(2, (gpu.free_and_total_bytes()[0] - OTHER_BYTES) // LAYER_BYTES))
        name, shape = (
            f"{name}, with {layers} of its 32 layers",
            shape | {"num_hidden_layers": layers},
        )
    settings |= {"cuda_graphs": (2,)} if is_small else {"max_batch_total_tokens": 96 * 1024}
    config = ShardConfig(str(folder), device=gpu.device.type, prefix_caching=False, **settings)

    began = time.monotonic()
    engine, device, spec = random_engine(config, shape, gpu)
    print(f"{name}, on {device.name}: ready in {time.monotonic() - began:.0f} s.")
    assert "Triton" in device.name, "the kernels are not in use"

    has_goals = "H100 80GB HBM3" in gpu.name and name.startswith("Llama-3-8B, with 32")
    has_goals = has_goals and not (config.quantize or config.kv_cache_dtype)
    for count, length, sampling in [(2, 3, WARM)] if is_small else DECODES:
        if count * (length + 128) > engine.limits.max_batch_total_tokens and not is_small:
            continue
        seconds, context = time_decode(engine, count, length, sampling, 2 if is_small else 64)
        read_bytes = decode_bytes(spec, config, count, context)
        print(
            f"Decode, {count} x {length} tokens{' with top-p' * sampling.is_random}: "
            f"{1e3 * seconds:.2f} ms a step, {count / seconds:,.0f} tokens/s, "
            f"{read_bytes / seconds / bytes_per_s:.0%} of the bandwidth"
        )
        if has_goals and count == 1:
            print(
                f"  {read_bytes / seconds / H100_BYTES_PER_S:.0%} of peak; goal {DECODE_GOAL:.0%}"
            )
    for length in [8] if is_small else PREFILLS:
        [prompt] = random_prompts([length])
        seconds = median_seconds(gpu, partial(prefill, engine, prompt), 1 if is_small else 3)
        print(
            f"Prefill, {length} tokens: {1e3 * seconds:.1f} ms, {length / seconds:,.0f} tokens/s, "
            f"{prefill_operations(spec, length) / seconds / flops:.0%} of the arithmetic"
        )
        if has_goals:
            share = prefill_operations(spec, length) / seconds / H100_FLOPS
            print(f"  {share:.0%} of peak; goal {PREFILL_GOAL:.0%}")


def limits_of(gpu, dtype, is_small):
    """Bytes read and written in a second, and operations. On zeros a card would run faster."""
    side, count = (64, 1) if is_small else (8192, 9)
    large = torch.randn(8, side, side, dtype=dtype, device=gpu.device)
    copy = partial(torch.empty_like(large).copy_, large)
    product = partial(torch.mm, large[0], large[1].T)
    copy_s, product_s = (median_seconds(gpu, f, count, repeats=count) for f in (copy, product))
    return 2 * large.nbytes / copy_s, 2 * side**3 / product_s


def median_seconds(gpu, function, count, repeats=1):
    times = []
    for _ in range(1 + count):
        began = time.perf_counter()
        for _ in range(repeats):
            function()
        gpu.runtime.synchronize()
        times.append((time.perf_counter() - began) / repeats)
    return median(times[1:])  # the first sets things up


def time_decode(engine, count, length, sampling, num_steps):
    """The mean seconds of a step in which all decode, and the mean tokens of KV that it reads."""
    waiting_steps = math.ceil(count * length / engine.limits.max_batch_prefill_tokens)
    most = waiting_steps + num_steps + 8
    requests = [
        Request(prompt, most, sampling=sampling, ignore_eos=True)
        for prompt in random_prompts([length] * count)
    ]
    sequences = [engine.submit(request) for request in requests]

    def step():
        outputs = engine.step()
        for sequence, output in outputs:
            assert output.end is None, output.end
            engine.confirm(sequence)
        return len(tokens_of(output for _, output in outputs))

    while step() < count:
        pass
    step()  # what is now in flight was launched with the prompts behind it
    context = sum(len(each.token_ids) for each in sequences) + count * num_steps / 2
    began = time.perf_counter()
    num_tokens = sum(step() for _ in range(num_steps))
    seconds = time.perf_counter() - began
    assert num_tokens == count * num_steps
    for sequence in sequences:
        engine.cancel(sequence)
    engine.step()  # the one in flight
    return seconds / num_steps, context


def prefill(engine, prompt):
    engine.submit(Request(prompt, 1))
    outputs = []
    while engine.load().num_requests:
        for sequence, output in engine.step():
            engine.confirm(sequence)
            outputs.append(output)
    assert len(tokens_of(outputs)) == 1, outputs


def share_chosen(spec, weight):
    """Of a weight's values, by one token."""
    return spec.layers[0].feed_forward.routing.chosen / weight.stacked if weight.stacked else 1


def decode_bytes(spec, config, count, context):
    """That a step must move, if tokens choose experts evenly. A slot is read and then written."""
    weights = sum(
        weight.loaded_bytes(2, config.int8) * (1 - (1 - share_chosen(spec, weight)) ** count)
        for name, weight in spec.weights().items()
        if name != "embedding"
    )
    states = spec.states()
    token_bytes = states.block_bytes(1, 1 if config.kv_cache_dtype else 2)
    return weights + context * token_bytes + 2 * count * states.slot_bytes


def prefill_operations(spec, length):
    """Of the products with weights, and of attention. The last feed-forward takes one token."""
    last = tuple(f"{len(spec.layers) - 1}.{role}" for role in ("mlp_", "experts_"))
    weights = sum(
        math.prod(weight.shape) * share_chosen(spec, weight)
        for name, weight in spec.weights().items()
        if "." in name and not name.startswith(last)
    )
    mixers = (layer.mixer for layer in spec.layers)
    # Two products, over half the tokens on average.
    attention = sum(m.heads * m.head_dim * length for m in mixers if isinstance(m, Attention))
    return 2 * length * (weights + attention)


class RandomReader:
    """Draws each matrix on the GPU as the loader asks for it, in place of reading a file."""

    def __init__(self, checkpoint, gpu):
        self.dtype = getattr(torch, checkpoint.dtype)
        self._tensors = checkpoint.tensors
        self._device = gpu.device

    def stretches(self, name, rows, columns):
        shape = self._tensors[name].shape
        if len(shape) != 2:
            return iter([torch.ones(shape)[rows]])
        whole = torch.empty(shape, dtype=self.dtype, device=self._device).normal_(std=0.02)
        return iter(whole[rows, columns].split(4096))

    def are_equal(self, name, other, rows):
        return False

    def close(self):
        pass


def random_engine(config, shape, gpu):
    """As startup.py makes one, from a folder that has everything but weights."""
    folder, model_config = Path(config.model_id), transformers.AutoConfig.for_model(**shape)
    model_config.save_pretrained(folder)
    tokenizer = json.loads(tokenizers.byte_level().to_str())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"Ġ{n}": n for n in range(len(vocabulary), shape["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(model_config).state_dict()
    headers = {n: Stored(folder, n, tuple(t.shape), config.dtype) for n, t in tensors.items()}
    with patch.object(inspection, "read_stored", return_value=headers):
        checkpoint = inspection.inspect(config, Record(), download=False)

    text, reader = checkpoint.text, RandomReader(checkpoint, gpu)
    chooser = Chooser(checkpoint.vocab_size, text.tokenizer.get_vocab().values())
    device = load(Loading(config, checkpoint, reader, Group(), chooser, lambda *_: None))
    words = Vocabulary(text.tokenizer, text.eos_ids)
    engine = Engine(device.executor, device.capabilities, device.memory.limits, words)
    return engine, device, checkpoint.model
