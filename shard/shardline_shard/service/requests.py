"""Check a caller's request, and translate it for the engine."""

import asyncio
import math
import secrets
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from shardline_proto import shard_pb2 as pb
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.request import Bans, Request, Sampling
from shardline_shard.engine.reply import Reply
from shardline_shard.service.callers import Caller
from shardline_shard.service.lifecycle import Serving
from shardline_shard.service.statuses import invalid
from shardline_shard.startup.loaded import LoadedModel

if TYPE_CHECKING:
    from shardline_shard.sampling.grammar import Guide

DEFAULT_NEW_TOKENS = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOP_N_TOKENS = 256
MAX_LISTED_IDS = 1024
MAX_SALT_BYTES = 1024
SLICE_CHARACTERS = 16384
MAX_IDS_ON_LOOP = 2048


async def read_request(message: pb.Request, serving: Serving, caller: Caller) -> Reply:
    """Raises RequestError, naming the field at fault. Long work waits for the caller's thread."""
    model, limits = serving.model, serving.model.engine.limits
    for name, length, limit in (
        ("The prompt", len(message.prompt_ids), limits.max_input_tokens),
        ("generated_ids", len(message.generated_ids), limits.max_total_tokens),
    ):
        if length > limit:
            raise RequestError(
                ErrorCode.NEVER_FITS, f"{name} has {length} tokens, and the limit is {limit}."
            )
    guide, reply = None, None
    if message.HasField("grammar") and (call := asyncio.current_task()):
        guide = model.grammars.guide(message.grammar, message.generated_ids[:], caller)
        compiled = guide.compiled
        # Nothing else would stop the work for a request that this call does not get admitted.
        call.add_done_callback(
            lambda _: (reply and reply.sequence in serving.batches.routes) or compiled.cancel()
        )
    num_ids = len(message.prompt_ids) + len(message.allowed_token_ids) + len(message.banned_ids)
    if message.text or message.generated_ids or num_ids > MAX_IDS_ON_LOOP:
        return (reply := await caller.in_thread(_read, message, model, guide))
    return (reply := _read(message, model, guide))


def _read(message: pb.Request, model: LoadedModel, guide: "Guide | None") -> Reply:
    if bool(message.text) == bool(message.prompt_ids):
        raise invalid("Give either text or prompt_ids, not empty.")
    if not (prompt_ids := tuple(message.prompt_ids) or _encode(message, model)):
        raise invalid("The text holds no tokens.")
    banned, lengths = message.banned_ids, message.banned_lengths
    for name, count, most in (
        ("sampling.logit_bias", len(message.sampling.logit_bias), MAX_LISTED_IDS),
        ("stop_token_ids", len(message.stop_token_ids), MAX_LISTED_IDS),
        ("banned_ids", max(len(banned), len(lengths)), MAX_LISTED_IDS),
        ("allowed_token_ids", len(message.allowed_token_ids), model.vocab_size),
    ):
        if count > most:
            raise invalid(f"{name} takes at most {most} ids.")
    if sum(lengths) != len(banned) or 0 in lengths:
        raise invalid("banned_lengths must each be above 0, and add up to those of banned_ids.")
    listed = *message.sampling.logit_bias, *message.stop_token_ids, *message.allowed_token_ids
    largest = max(*prompt_ids, *message.generated_ids, *listed, *banned, 0)
    if largest >= (size := model.vocab_size):
        raise invalid(f"The token id {largest} is outside the model's vocabulary of {size}.")

    room = model.engine.limits.max_total_tokens - len(prompt_ids)
    stated = message.HasField("max_new_tokens")
    max_new_tokens = message.max_new_tokens if stated else max(1, min(DEFAULT_NEW_TOKENS, room))
    if max_new_tokens < 1:
        raise invalid("max_new_tokens must be at least 1.")
    if message.min_new_tokens > max_new_tokens:
        raise invalid("min_new_tokens cannot be more than max_new_tokens.")
    if len(message.cache_salt.encode()) > MAX_SALT_BYTES:
        raise invalid(f"cache_salt can have {MAX_SALT_BYTES} bytes at most.")
    stops, longest = message.stop, MAX_STOP_CHARACTERS
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= longest for stop in stops):
        raise invalid(f"stop takes at most {MAX_STOPS} strings, of 1 to {longest} characters each.")
    if message.top_n_tokens > MAX_TOP_N_TOKENS:
        raise invalid(f"top_n_tokens can be {MAX_TOP_N_TOKENS} at most.")
    if message.prompt_logprobs and message.generated_ids:
        raise invalid("prompt_logprobs cannot be combined with generated_ids.")
    if message.logprob_source not in pb.LogprobSource.values():
        raise invalid("logprob_source is unknown.")
    versions = model.versions.choose(
        message.adapter, message.weights_version, message.adapter_version
    )
    if guide and message.ignore_eos:
        raise invalid("A grammar cannot go with ignore_eos.")
    request = Request(
        prompt_ids=prompt_ids,
        max_new_tokens=max_new_tokens,
        generated_ids=tuple(message.generated_ids),
        sampling=_read_sampling(message.sampling),
        stop=tuple(stops),
        keep_stop_text=message.keep_stop_text,
        ignore_eos=message.ignore_eos,
        top_n_tokens=message.top_n_tokens,
        prompt_logprobs=message.prompt_logprobs,
        sampler_logprobs=message.logprob_source == pb.LOGPROB_SOURCE_SAMPLER,
        adapter="".join(each.key for each in versions[1:]),
        weights=versions[0].key,
        versions=versions,
        guide=guide,
        stop_ids=tuple(message.stop_token_ids),
        bans=Bans(
            tuple(message.allowed_token_ids),
            tuple(tuple(banned[a:b]) for a, b in pairwise([0, *accumulate(lengths)])),
            message.min_new_tokens,
        ),
        cache_salt=message.cache_salt,
        priority=message.priority,
    )
    return model.engine.prepare(request)


def _encode(message: pb.Request, model: LoadedModel) -> tuple[int, ...]:
    # The batch form releases the GIL, so a long text holds up neither the engine nor other calls.
    encode = model.engine.vocabulary.tokenizer.encode_batch_fast
    text, limit = message.text, model.engine.limits.max_input_tokens
    if len(text) > SLICE_CHARACTERS:
        # Encoding takes hundreds of bytes for each character, so first count in slices. Cutting
        # adds a few tokens to each, and never doubles them.
        starts = range(0, len(text), SLICE_CHARACTERS)
        counts = (len(encode([text[at : at + SLICE_CHARACTERS]])[0]) for at in starts)
        if any(total > 2 * limit for total in accumulate(counts)):
            raise RequestError(
                ErrorCode.NEVER_FITS, f"The prompt is over the limit of {limit} tokens."
            )
    special = message.add_special_tokens or not message.HasField("add_special_tokens")
    return tuple(encode([text], add_special_tokens=special)[0].ids)


def _read_sampling(message: pb.Sampling) -> Sampling:
    stated = {field.name: value for field, value in message.ListFields()}
    stated["logit_bias"] = tuple(message.logit_bias.items())
    implied = 1.0 if stated.keys() & {"min_p", "top_k", "top_p", "typical_p", "seed"} else 0.0
    s = replace(Sampling(temperature=implied, seed=secrets.randbits(64)), **stated)
    # Each test is one that NaN fails.
    for name, is_valid, rule in (
        ("repetition_penalty", 0 < s.repetition_penalty < math.inf, "above 0"),
        ("frequency_penalty", -2 <= s.frequency_penalty <= 2, "from -2 to 2"),
        ("presence_penalty", -2 <= s.presence_penalty <= 2, "from -2 to 2"),
        ("logit_bias", all(-100 <= b <= 100 for _, b in s.logit_bias), "from -100 to 100"),
        ("temperature", 0 <= s.temperature < math.inf, "0 or more"),
        ("min_p", 0 <= s.min_p <= 1, "from 0 to 1"),
        ("top_k", s.top_k != 0, "at least 1"),
        ("top_p", 0 <= s.top_p <= 1, "from 0 to 1"),
        ("typical_p", 0 < s.typical_p <= 1, "above 0 and at most 1"),
    ):
        if not is_valid:
            raise invalid(f"sampling.{name} is {getattr(s, name)}, but must be {rule}.")
    return s
