"""Translate the engine's values into messages."""

from typing import Any, TypeVar

from google.protobuf.message import Message
from msgspec import to_builtins
from msgspec.structs import asdict

from shardline_proto import shard_pb2 as pb
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import RequestError
from shardline_shard.base.limits import Limits
from shardline_shard.base.request import Candidate, Finish, Output, Token
from shardline_shard.startup.loaded import LoadedModel

MAX_MESSAGE_BYTES = 4 * 2**20  # parsed, a message can take fifty times as much

MessageT = TypeVar("MessageT", bound=Message)


def filled(kind: type[MessageT], source: object, **given: object) -> MessageT:
    """Each field that is not given is the attribute of `source` that has its name."""
    others = (field.name for field in kind.DESCRIPTOR.fields if field.name not in given)
    return kind(**{name: getattr(source, name) for name in others}, **given)


def output_message(request_id: int, output: Output) -> pb.Output:
    end = output.end
    return pb.Output(
        request_id=request_id,
        prompt_tokens=map(_token, output.prompt_tokens),
        tokens=map(_token, output.tokens),
        finish=_finish(end) if isinstance(end, Finish) else None,
        error=error_message(end) if isinstance(end, RequestError) else None,
    )


def error_message(error: RequestError) -> pb.Error:
    code = pb.ErrorCode.Value(f"ERROR_CODE_{error.code.name}")
    return pb.Error(code=code, message=str(error), retryable=error.retryable)


def model_message(model: LoadedModel) -> pb.Model:
    changes, served = model.versions.changes, model.versions.served
    return filled(
        pb.Model,
        model,
        changes=changes,
        weights_version=served.weights,
        adapter_versions=served.adapters,
        first_adapters=model.versions.started.adapters,
        held_versions=model.versions.usable,
        catalog=to_builtins(model.versions.catalog),
        eos_token_ids=sorted(model.engine.vocabulary.eos_ids),
        capabilities=filled(pb.Capabilities, model.engine.capabilities, takes_bans=True),
        decisions=[filled(pb.Decision, decision) for decision in model.decisions],
        self_check=f"SELF_CHECK_{model.self_check.name}",
    )


def limits_message(limits: Limits, config: ShardConfig) -> pb.Limits:
    return filled(
        pb.Limits,
        limits,
        lease_s=config.batch_lease,
        max_requests_per_caller=config.requests_per_caller,
        max_prefill_requests=config.most_requests,
        max_message_bytes=MAX_MESSAGE_BYTES,
        max_lora_rank=config.most_lora_rank,
    )


def _token(token: Token | Candidate) -> Any:
    """Its fields, from which protobuf builds the message in place, with no copy."""
    return asdict(token) | {"top": map(_token, token.top)}


def _finish(finish: Finish) -> pb.Finish:
    return filled(pb.Finish, finish, reason=f"FINISH_REASON_{finish.reason.name}")
