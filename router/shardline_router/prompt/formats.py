"""How models write tool calls and reasoning, in the patterns of patterns.py.

The grammar and the reader both follow from these. habits.py finds which of them a template writes.
"""

import hashlib
import re
import secrets
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from shardline_router.prompt.patterns import Pattern, alternatives, joined


class CallFormat(Struct, frozen=True):
    """opener, head, arguments, tail, and for each further call separator and the same; closer."""

    name: str
    opener: Pattern  # ends the content. Without one, calls begin only where content would
    head: Pattern
    tail: Pattern = ""
    separator: Pattern = "~"
    closer: Pattern = ""
    # Without a `parameter` the arguments are a JSON object. With one, each value follows that,
    parameter: Pattern = ""
    value_end: str = ""  # and runs up to this, with any string bare; or else it is a literal.
    padding: str = ""  # may stand once on each side of a bare value
    quote: str = ""  # of a literal's strings, which then have no escapes, and whose keys are bare
    after: str = ""  # in a template, what comes before a call that has no opener
    ids: Literal["any", "nine letters", "numbered"] = "any"  # that its templates insist on

    @property
    def patterns(self) -> tuple[str, ...]:
        own = self.opener, self.head, self.tail, self.separator, self.closer, self.parameter
        return alternatives(*own, self.value_end, self.quote)

    def new_id(self) -> str:
        own = f"call_{secrets.token_hex(12)}"
        return self.written_id(own) if self.ids == "nine letters" else own

    def written_id(self, call_id: str, name: str = "", number: int = 0) -> str:
        """`number` counts the calls of the whole conversation."""
        if self.ids == "numbered":
            return f"functions.{name}:{number}"
        if self.ids == "any" or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _json_head(arguments: str = "arguments", name: str = '"name"') -> str:
    return f'{{~{name}~: "$name"~, "{arguments}"~: '


def _json_list(name: str, opener: str, closer: str = "", head: str = _json_head()) -> CallFormat:
    return CallFormat(name, f"{opener}~[", f"~{head}", "~}", "~, ", f"~]~{closer}".rstrip("~"))


def _function_xml(tag: str, padding: str) -> CallFormat:
    parts = f"<{tag}>", "\n<function=$name>", f"\n</function>\n</{tag}>", f"\n<{tag}>"
    own = CallFormat("function-XML", *parts, parameter="\n<parameter=$key>", padding=padding)
    return replace(own, value_end="</parameter>")


def _key_value_xml(tag: str = "{}") -> CallFormat:
    call, key, value = (f"{tag.format(word)}>" for word in ("tool_call", "arg_key", "arg_value"))
    own = CallFormat("key-value XML", f"<{call}", "$name", f"~</{call}", f"~<{call}")
    return replace(own, parameter=f"~<{key}$key</{key}~<{value}", value_end=f"</{value}")


def _invoke_xml(calls: str, prefix: str = "", attributes: str = "") -> CallFormat:
    return CallFormat(
        "invoke-XML",
        opener=f"<{prefix}{calls}>",
        head=f'\n<{prefix}invoke name="$name">',
        tail=f"\n</{prefix}invoke>",
        closer=f"\n</{prefix}{calls}>",
        parameter=f'\n<{prefix}parameter name="$key"{attributes}>',
        value_end=f"</{prefix}parameter>",
    )


def _wide(text: str) -> str:
    """DeepSeek's markers are spelled with these two look-alikes."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("^", "\u2581")


def _deepseek(head: str, tail: str = "") -> CallFormat:
    call = _wide(f"~<|tool^call^begin|>{head}"), _wide(f"{tail}<|tool^call^end|>")
    opener, closer = _wide("<|tool^calls^begin|>"), _wide("~<|tool^calls^end|>")
    return CallFormat("DeepSeek", opener, *call, closer=closer)


HERMES = CallFormat(
    "Hermes", "<tool_call>", f"\n{_json_head()}", "~}\n</tool_call>", "\n<tool_call>"
)
PYTHON = CallFormat(
    "Python", "<|tool_call_start|>~[", "~$name(", "~)", "~, ", "~]<|tool_call_end|>", "~$key="
)
GRANITE = _json_list("Granite", "<|tool_call|>")
_LLAMA_HEADS = _json_head("parameters"), _json_head("parameters", '"type"~: "function"~, "name"')
_CHANNEL, _TO = "<|channel|>commentary", " to=functions.$name"
_CHANNELS = _CHANNEL, "<|channel|>analysis"
_TYPED = " json", " code", " <|constrain|>~json", "~"
_MUSE = _invoke_xml("function_calls", "atem:")
OWN_FORMATS = (
    HERMES,
    replace(
        _json_list("Mistral", "[TOOL_CALLS]"), tail=("~}", '~, "id"~: "$id"~}'), ids="nine letters"
    ),
    CallFormat(
        "Mistral",
        "[TOOL_CALLS]",
        ("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
        separator="[TOOL_CALLS]",
        ids="nine letters",
    ),
    CallFormat(
        "Llama",
        "",
        (*_LLAMA_HEADS, *joined("<|python_tag|>", _LLAMA_HEADS)),
        "~}",
        ("; ", "\n"),
        after="<|end_header_id|>",
    ),
    _function_xml("tool_call", "\n"),
    _function_xml("seed:tool_call", ""),
    _key_value_xml(),
    replace(
        _key_value_xml("ifm|{}"),
        opener="<ifm|tool_calls>\n<ifm|tool_call>",
        closer="\n</ifm|tool_calls>",
    ),
    replace(
        _key_value_xml("{}:opensource"),
        opener="<tool_calls:opensource>\n<tool_call:opensource>",
        head="$name<tool_sep:opensource>",
        closer="\n</tool_calls:opensource>",
    ),
    _invoke_xml("minimax:tool_call"),
    _invoke_xml("function_calls", _wide("|DSML|"), ' string="$type"'),
    _invoke_xml("tool_calls", _wide("|DSML|"), ' string="$type"'),
    replace(
        _MUSE,
        opener="",
        head=joined(" to=$name<|message|>", _MUSE.opener, _MUSE.head),
        tail=joined(_MUSE.tail, _MUSE.closer),
        separator="<|eom|><|start|>assistant",
        closer="",
    ),
    CallFormat(
        "Gemma", "<|tool_call>", "call:$name{", "~}<tool_call|>", "~<|tool_call>", "", "~$key:",
        quote='<|"|>',
    ),
    CallFormat(
        "Harmony",
        "",
        (
            *joined(_TO, _CHANNELS, _TYPED, "<|message|>"),
            *joined(_CHANNELS, _TO, _TYPED, "<|message|>"),
        ),
        separator="<|end|><|start|>assistant",
    ),
    _deepseek("$name<|tool^sep|>"),
    _deepseek("function<|tool^sep|>$name\n```json\n", "\n```"),
    CallFormat(
        "Kimi",
        "<|tool_calls_section_begin|>",
        "~<|tool_call_begin|>~functions.$name:$id~<|tool_call_argument_begin|>",
        "~<|tool_call_end|>",
        closer="~<|tool_calls_section_end|>",
        ids="numbered",
    ),
    CallFormat(
        "Kimi",
        "<|open|>tools<|sep|>",
        '<|open|>call tool="$name" index="$id"<|sep|>',
        "<|close|>call<|sep|>",
        closer="<|close|>tools<|sep|><|close|>message<|sep|>",
        parameter='<|open|>argument key="$key" type="$type"<|sep|>',
        value_end="<|close|>argument<|sep|>",
    ),
    PYTHON,
    GRANITE,
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("Apertus", "<|tools_prefix|>", "<|tools_suffix|>", '{~"$name"~: '),
    _json_list(
        "Cohere",
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        _json_head("parameters", '"tool_call_id"~: "$id"~, "tool_name"'),
    ),
    CallFormat("MiniMax M1", "<tool_calls>", f"\n{_json_head()}", "~}", "~", "\n</tool_calls>"),
    CallFormat("GigaChat", "<|function_call|>", _json_head(), "~}", "<|function_call|>"),
    CallFormat("Functionary", "<function=", "$name>", "</function>", "~<function="),
    CallFormat(
        "MiniCPM", "<function name=", '"$name">', "~</function>", "\n<function name=", "",
        '~<param name="$key">', "</param>",
    ),
    CallFormat(
        "Inkling",
        "",
        f"$name<|content_invoke_tool_json|>{_json_head('args')}",
        "~}<|end_message|>",
        "<|message_model|>",
    ),
    CallFormat(
        "Solar",
        "<|tool_calls|>",
        "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        "<|tool_call:end|>",
    ),
)  # fmt: skip
# For a model with none of those. The prompt explains it.
PLAIN = CallFormat("generic", "", _json_head(), "~}", "\n")


class Frame(Struct, frozen=True):
    """For a model whose content is marked too, as one message among others."""

    opens: Pattern = ""  # empty if the prompt has opened it
    closes: Pattern = ""
    glue: Pattern = ""  # may stand before any message, and at the end
    thought: str = ""  # opens a message that is one, which may come at any place


class Thinking(Struct, frozen=True):
    opener: str  # empty if the prompt has opened it
    closer: str
    frame: Frame = Frame()

    @property
    def patterns(self) -> tuple[str, ...]:
        frame = self.frame
        return alternatives(self.opener, self.closer, frame.opens, frame.closes, frame.glue)


def _in_messages(opener: str, opens: Pattern, end: str, glue: str) -> Thinking:
    return Thinking(opener, end, Frame(opens, end, glue, opener))


_FINAL = joined("<|channel|>final", ("~", " <|constrain|>~json"), "<|message|>")
THINKING = (
    *(
        Thinking(f"<{tag}>", f"</{tag}>")
        for tag in ("think", "seed:think", "mm:think", "ifm|think", "think:opensource")
    ),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),
    Thinking("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    _in_messages(
        "<|channel|>analysis<|message|>",
        (*_FINAL, f"{_CHANNEL}<|message|>"),
        "<|end|>",
        "<|start|>assistant",
    ),
    _in_messages(
        " to=self<|message|>",
        (" to=user<|message|>", "<|message|>"),
        "<|eom|>",
        "<|start|>assistant",
    ),
    _in_messages(
        "<|content_thinking|>", "<|content_text|>", "<|end_message|>", "<|message_model|>"
    ),
    _in_messages("<|think|>", "<|content|>", "<|end|>", "<|begin|>assistant"),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        Frame(("<|START_RESPONSE|>", "<|START_TEXT|>"), ("<|END_RESPONSE|>", "<|END_TEXT|>")),
    ),
    Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        Frame("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
)


Kinds = frozenset[str]  # the JSON types that a value may have


class Layout(Struct, frozen=True):
    """What one reply may hold besides its content."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None
    marker_ids: Mapping[str, int] = {}
    frame: Frame = Frame()
    tools: Mapping[str, Mapping[str, Kinds]] | None = None  # that may be called, by name and key
    # Tokens that are text to a reader, but that a grammar must name by id.
    word_ids: tuple[int, ...] = ()
    # What ends the template's turns, where the model's files do not say so.
    end_ids: tuple[int, ...] = ()
    end_texts: tuple[str, ...] = ()
    quotable_ids: tuple[int, ...] = ()  # a thought's markers, which are words once it is over
    banned_ids: tuple[int, ...] = ()  # would open a thought that the request has ruled out

    @property
    def is_plain(self) -> bool:
        return not (self.thinking or self.calls or self.frame.closes)

    @property
    def opener_in_thought(self) -> Pattern:
        """The calls' opener ends a thought too, if it cannot be mistaken for the thought's text."""
        opener = self.calls.opener if self.calls else ""
        return tuple(own for own in alternatives(opener) if own.startswith((*self.marker_ids,)))
