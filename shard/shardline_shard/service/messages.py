"""Translate the engine's values into messages."""

from dataclasses import asdict

from shardline_proto import shard_pb2 as pb
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import RequestError
from shardline_shard.base.limits import Limits
from shardline_shard.base.request import Candidate, Finish, Output, Token
from shardline_shard.startup.loaded import LoadedModel

MAX_MESSAGE_BYTES = 4 * 2**20  # parsed, a message can take fifty times as much


def output_message(request_id: int, output: Output) -> pb.Output:
    end = output.end
    return pb.Output(
        request_id=request_id,
        prompt_tokens=map(_candidate, output.prompt_tokens),
        tokens=map(_token, output.tokens),
        finish=_finish(end) if isinstance(end, Finish) else None,
        error=error_message(end) if isinstance(end, RequestError) else None,
    )


def error_message(error: RequestError) -> pb.Error:
    code = pb.ErrorCode.Value(f"ERROR_CODE_{error.code.name}")
    return pb.Error(code=code, message=str(error), retryable=error.retryable)


def model_message(model: LoadedModel) -> pb.Model:
    can = model.engine.capabilities
    return pb.Model(
        id=model.id,
        sha=model.sha,
        pipeline_tag=model.pipeline_tag,
        fingerprint=model.fingerprint,
        family=model.family,
        dtype=model.dtype,
        device=model.device,
        vocab_size=model.vocab_size,
        eos_token_ids=sorted(model.engine.vocabulary.eos_ids),
        chat_template=model.chat_template,
        special_tokens=model.special_tokens,
        capabilities=pb.Capabilities(
            chunks_prompts=can.chunks_prompts,
            reuses_prefixes=can.reuses_prefixes,
            batch_invariant=can.batch_invariant,
        ),
        decisions=[pb.Decision(**asdict(decision)) for decision in model.decisions],
        adapters=model.adapters,
        self_check=pb.SelfCheck.Value(f"SELF_CHECK_{model.self_check.name}"),
    )


def limits_message(limits: Limits, config: ShardConfig) -> pb.Limits:
    return pb.Limits(
        max_input_tokens=limits.max_input_tokens,
        max_total_tokens=limits.max_total_tokens,
        max_batch_prefill_tokens=limits.max_batch_prefill_tokens,
        max_batch_total_tokens=limits.max_batch_total_tokens,
        max_batch_size=limits.max_batch_size,
        block_size=limits.block_size,
        max_outputs_ahead=limits.max_outputs_ahead,
        lease_s=config.batch_lease,
        max_requests_per_caller=config.requests_per_caller,
        max_prefill_requests=config.most_requests,
        max_message_bytes=MAX_MESSAGE_BYTES,
    )


def _token(token: Token) -> pb.Token:
    return pb.Token(
        id=token.id,
        position=token.position,
        text=token.text,
        piece=token.piece,
        logprob=token.logprob,
        special=token.special,
        top=map(_candidate, token.top),
    )


def _candidate(token: Candidate) -> pb.Candidate:
    return pb.Candidate(
        id=token.id,
        piece=token.piece,
        logprob=token.logprob,
        special=token.special,
        top=map(_candidate, token.top),
    )


def _finish(finish: Finish) -> pb.Finish:
    return pb.Finish(
        reason=pb.FinishReason.Value(f"FINISH_REASON_{finish.reason.name}"),
        prompt_tokens=finish.prompt_tokens,
        generated_tokens=finish.generated_tokens,
        cached_tokens=finish.cached_tokens,
        seed=finish.seed,
        drafted_tokens=finish.drafted_tokens,
    )
