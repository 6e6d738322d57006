"""A chat request: its messages, tools and template variables."""

import re
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardline_router.api.fields import CountOrZero, Text
from shardline_router.api.json_text import Census
from shardline_router.api.openai.body import CommonBody
from shardline_router.errors import BadBody, Invalid, ToolError
from shardline_router.generation import ChatPrompt, Parameters, Tool, Tools
from shardline_router.model import ServedModel

Json = dict[str, Any]
OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class ContentPart(Struct):
    type: str
    text: str | None = None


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
            if other := next((p for p in content if p.type != "text" or p.text is None), None):
                raise Invalid(
                    f"a content part of type {other.type[:100]!r} has no text. Images, audio and "
                    "files are not supported; send only text."
                )
            content = "".join(part.text or "" for part in content)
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


class ChatBody(CommonBody):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: CountOrZero | None = None
    tools: list[ToolField] | None = None
    tool_choice: str | NamedChoice | None = None
    tool_prompt: str | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    functions: list[Json] | None = None

    def translate(self, model: ServedModel) -> Parameters:
        if self.top_logprobs and not self.logprobs:
            raise Invalid("`top_logprobs` needs `logprobs` to be true.")
        return replace(super().translate(model), top_n_tokens=self.top_logprobs or 0)

    def prompt(self) -> ChatPrompt:
        variables = self.chat_template_kwargs or {}
        if taken := sorted(variables.keys() & OWN_VARIABLES):
            raise Invalid(f"`chat_template_kwargs` cannot set `{taken[0]}`. Leave it out.")
        if self.reasoning_effort:
            variables = {"reasoning_effort": self.reasoning_effort} | variables
        messages = [message.translate() for message in self.messages]
        if "tool_calls" in messages[-1]:
            raise Invalid("the last message has `tool_calls`. Follow it with a result for each.")
        names: dict[str, str] = {}  # a result need not name its tool, but some templates print it
        for message in messages:
            names.update({c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())})
            if message["role"] == "tool" and (name := names.get(message.get("tool_call_id", ""))):
                message.setdefault("name", name)
        return ChatPrompt(messages, self._tools(), variables)

    def _tools(self) -> Tools | None:
        if self.functions:
            raise Invalid("`functions` is not supported. Send them as `tools`.")
        offered = [tool.function.translate() for tool in self.tools or ()]
        counts = Counter(tool.name for tool in offered)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ToolError(f"two tools are called {repeated[0]!r}. Rename one.")
        choice = self.tool_choice or "auto"
        if choice == "none" or (choice == "auto" and not offered):
            return None
        if not offered:
            raise ToolError("`tool_choice` asks for a call, but there are no `tools`.")
        named = None
        if choice not in ("auto", "required"):
            named = choice if isinstance(choice, str) else choice.function.name
            if named not in counts:
                raise ToolError(f"`tool_choice` names {named[:200]!r}, which is not in `tools`.")
        # As in OpenAI's API, naming a tool asks for exactly one call.
        is_parallel = self.parallel_tool_calls is not False and named is None
        return Tools(offered, choice != "auto", named, is_parallel, self.tool_prompt)
