"""What each handler takes and gives."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from shardline_router.api import sagemaker, updates
from shardline_router.api.anthropic.body import MessagesBody
from shardline_router.api.located import LocatedToken
from shardline_router.api.openai import ChatBody, CompletionBody, DetokenizeBody
from shardline_router.api.openai.responses_body import ResponsesBody
from shardline_router.api.reference import v1_replies as v1
from shardline_router.api.status import Info, Version
from shardline_router.api.tgi_bodies import GenerateBody
from shardline_router.api.tgi_replies import GenerateReply, StreamEvent
from shardline_router.api.vertex import VertexBody, VertexReply


class Error(Struct):
    error: str
    error_type: str


class Operation(Struct):
    summary: str
    bodies: Sequence[Any] = ()  # it takes any one of these types
    example: Mapping[str, object] | None = None
    replies: Sequence[Any] = ()
    events: Sequence[Any] = ()
    is_text: bool = False
    needs_shard: bool = True

    @property
    def can_say_done(self) -> bool:
        """Only the streams of chat and completions end with `[DONE]`."""
        return any(event not in (StreamEvent, v1.NamedEvent) for event in self.events)


TEXT = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}}
CHAT = {"messages": [{"role": "user", "content": "What is a shard?"}], "max_tokens": 20}
PROMPT = {"prompt": "Once upon a time", "max_tokens": 20}

# By the handler's name, so a path that is only known at start is described too.
OPERATIONS = {
    "generate": Operation("Continue a text", [GenerateBody], TEXT, [GenerateReply]),
    "generate_stream": Operation(
        "Continue a text, token by token", [GenerateBody], TEXT, events=[StreamEvent]
    ),
    "generate_as_pipeline": Operation(
        "Continue a text, as a list of one reply or as a stream",
        [GenerateBody],
        TEXT,
        [list[GenerateReply]],
        [StreamEvent],
    ),
    "tokenize": Operation("Split a text into tokens", [GenerateBody], TEXT, [list[LocatedToken]]),
    "chat": Operation(
        "Answer a chat", [ChatBody], CHAT, [v1.ChatCompletion], [v1.ChatCompletionChunk]
    ),
    "completions": Operation(
        "Continue prompts", [CompletionBody], PROMPT, [v1.TextCompletion], [v1.TextCompletion]
    ),
    "chat_tokenize": Operation(
        "Show the text and tokens that a chat becomes", [ChatBody], CHAT, [v1.ChatTokens]
    ),
    "models": Operation("List the model and its adapters", replies=[v1.ModelList]),
    "model_card": Operation("Show the model, or one adapter", replies=[v1.ModelCard]),
    "detokenize": Operation(
        "Join tokens into a text", [DetokenizeBody], {"tokens": [40, 41]}, [v1.Detokenized]
    ),
    "responses": Operation(
        "Answer as OpenAI's Responses API, storing nothing",
        [ResponsesBody],
        {"input": "What is a shard?", "max_output_tokens": 20},
        [v1.Response],
        [v1.NamedEvent],
    ),
    "messages": Operation(
        "Answer as Anthropic's Messages API",
        [MessagesBody],
        CHAT,
        [v1.AnthropicMessage],
        [v1.NamedEvent],
    ),
    "count_tokens": Operation(
        "Count the tokens of such a request", [MessagesBody], CHAT, [v1.TokenCount]
    ),
    "invocations": Operation(
        "SageMaker: answer as /, chat or completions would, by the shape of the body",
        list(sagemaker.SHAPES.values()),
        TEXT,
        [list[GenerateReply], v1.ChatCompletion, v1.TextCompletion],
        [StreamEvent, v1.ChatCompletionChunk, v1.TextCompletion, v1.OpenAIError],
    ),
    "predict": Operation(
        "Vertex AI: give a text for each instance",
        [VertexBody],
        {"instances": [TEXT, CHAT]},
        [VertexReply],
    ),
    "load_adapter": Operation(
        "Check an adapter, and serve it",
        [updates.LoadBody],
        {"lora_name": "mine", "lora_path": "checkpoint-500"},
        [updates.Done],
    ),
    "unload_adapter": Operation(
        "Stop serving an adapter", [updates.UnloadBody], {"lora_name": "mine"}, [updates.Done]
    ),
    "update_weights": Operation(
        "Check new weights of the same shape, and serve them",
        [updates.WeightsBody],
        {"model_path": "checkpoint-500"},
        [updates.Done],
    ),
    "pause": Operation("Hold requests back", replies=[updates.Paused]),
    "resume": Operation("Let them go on", replies=[updates.Paused], needs_shard=False),
    "is_paused": Operation(
        "Say whether they are held", replies=[updates.Paused], needs_shard=False
    ),
    "reset_prefix_cache": Operation("Empty the prefix cache", replies=[updates.Done]),
    "server_info": Operation("Show the settings that trainers read", replies=[updates.ServerInfo]),
    "own_version": Operation("Show Shardline's version", replies=[Version], needs_shard=False),
    "health": Operation("Say whether requests are being taken"),
    "live": Operation("Say that the process is alive", needs_shard=False),
    "info": Operation("Show the model and the limits", replies=[Info]),
    "metrics": Operation("Give Prometheus metrics", is_text=True, needs_shard=False),
}
