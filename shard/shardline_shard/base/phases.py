"""What a shard can say about itself: its phase, and what its self-check found."""

from enum import Enum, auto


class Phase(Enum):
    """Named as in shard.proto."""

    STARTING = auto()
    DOWNLOADING = auto()
    LOADING = auto()
    COMPILING = auto()
    CHECKING = auto()
    READY = auto()
    DRAINING = auto()
    FAILED = auto()


class SelfCheck(Enum):
    """Named as in shard.proto."""

    VERIFIED = "verified"
    CONSISTENT = "consistent"
    SKIPPED = "skipped"
