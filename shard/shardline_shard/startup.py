"""From settings to a warm engine. Importing this module imports torch."""

import hashlib
import logging
from collections.abc import Callable

import torch

from shardline_shard.checkpoint.files import read_json
from shardline_shard.checkpoint.hub import locate
from shardline_shard.checkpoint.model_config import read_spec
from shardline_shard.checkpoint.tokenizer import read_text_format
from shardline_shard.checkpoint.weights import Weights, weight_files
from shardline_shard.config import ShardConfig
from shardline_shard.devices.executor import DecoderExecutor
from shardline_shard.devices.host import free_memory_bytes
from shardline_shard.devices.select import select_ops
from shardline_shard.engine.engine import Engine
from shardline_shard.engine.limits import check_lengths, derive_limits
from shardline_shard.engine.plan import Capabilities
from shardline_shard.engine.request import Request
from shardline_shard.errors import Refusal, RequestError
from shardline_shard.model.decoder import Decoder
from shardline_shard.sampling.text import Vocabulary
from shardline_shard.state import LoadedModel, Phase

log = logging.getLogger(__name__)

# The rest is for activations, the router, and whatever else shares the host or the container.
KV_SHARE_OF_FREE_MEMORY = 0.5


def load_model(config: ShardConfig, enter: Callable[[Phase, str], None]) -> LoadedModel:
    """Call this on the thread that will step the engine. `enter` is told of each phase."""
    enter(Phase.DOWNLOADING, f"finding {config.model_id}")
    source = locate(config)
    config_path = source.folder / "config.json"
    if not config_path.exists():
        raise Refusal(f"{config_path} is missing. Give --model-id a model saved by transformers.")
    raw_config = read_json(config_path)
    spec = read_spec(raw_config, config_path)
    check_lengths(config, spec.context_length)
    text = read_text_format(source.folder, raw_config)
    source.fetch(weight_files(source.folder))

    weights = Weights(source.folder, spec)
    dtype_name = config.dtype or weights.stored_dtype
    dtype: torch.dtype = getattr(torch, dtype_name)
    ops = select_ops(config, dtype)
    device = f"cpu ({ops.name}, {torch.get_num_threads()} threads)"
    weight_bytes = weights.num_values * dtype.itemsize
    enter(Phase.LOADING, f"{_size(weight_bytes)} of {dtype_name} weights onto {device}")
    if weight_bytes > (free := free_memory_bytes()):
        raise Refusal(
            f"The weights need {_size(weight_bytes)} in {dtype_name}, but {_size(free)} of memory "
            "is free. Give the shard more memory, or use a smaller model or dtype."
        )
    decoder = Decoder(spec, ops, weights.read)

    affordable = int(free_memory_bytes() * KV_SHARE_OF_FREE_MEMORY) // decoder.block_bytes
    limits = derive_limits(config, spec.context_length, ops.block_size, affordable)
    decoder.allocate(limits.num_blocks, limits.max_total_tokens)
    capabilities = Capabilities(config.prefill_chunking, config.prefix_caching, ops.batch_invariant)
    vocabulary = Vocabulary(text.tokenizer, text.eos_ids)
    engine = Engine(DecoderExecutor(decoder), capabilities, limits, vocabulary)

    enter(
        Phase.WARMING_UP,
        f"KV cache of {limits.max_batch_total_tokens} tokens "
        f"(up to {_size(limits.num_blocks * decoder.block_bytes)})",
    )
    _warm_up(engine)

    tokenizer_json = text.tokenizer.to_str().encode()
    identity = repr((spec, dtype_name, text.eos_ids, text.chat_template)).encode()
    return LoadedModel(
        engine=engine,
        tokenizer_json=tokenizer_json,
        id=config.model_id,
        sha=source.sha,
        pipeline_tag=source.pipeline_tag,
        fingerprint=hashlib.sha256(identity + weights.digest() + tokenizer_json).hexdigest()[:32],
        family=spec.family.model_type,
        dtype=dtype_name,
        device=device,
        vocab_size=spec.vocab_size,
        chat_template=text.chat_template,
        special_tokens=text.special_tokens,
    )


def _warm_up(engine: Engine) -> None:
    """Generate one token, so that a model which cannot is refused before anyone relies on it."""
    prompt_ids = engine.vocabulary.tokenizer.encode("Hello").ids[: engine.limits.max_input_tokens]
    engine.submit(Request(tuple(prompt_ids) or (0,), max_new_tokens=1))
    while engine.load().num_requests:
        for _, output in engine.step():
            if isinstance(output.end, RequestError):
                raise Refusal(f"The model failed on its first token. {output.end}")


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"
