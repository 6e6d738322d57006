"""A request of OpenAI's Responses API, as the chat that it means. Nothing is stored."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from shardline_router.api.fields import Count
from shardline_router.api.grammars import GrammarField, NamedSchema
from shardline_router.api.openai.body import CHAT_ONLY, SamplingBody
from shardline_router.api.openai.chat_body import (
    AllowedTools,
    CalledFunction,
    ChatBody,
    ContentPart,
    Function,
    FunctionName,
    Json,
    Message,
    NamedChoice,
    ToolCall,
    ToolChoice,
    ToolField,
    text_of,
)
from shardline_router.api.undeclared import refused
from shardline_router.errors import Invalid, ToolError

TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(Struct):
    """A message, a call, a call's output or a thought."""

    type: str = "message"
    role: str | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: Annotated[str, Meta(max_length=256)] | None = None
    arguments: str | None = None
    output: str | list[Part] | None = None


class ResponsesTool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_chat(self) -> ToolField:
        if self.type != "function":
            raise ToolError(
                f"tools of type {self.type[:100]!r} are not supported. Offer only functions."
            )
        return ToolField(Function(self.name or "", self.description, self.parameters))


class ResponsesChoice(Struct):
    type: str
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponsesTool] = []

    def as_chat(self) -> ToolChoice:
        if self.type != "allowed_tools":
            return ToolChoice(
                FunctionName(ResponsesTool(self.type, self.name).as_chat().function.name)
            )
        named = [NamedChoice(FunctionName(tool.as_chat().function.name)) for tool in self.tools]
        return ToolChoice(allowed_tools=AllowedTools(named, self.mode))


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None


class TextOptions(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct, omit_defaults=True):
    """The thought itself is given, whatever summary is asked for."""

    effort: str | None = None


class ResponsesBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar = CHAT_ONLY | refused(
        "previous_response_id conversation prompt background top_logprobs context_management "
        "moderation access_programs background_options image storage_routing",
        truncation="disabled",
    )
    # `max_tool_calls` counts only hosted tools, and the reply says that it was not stored.
    HARMLESS: ClassVar = frozenset(
        "user safety_identifier store service_tier prompt_cache_key prompt_cache_retention "
        "prompt_cache_options stream_options max_tool_calls client_metadata request_id".split()
    )

    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: Json | None = None

    def as_chat(self) -> ChatBody:
        if "message.output_text.logprobs" in (self.include or ()):
            raise Invalid("`include` cannot have logprobs. Ask /v1/chat/completions for them.")
        messages = [Message("system", self.instructions)] if self.instructions else []
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        for item in items:
            _append(messages, item)
        choice, own = self.tool_choice, self.text and self.text.format
        schema = NamedSchema(own.schema) if own and own.schema is not None else None
        return ChatBody(
            **self.shared(),
            messages=messages,
            max_tokens=self.max_output_tokens,
            tools=[tool.as_chat() for tool in self.tools or ()],
            tool_choice=choice.as_chat() if isinstance(choice, ResponsesChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=GrammarField(own.type, json_schema=schema) if own else None,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=True,
        )


def _append(messages: list[Message], item: Item) -> None:
    """One turn of the assistant's comes as several items: a thought, a text and calls."""
    if item.type == "function_call_output":
        messages.append(Message("tool", _text(item.output), tool_call_id=item.call_id))
        return
    if item.type not in ("message", "reasoning", "function_call"):
        raise Invalid(f"`input` has an item of type {item.type[:100]!r}, which is not supported.")
    if item.type == "message" and item.role != "assistant":
        if not item.role or item.content is None:
            raise Invalid("each message of `input` needs a `role` and `content`.")
        messages.append(Message(item.role, _text(item.content)))
        return
    turn = messages[-1] if messages else None
    is_later = turn and (turn.content or turn.tool_calls) and item.type != "function_call"
    if not turn or turn.role != "assistant" or (is_later and not turn.tool_calls):
        messages.append(turn := Message("assistant", "", tool_calls=[]))
    if item.type == "function_call":
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(
            ToolCall(CalledFunction(item.name or "", item.arguments), item.call_id)
        )
    elif item.type == "reasoning":
        turn.reasoning = (turn.reasoning or "") + _text(item.content or item.summary)
    else:
        turn.content = f"{turn.content}{_text(item.content)}"


def _text(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    own = (
        ("text", p.text or p.refusal or "")
        if p.type in (*TEXT_PARTS, "refusal")
        else (p.type, None)
        for p in content
    )
    return text_of([ContentPart(*each) for each in own])
