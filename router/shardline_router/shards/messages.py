"""Translate between the router's values and a shard's messages."""

from collections.abc import Iterator

from msgspec.structs import asdict

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import GenerationFailed, Invalid, RouterError
from shardline_router.generation import Candidate, Event, Finish, FinishReason, Request, Token
from shardline_router.scheduling.port import News, NotNow, Waited

_REASONS = {pb.FinishReason.Value(f"FINISH_REASON_{r.name}"): r for r in FinishReason}


def request_message(request_id: int, request: Request) -> pb.Request:
    parameters = request.parameters
    message = pb.Request(
        id=request_id,
        prompt_ids=request.prompt_ids,
        generated_ids=request.generated_ids,
        max_new_tokens=request.max_new_tokens,
        sampling=pb.Sampling(**asdict(parameters.sampling)),
        # Only the router can tell content from reasoning and calls.
        stop=parameters.stop if request.layout.is_plain else (),
        keep_stop_text=parameters.keep_stop_text,
        ignore_eos=parameters.ignore_eos,
        top_n_tokens=parameters.top_n_tokens,
        prompt_logprobs=parameters.prompt_logprobs,
        logprob_source=(
            pb.LOGPROB_SOURCE_SAMPLER if parameters.sampler_logprobs else pb.LOGPROB_SOURCE_MODEL
        ),
        adapter=parameters.adapter,
        traceparent=request.traceparent,
        stop_token_ids=parameters.stop_token_ids,
        min_new_tokens=parameters.min_new_tokens,
        allowed_token_ids=parameters.allowed_token_ids,
        banned_ids=[each for ids in parameters.banned for each in ids],
        banned_lengths=map(len, parameters.banned),
        cache_salt=parameters.cache_salt,
        priority=parameters.priority,
        weights_version="".join(request.versions[:1]),
        adapter_version="".join(request.versions[1:]),
    )
    if grammar := parameters.grammar:
        setattr(message.grammar, grammar.kind, grammar.text)
    return message


def read_versions(model: pb.Model) -> tuple[str, dict[str, str], frozenset[str]]:
    """Of the weights, of each adapter, and all that it holds. Older shards have one for it all."""
    weights = model.weights_version or model.fingerprint[:16]
    adapters = {name: model.adapter_versions.get(name, weights) for name in model.adapters}
    return weights, adapters, frozenset(model.held_versions or [weights])


def read_error(error: pb.Error) -> NotNow | RouterError:
    if error.retryable:
        return NotNow()
    is_callers_fault = error.code in (pb.ERROR_CODE_INVALID, pb.ERROR_CODE_NEVER_FITS)
    return (Invalid if is_callers_fault else GenerationFailed)(error.message)


def read_output(output: pb.Output) -> Iterator[News]:
    if output.queue_s:
        yield Waited(output.queue_s)
    if output.prompt_tokens:
        yield Event(prompt_tokens=[_candidate(token) for token in output.prompt_tokens])
    end, last = output.WhichOneof("end"), len(output.tokens) - 1
    for index, t in enumerate(output.tokens):
        top = [_candidate(token) for token in t.top] if t.top else ()
        token = Token(t.id, t.position, t.text, t.piece, t.logprob, t.special, top)
        finish = _finish(output.finish) if end == "finish" and index == last else None
        yield Event((), token, finish)
    if end == "error":
        yield read_error(output.error)


def _candidate(token: pb.Candidate) -> Candidate:
    logprob = token.logprob if token.HasField("logprob") else None
    return Candidate(token.id, token.piece, logprob, token.special, [*map(_candidate, token.top)])


def _finish(finish: pb.Finish) -> Finish:
    return Finish(
        reason=_REASONS[finish.reason],
        prompt_tokens=finish.prompt_tokens,
        generated_tokens=finish.generated_tokens,
        cached_tokens=finish.cached_tokens,
        drafted_tokens=finish.drafted_tokens,
        stop_text=finish.stop_text or None,
        seed=finish.seed if finish.HasField("seed") else None,
    )
