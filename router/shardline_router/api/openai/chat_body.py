"""A chat request: its messages, tools and template variables."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardline_router.api.fields import Count, CountOrZero, Text
from shardline_router.api.json_text import Census
from shardline_router.api.openai.body import CommonBody
from shardline_router.api.undeclared import refused
from shardline_router.errors import BadBody, Invalid, ToolError
from shardline_router.generation import ChatPrompt, Parameters, Tool, Tools
from shardline_router.model import ServedModel

Json = dict[str, Any]
OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class ContentPart(Struct):
    type: str
    text: str | None = None


def text_of(parts: Sequence[ContentPart], gap: str = "") -> str:
    if other := next((part for part in parts if part.type != "text" or part.text is None), None):
        raise Invalid(
            f"a content part of type {other.type[:100]!r} has no text. Images, audio and files are "
            "not supported; send only text."
        )
    return gap.join(part.text or "" for part in parts)


class CalledFunction(Struct):
    name: Annotated[str, Meta(max_length=256)]  # each result repeats it
    arguments: str | Json | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | int | None = None

    def translate(self) -> Json:
        """Templates take the arguments as an object. Those that were cut short stay text."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with suppress(ValueError, BadBody):
                Census.of(data := arguments.encode())
                arguments = msgspec.json.decode(data, type=dict)
        function = {"name": self.function.name, "arguments": arguments}
        return {
            "id": "" if self.id is None else str(self.id),
            "type": "function",
            "function": function,
        }


class Message(Struct):
    role: Text
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | int | None = None

    def translate(self) -> Json:
        content, reasoning = self.content, self.reasoning_content or self.reasoning
        if content is None and not (self.tool_calls or reasoning):
            raise Invalid("each message needs `content` or `tool_calls`.")
        if isinstance(content, list):
            content = text_of(content)
        # Templates test for these keys, so one that is empty is left out.
        optional = {
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_calls": [call.translate() for call in self.tool_calls or ()],
            "tool_call_id": None if self.tool_call_id is None else str(self.tool_call_id),
        }
        present = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": content or ""} | present


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: Json | None = None  # TGI's other name for `parameters`

    def translate(self) -> Tool:
        if not re.fullmatch(r"[\w.:/-][\w .:/-]{0,127}", self.name):
            raise ToolError(
                f"a tool cannot be called {self.name[:200]!r}. Use 1 to 128 letters, digits, "
                "spaces and _ . : / -"
            )
        schema = self.parameters or self.arguments or {"type": "object", "properties": {}}
        if schema.get("type", "object") != "object":
            raise ToolError(f"the `parameters` of {self.name!r} must have the type `object`.")
        return Tool(self.name, self.description or "", schema)


class ToolField(Struct):
    function: Function
    type: Literal["function"] | None = None


class FunctionName(Struct):
    name: str


class NamedChoice(Struct):
    function: FunctionName


class AllowedTools(Struct):
    tools: list[NamedChoice]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Struct):
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(CommonBody):
    REFUSED: ClassVar = CommonBody.REFUSED | refused(
        "audio web_search_options chat_template echo moderation",
        modalities=["text"],
        function_call="none",
        verbosity="medium",
    )

    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: CountOrZero | None = None
    tools: list[ToolField] | None = None
    tool_choice: str | ToolChoice | None = None
    tool_prompt: str | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: Count | None = None
    include_reasoning: bool | None = None
    functions: list[Json] | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def translate(self, model: ServedModel) -> Parameters:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("`top_logprobs` needs `logprobs` to be true.")
        own = super().translate(model)
        return replace(own, top_n_tokens=max(own.top_n_tokens, self.top_logprobs or 0))

    def prompt(self) -> ChatPrompt:
        variables = self.chat_template_kwargs or {}
        if taken := sorted(variables.keys() & OWN_VARIABLES):
            raise Invalid(f"`chat_template_kwargs` cannot set `{taken[0]}`. Leave it out.")
        if effort := self.reasoning_effort:  # templates differ in which switch they read
            switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            variables = {"reasoning_effort": effort, **switches} | variables
        if self.documents:
            variables = {"documents": self.documents} | variables
        messages = [message.translate() for message in self.messages]
        opens_turn = self._opens_turn(messages[-1]["role"])
        if "tool_calls" in messages[-1] and opens_turn is not False:
            raise Invalid("the last message has `tool_calls`. Follow it with a result for each.")
        names: dict[str, str] = {}  # a result need not name its tool, but some templates print it
        for message in messages:
            names.update({c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())})
            if message["role"] == "tool" and (name := names.get(message.get("tool_call_id", ""))):
                message.setdefault("name", name)
        return ChatPrompt(
            messages,
            self._tools(),
            variables,
            opens_turn,
            may_think=variables.get("enable_thinking") is not False,
            most_thought=self.thinking_token_budget,
            truncate=self.truncate,
            adds_special_tokens=bool(self.add_special_tokens),
        )

    def _opens_turn(self, last_role: str) -> bool | None:
        """With neither field, a final message of the assistant's is continued, as in TGI."""
        if not self.continue_final_message:
            is_silent = self.continue_final_message is None and self.add_generation_prompt is None
            return None if is_silent else self.add_generation_prompt is not False
        if self.add_generation_prompt:
            raise Invalid("`continue_final_message` cannot go with `add_generation_prompt`.")
        if last_role != "assistant":
            raise Invalid("`continue_final_message` needs the last message to be the assistant's.")
        return None

    def _tools(self) -> Tools | None:
        if self.functions:
            raise Invalid("`functions` is not supported. Send them as `tools`.")
        offered = [tool.function.translate() for tool in self.tools or ()]
        counts = Counter(tool.name for tool in offered)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ToolError(f"two tools are called {repeated[0]!r}. Rename one.")
        choice, allowed = self.tool_choice or "auto", None
        if isinstance(choice, ToolChoice) and (own := choice.allowed_tools):
            choice, allowed = own.mode, [tool.function.name for tool in own.tools]
        if choice == "none" or (choice == "auto" and not offered):
            return None
        if not offered:
            raise ToolError("`tool_choice` asks for a call, but there are no `tools`.")
        is_named = choice not in ("auto", "required")
        if isinstance(choice, ToolChoice):
            allowed = [choice.function.name] if choice.function else []
        elif is_named:
            allowed = [choice]
        if allowed == []:
            raise ToolError("`tool_choice` names no function.")
        for name in (name for name in allowed or () if name not in counts):
            raise ToolError(f"`tool_choice` names {name[:200]!r}, which is not in `tools`.")
        # As in OpenAI's API, naming a tool asks for exactly one call.
        is_parallel = self.parallel_tool_calls is not False and not is_named
        return Tools(offered, choice != "auto", allowed, is_parallel, self.tool_prompt)
