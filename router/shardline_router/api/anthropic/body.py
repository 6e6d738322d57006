"""A request of Anthropic's Messages API, as the chat that it means."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from shardline_router.api.fields import Count, StopString
from shardline_router.api.grammars import GrammarField
from shardline_router.api.openai.body import CHAT_ONLY, SamplingBody
from shardline_router.api.openai.chat_body import (
    CalledFunction,
    ChatBody,
    ContentPart,
    Function,
    FunctionName,
    Json,
    Message,
    ToolCall,
    ToolChoice,
    ToolField,
    text_of,
)
from shardline_router.api.undeclared import refused
from shardline_router.errors import Invalid, ToolError

GAP = "\n\n"  # between two blocks of text
BILLING = "x-anthropic-billing-header:"  # a system block that would defeat the prefix cache


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: Annotated[str, Meta(max_length=256)] | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[ContentPart] | None = None
    is_error: bool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]

    def as_chat(self) -> Iterator[Message]:
        """Each result is a message of its own, before the rest."""
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        parts, calls, has_results = [], [], False
        thoughts: list[str] = []
        for block in self.content:
            if block.type == "tool_result":
                text = "Error: " * bool(block.is_error) + _text(block.content)
                yield Message("tool", text, tool_call_id=block.tool_use_id)
                has_results = True
            elif block.type == "tool_use":
                calls.append(ToolCall(CalledFunction(block.name or "", block.input), block.id))
            elif block.type in ("thinking", "redacted_thinking"):
                thoughts += filter(None, [block.thinking])
            else:
                parts.append(ContentPart(block.type, block.text))
        if parts or calls or not has_results:
            yield Message(self.role, _text(parts), reasoning=GAP.join(thoughts), tool_calls=calls)


class MessagesTool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None

    def as_chat(self) -> ToolField:
        if self.type not in (None, "custom"):
            raise ToolError(
                f"tools of type {self.type[:100]!r} are not supported. Give each an `input_schema`."
            )
        return ToolField(Function(self.name, self.description, self.input_schema))


class MessagesChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> str | ToolChoice:
        if self.type == "tool":
            return ToolChoice(FunctionName(self.name))
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class ContextManagement(Struct):
    edits: list[dict[str, Any]] = []


class MessagesBody(SamplingBody, kw_only=True):
    REFUSED: ClassVar = CHAT_ONLY | refused(
        "container mcp_servers diagnostics thread compaction resumption fallbacks "
        "server_timeout_minutes"
    )
    HARMLESS: ClassVar = frozenset(
        "metadata service_tier cache_control inference_geo speed user_profile_id "
        "workspace_id billing_policy fallback_credit_token".split()
    )

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[ContentPart] | None = None
    max_tokens: Count | None = None
    stop_sequences: list[StopString] | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: MessagesChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None

    def as_chat(self) -> ChatBody:
        edits = self.context_management.edits if self.context_management else []
        if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in edits):
            raise Invalid("`context_management` cannot drop anything. Shorten `messages` instead.")
        config, choice = self.output_config or OutputConfig(), self.tool_choice or MessagesChoice()
        shape, thinking, effort = config.format or self.output_format, self.thinking, config.effort
        variables = self.chat_template_kwargs or {}
        if thinking and thinking.type == "disabled":
            effort = "none"
        elif thinking:
            variables = {"enable_thinking": True, "thinking": True} | variables
        system = self.system
        if isinstance(system, list):
            system = [part for part in system if not (part.text or "").startswith(BILLING)]
        messages = [Message("system", _text(system))] if system else []
        shared = self.shared()
        shared["stop"] = self.stop_sequences or self.stop
        return ChatBody(
            **shared,
            messages=messages + [own for turn in self.messages for own in turn.as_chat()],
            max_tokens=self.max_tokens,
            tools=[tool.as_chat() for tool in self.tools or ()],
            tool_choice=choice.as_chat(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=GrammarField("json", shape.schema) if shape else None,
            reasoning_effort=effort,
            thinking_token_budget=thinking.budget_tokens if thinking else None,
            chat_template_kwargs=variables,
        )


def _text(content: str | list[ContentPart] | None) -> str:
    return text_of(content, GAP) if isinstance(content, list) else content or ""
