"""The one form of a request, and of its answer, that every dialect translates to and from."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal

from msgspec import Struct


class TextPrompt(Struct, frozen=True):
    text: str
    truncate: int | None = None  # keep only this many tokens, from the end


class ChatPrompt(Struct, frozen=True):
    messages: Sequence[Mapping[str, Any]]  # as the chat template takes them


Prompt = TextPrompt | ChatPrompt


class Sampling(Struct, frozen=True):
    """The fields of shard.proto's `Sampling`."""

    temperature: float
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None


class Grammar(Struct, frozen=True):
    kind: Literal["json_schema", "regex", "lark"]  # as in shard.proto
    text: str


class Parameters(Struct, frozen=True):
    sampling: Sampling
    max_new_tokens: int | None = None  # by default, as many as fit
    stop: Sequence[str] = ()
    keep_stop_text: bool = False
    ignore_eos: bool = False
    top_n_tokens: int = 0
    prompt_logprobs: bool = False
    sampler_logprobs: bool = False  # after penalties and filters, not the model's own
    grammar: Grammar | None = None
    adapter: str = ""


class Request(Struct, frozen=True):
    """Validated, and ready for a shard."""

    prompt_ids: Sequence[int]
    max_new_tokens: int
    parameters: Parameters
    generated_ids: Sequence[int] = ()  # when it is resumed
    traceparent: str = ""


class Candidate(Struct, frozen=True, gc=False):
    id: int
    piece: str
    logprob: float | None
    special: bool
    top: Sequence["Candidate"] = ()  # for a prompt's token


class Token(Struct, frozen=True, gc=False):
    id: int
    position: int
    text: str  # what it adds to the reply
    piece: str  # how it reads on its own
    logprob: float
    special: bool
    top: Sequence[Candidate]


class FinishReason(Enum):
    """Named as in shard.proto, with TGI's words as values."""

    LENGTH = "length"
    EOS_TOKEN = "eos_token"
    STOP_SEQUENCE = "stop_sequence"


class Finish(Struct, frozen=True):
    reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    seed: int | None


class Event(Struct, frozen=True, gc=False):
    """News about one request. The last one has both a token and `finish`."""

    prompt_tokens: Sequence[Candidate] = ()
    token: Token | None = None
    finish: Finish | None = None


class Completion(Struct, frozen=True):
    """All the events of one request."""

    prompt_tokens: Sequence[Candidate]
    tokens: Sequence[Token]
    finish: Finish

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)
