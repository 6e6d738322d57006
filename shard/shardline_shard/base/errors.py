"""The two ways in which a shard says no: to starting, and to one request."""

from enum import Enum, auto


class Refusal(Exception):
    """The shard cannot start, go on or update. The message names the cause and the remedy."""


class ErrorCode(Enum):
    """Named as in shard.proto."""

    INVALID = auto()
    NEVER_FITS = auto()
    BUSY = auto()
    DRAINING = auto()
    NON_FINITE = auto()
    INTERNAL = auto()
    NO_VERSION = auto()


class RequestError(Exception):
    """One request is refused or has failed. Every other request goes on."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def retryable(self) -> bool:
        return self.code in (ErrorCode.BUSY, ErrorCode.DRAINING, ErrorCode.NO_VERSION)
