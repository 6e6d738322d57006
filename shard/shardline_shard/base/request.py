"""What the engine is asked for, and what it answers. shard.proto explains each field."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from msgspec import Struct

from shardline_shard.base.errors import RequestError
from shardline_shard.base.versions import Version


class Guide(Protocol):
    """One request's place in its grammar. sampling/grammar.py has the one there is."""

    compiled: Future[Any]

    @property
    def is_quick(self) -> bool: ...

    def follow(self, on_ready: Callable[[], None]) -> None: ...

    def look_ahead(self, token_ids: Sequence[int], prompt_length: int) -> None: ...

    def allowed(self, token_ids: Sequence[int], prompt_length: int) -> Any: ...


@dataclass(frozen=True, slots=True)
class Sampling:
    """The defaults change nothing and choose greedily."""

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    typical_p: float = 1.0
    seed: int = 0

    @property
    def is_penalised(self) -> bool:
        """Whether a penalty or a bias changes any score."""
        counted = self.frequency_penalty or self.presence_penalty
        return bool(self.repetition_penalty != 1 or counted or self.logit_bias)

    @property
    def is_random(self) -> bool:
        return self.temperature > 0


@dataclass(frozen=True, slots=True)
class Bans:
    """What rules tokens out, beside a grammar."""

    allowed_ids: tuple[int, ...] = ()
    sequences: tuple[tuple[int, ...], ...] = ()
    min_new_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Request:
    prompt_ids: tuple[int, ...]
    max_new_tokens: int
    generated_ids: tuple[int, ...] = ()
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    keep_stop_text: bool = False
    ignore_eos: bool = False
    top_n_tokens: int = 0
    prompt_logprobs: bool = False
    sampler_logprobs: bool = False
    guide: Guide | None = None
    adapter: str = ""  # this and the next are the keys of versions
    weights: str = ""
    versions: tuple[Version, ...] = ()  # those versions, which stay loaded while this is alive
    stop_ids: tuple[int, ...] = ()
    bans: Bans = Bans()
    cache_salt: str = ""
    priority: int = 0
    # Shown the logits behind each generated token, whichever sampler chose it. For the self-check.
    on_logits: Callable[[Any], None] | None = None

    @property
    def seed(self) -> int | None:
        """The seed, if it has any effect."""
        return self.sampling.seed if self.sampling.is_random else None


class Candidate(Struct, frozen=True):
    id: int
    piece: str
    logprob: float | None
    special: bool
    top: tuple["Candidate", ...] = ()


class Token(Struct, frozen=True, gc=False):
    id: int
    position: int
    text: str
    piece: str
    logprob: float
    special: bool
    top: tuple[Candidate, ...]


class FinishReason(Enum):
    """Named as in shard.proto."""

    LENGTH = auto()
    EOS_TOKEN = auto()
    STOP_SEQUENCE = auto()


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    seed: int | None
    drafted_tokens: int = 0
    stop_text: str | None = None


class Output(Struct, frozen=True):
    """One step's news about one request."""

    prompt_tokens: tuple[Candidate, ...] = ()
    tokens: tuple[Token, ...] = ()
    end: Finish | RequestError | None = None
