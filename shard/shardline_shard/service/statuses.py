"""The errors that end a call. A servicer raises one, and the gate sends it as the call's status."""

from collections.abc import Sized

from grpc import StatusCode

from shardline_proto import shard_pb2 as pb
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.phases import Phase
from shardline_shard.service.lifecycle import Lifecycle, Serving

STATUS_CODES = {
    pb.ERROR_CODE_INVALID: StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_NEVER_FITS: StatusCode.OUT_OF_RANGE,
    pb.ERROR_CODE_BUSY: StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_CODE_DRAINING: StatusCode.UNAVAILABLE,
    pb.ERROR_CODE_NO_VERSION: StatusCode.FAILED_PRECONDITION,
}


class Abort(Exception):
    """For a status that no RequestError stands for. Its arguments are the code and the message."""


def status_of(error: pb.Error) -> tuple[StatusCode, str]:
    return STATUS_CODES.get(error.code, StatusCode.INTERNAL), error.message


def invalid(message: str) -> RequestError:
    return RequestError(ErrorCode.INVALID, message)


def too_many(cause: str) -> RequestError:
    return RequestError(ErrorCode.BUSY, f"{cause} Try again when one has ended.")


def limit_list(name: str, items: Sized, most: int) -> None:
    if (count := len(items)) > most:
        raise invalid(f"{name} has {count} items, and one call takes {most}. Send several calls.")


def not_ready(shard: Lifecycle) -> Abort:
    cause = f"{shard.phase.name.lower()}: {shard.activity}"
    return Abort(StatusCode.UNAVAILABLE, f"The shard is not ready ({cause})")


def require_serving(shard: Lifecycle) -> Serving:
    if shard.serving is None or shard.phase is Phase.FAILED:
        raise not_ready(shard)
    return shard.serving
