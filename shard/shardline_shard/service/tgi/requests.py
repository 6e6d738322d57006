"""Translate TGI's requests into shardline.v1's, refusing what the shard lacks."""

from itertools import takewhile

from tokenizers import Tokenizer

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.service.requests import MAX_STOPS
from shardline_shard.service.statuses import invalid
from shardline_shard.startup.loaded import LoadedModel

TAIL_CHARACTERS = 16384
MARGIN_TOKENS = 256  # just after a cut, tokens may differ from those of the whole text


def translate(request: tgi.Request, version: int, model: LoadedModel) -> pb.Request:
    """It tokenizes, so call it in a thread. Raises RequestError."""
    choosing, stopping = request.parameters, request.stopping_parameters
    if choosing.watermark:
        raise invalid("Watermarking is not supported. Leave out `watermark`.")
    if any(chunk.HasField("image") for chunk in request.input_chunks.chunks):
        raise invalid("Images are not supported. Send only text.")
    if request.HasField("chunk_len"):
        raise invalid("The shard divides prompts itself. Leave out `chunk_len`.")

    prompt_ids, num_unasked = _prompt_ids(request, version, model)
    # A v2 router may have counted a chat's prompt without the tokens that were added here.
    room = model.engine.limits.max_total_tokens - len(prompt_ids)
    overflows = 0 < room < stopping.max_new_tokens <= room + num_unasked
    return pb.Request(
        id=request.id,
        prompt_ids=prompt_ids,
        max_new_tokens=room if overflows else stopping.max_new_tokens,
        sampling=_sampling(choosing),
        stop=stopping.stop_sequences[: MAX_STOPS + 1],  # enough to be refused
        keep_stop_text=True,
        ignore_eos=stopping.ignore_eos_token,
        top_n_tokens=request.top_n_tokens,
        prompt_logprobs=request.prefill_logprobs,
        logprob_source=pb.LOGPROB_SOURCE_SAMPLER,
        grammar=_grammar(choosing),
        adapter=_adapter(request, model),
    )


def _prompt_ids(request: tgi.Request, version: int, model: LoadedModel) -> tuple[list[int], int]:
    """The ids, and how many of them are special ones that the caller had no way to decline."""
    text = "".join(chunk.text for chunk in request.input_chunks.chunks) or request.inputs
    if not text:
        raise invalid("The prompt is empty.")
    tokenizer, limit = model.engine.vocabulary.tokenizer, model.engine.limits.max_input_tokens
    before, after = _special_ids(tokenizer)
    if version == 2:
        opening = tokenizer.decode(before, skip_special_tokens=False)
        adds = not (opening and text.startswith(opening))  # as a chat template's text does
    else:
        adds = request.add_special_tokens
    if not adds:
        before, after = [], []

    num_special = len(before) + len(after)
    most = min(request.truncate or limit + 1, limit + 1)
    prompt_ids = [*before, *last_ids(tokenizer, text, max(1, most - num_special)), *after][-most:]
    if len(prompt_ids) > limit:
        raise RequestError(
            ErrorCode.NEVER_FITS,
            f"The prompt is over the limit of {limit} tokens. Set `truncate` to that or less.",
        )
    return prompt_ids, num_special if version == 2 else 0


def _special_ids(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before a text, and after it."""
    probe = tokenizer.encode("a")
    added = [i for i, source in zip(probe.ids, probe.sequence_ids, strict=True) if source is None]
    num_before = len(list(takewhile(lambda source: source is None, probe.sequence_ids)))
    return added[:num_before], added[num_before:]


def last_ids(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """Encoding takes hundreds of bytes for each character, so only the text's end is encoded."""
    size = TAIL_CHARACTERS
    while True:
        # The batch form releases the GIL.
        [encoding] = tokenizer.encode_batch_fast([text[-size:]], add_special_tokens=False)
        ids: list[int] = encoding.ids
        if size >= len(text) or len(ids) >= count + MARGIN_TOKENS:
            return ids[-count:]
        size *= 2


def _sampling(choosing: tgi.NextTokenChooserParameters) -> pb.Sampling:
    # These fields cannot be unset, so 0 stands for that.
    shapes_draw = {choosing.temperature, choosing.top_p, choosing.typical_p} - {0, 1}
    is_random = choosing.do_sample or shapes_draw or choosing.top_k
    return pb.Sampling(
        temperature=(choosing.temperature or 1) if is_random else 0,
        top_k=choosing.top_k or None,
        top_p=choosing.top_p or None,
        typical_p=choosing.typical_p or None,
        repetition_penalty=choosing.repetition_penalty or None,
        frequency_penalty=choosing.frequency_penalty,
        seed=choosing.seed,
    )


def _grammar(choosing: tgi.NextTokenChooserParameters) -> pb.Grammar | None:
    if not choosing.grammar:
        return None
    match choosing.grammar_type:
        case tgi.GRAMMAR_TYPE_JSON:
            return pb.Grammar(json_schema=choosing.grammar)
        case tgi.GRAMMAR_TYPE_REGEX:
            return pb.Grammar(regex=choosing.grammar)
    raise invalid("With a `grammar`, `grammar_type` must be JSON or REGEX.")


def _adapter(request: tgi.Request, model: LoadedModel) -> str:
    """TGI's router also sends a chat's `model` as the adapter, and clients put anything there."""
    if (name := request.adapter_id) in model.adapters:
        return name
    is_chat = not request.add_special_tokens
    return "" if name == model.id or (is_chat and not (model.adapters or model.updater)) else name
