"""What /v1's replies are sure to hold, for the OpenAPI document. Tests hold real replies to it."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from shardline_router.api.located import LocatedToken


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _Envelope(Struct):
    id: str
    created: int
    model: str
    system_fingerprint: str


class _Choice(Struct):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None


class CalledFunction(Struct):
    """`arguments` is JSON text. A stream sends the name once, and the text in pieces."""

    name: str | UnsetType | None = UNSET
    arguments: str | UnsetType = UNSET


class ReplyToolCall(Struct):
    function: CalledFunction
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    index: int | UnsetType = UNSET


class ReplyMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType | None = UNSET
    reasoning: str | UnsetType | None = UNSET
    tool_calls: list[ReplyToolCall] | UnsetType | None = UNSET


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int] | UnsetType | None = UNSET


class ChatLogprob(TopLogprob, kw_only=True):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[ChatLogprob]


class ChatChoice(_Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChatCompletionChunk(_Envelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: Usage | None


class TextLogprobs(Struct):
    """Each list has an entry for each token. A prompt's first token has no logprobs."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None
    text_offset: list[int]


class TextChoice(_Choice):
    text: str
    logprobs: TextLogprobs | None


class TextCompletion(_Envelope):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: Usage | None


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | UnsetType = UNSET  # of an adapter


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class ChatTokens(Struct):
    tokenize_response: list[LocatedToken]
    templated_text: str


class OpenAIErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str
    http_status_code: int


class OpenAIError(Struct):
    error: OpenAIErrorDetail
    error_type: str


class Detokenized(Struct):
    prompt: str


class NamedEvent(Struct):
    """Its other fields are those that the API's maker documents for the `type`."""

    type: str


class Response(Struct):
    id: str
    object: Literal["response"]
    status: Literal["completed", "incomplete"]
    model: str
    output: list[dict[str, Any]]
    usage: dict[str, Any]


class AnthropicMessage(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(Struct):
    input_tokens: int


class AnthropicError(Struct):
    type: Literal["error"]
    error: dict[str, str]
