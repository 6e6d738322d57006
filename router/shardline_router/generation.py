"""The one form of a request, and of its answer, that every dialect translates to and from."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from shardline_router.prompt.formats import Layout

Message = Mapping[str, Any]  # as a chat template takes it
# Odd and irregular, so that the choices of one seed are not those of the next.
SEED_STEP = 0x9E3779B97F4A7C15


class TextPrompt(Struct, frozen=True):
    text: str
    truncate: int | None = None  # keep only this many tokens, from the end; -1 for as many as fit
    adds_special_tokens: bool = True


class IdsPrompt(Struct, frozen=True):
    ids: Sequence[int]
    truncate: int | None = None


class Tool(Struct, frozen=True):
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema


class Tools(Struct, frozen=True):
    offered: Sequence[Tool]
    is_required: bool = False
    named: Sequence[str] | None = None  # the only ones that may be called
    is_parallel: bool = True
    instruction: str | None = None

    @property
    def callable(self) -> list[Tool]:
        return [tool for tool in self.offered if self.named is None or tool.name in self.named]


class ChatPrompt(Struct, frozen=True):
    messages: Sequence[Message]
    tools: Tools | None = None
    variables: Mapping[str, Any] = {}  # for the template
    # If this is set, a final message of the assistant's is whole, and is not continued.
    opens_turn: bool | None = None
    may_think: bool = True
    most_thought: int | None = None  # in tokens
    truncate: int | None = None
    adds_special_tokens: bool = False  # the template has written BOS


Prompt = TextPrompt | IdsPrompt | ChatPrompt


class Sampling(Struct, frozen=True):
    """The fields of shard.proto's `Sampling`."""

    temperature: float
    min_p: float | None = None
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
    num_choices: int = 1  # for each prompt
    stop_token_ids: Sequence[int] = ()
    min_new_tokens: int = 0
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    banned: Sequence[Sequence[int]] = ()  # the tokens of those words, once it is prepared
    cache_salt: str = ""
    priority: int = 0
    shows_special_tokens: bool = False  # in the text
    spells_ids: bool = False  # a token's piece is its id, as vLLM writes it


class Request(Struct, frozen=True):
    """Validated, and ready for a shard."""

    prompt_ids: Sequence[int]
    max_new_tokens: int
    parameters: Parameters
    generated_ids: Sequence[int] = ()  # when it is resumed
    traceparent: str = ""
    layout: Layout = Layout()  # of a chat's reply
    versions: tuple[str, ...] = ()  # of the weights, and then of any adapter

    def choices(self) -> list["Request"]:
        """One for each choice, with a seed of its own. The first keeps the seed as it is."""
        own, requests = self.parameters, []
        for index in range(own.num_choices):
            seed = ((own.sampling.seed or 0) + index * SEED_STEP) % 2**64
            parameters = replace(own, sampling=replace(own.sampling, seed=seed), num_choices=1)
            requests.append(replace(self, parameters=parameters))
        return requests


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
    drafted_tokens: int = 0
    stop_text: str | None = None


class CallPart(Struct):
    index: int
    id: str | None = None  # a call's first part has its id and its name
    name: str | None = None
    arguments: str = ""


class Parts(Struct):
    """Of a chat's reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = []  # at most one part of each call


class Event(Struct, frozen=True, gc=False):
    """News about one request. The last one has both a token and `finish`."""

    prompt_tokens: Sequence[Candidate] = ()
    token: Token | None = None
    finish: Finish | None = None
    parts: Parts | None = None  # what the token adds to a chat; if None, its text is content


class Completion(Struct, frozen=True):
    """All the events of one request."""

    prompt_tokens: Sequence[Candidate]
    tokens: Sequence[Token]
    finish: Finish
    parts: Parts | None = None

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)
