"""How models write tool calls and reasoning."""

import hashlib
import re
import secrets
from collections.abc import Mapping

from msgspec import Struct

BLANKS = " \t\r\n"


class CallFormat(Struct, frozen=True, kw_only=True):
    """`call` and `calls` are Lark, in which `$NAME` stands for a marker or a part of the call."""

    sign: str  # matches a call of `probe`, as a template of this format writes it
    opener: str = ""  # ends the prose and begins the calls; without one, a leading "{" does
    markers: Mapping[str, str] = {}
    head: str  # matches a call up to its arguments, and captures the name
    call: str
    calls: str = "call $MORE"
    separator: str
    has_short_ids: bool = False  # its templates insist on nine letters or digits
    has_one_call_a_turn: bool = False  # its templates refuse a message with more

    def new_id(self) -> str:
        return self.written_id(f"call_{secrets.token_hex(12)}")

    def written_id(self, call_id: str) -> str:
        if not self.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]


_HEAD = r'\{"name": "([^"]+)", "(?:arguments|parameters)": '
_CALL = r'"{\"name\": \"$NAME\", \"arguments\": " $ARGUMENTS'

HERMES = CallFormat(  # and Qwen
    sign=r'<tool_call>\s*\{\s*"name":\s*"probe",\s*"arguments"',
    opener="<tool_call>",
    markers={"OPENER": "<tool_call>", "CLOSER": "</tool_call>"},
    head=_HEAD,
    call=f'GAP? {_CALL} "}}" GAP? $CLOSER',
    separator="GAP? $OPENER",
)
MISTRAL_LIST = CallFormat(
    sign=r'\[TOOL_CALLS\]\s*\[\s*\{"name":\s*"probe"',
    opener="[TOOL_CALLS]",
    markers={"OPENER": "[TOOL_CALLS]"},
    head=_HEAD,
    call=_CALL + r' /(, "id": "[A-Za-z0-9]{9}")?\}/',
    calls='GAP? "[" call $MORE "]"',
    separator='", "',
    has_short_ids=True,
)
MISTRAL_ARGS = CallFormat(
    sign=r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
    opener="[TOOL_CALLS]",
    markers={"OPENER": "[TOOL_CALLS]", "ID": "[CALL_ID]", "ARGS": "[ARGS]"},
    head=r"\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    call='"$NAME" ($ID /[A-Za-z0-9]{9}/)? $ARGS $ARGUMENTS',
    separator="$OPENER",
    has_short_ids=True,
)
LLAMA = CallFormat(
    sign=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name":\s*"probe",\s*"parameters"',
    markers={"TAG": "<|python_tag|>"},
    head=_HEAD,
    call=r'"{\"name\": \"$NAME\", \"parameters\": " $ARGUMENTS "}"',
    calls="$TAG? call $MORE",
    separator='"; "',
    has_one_call_a_turn=True,
)
OWN_FORMATS = (HERMES, MISTRAL_LIST, MISTRAL_ARGS, LLAMA)
# For a model with none of those. The prompt explains it.
PLAIN = CallFormat(sign="", head=_HEAD, call=f'{_CALL} "}}"', separator=r'"\n"')


class Thinking(Struct, frozen=True):
    opener: str  # empty if the prompt has opened it
    closer: str


THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


class Layout(Struct, frozen=True):
    """What one reply may hold besides its content."""

    thinking: Thinking | None = None
    calls: CallFormat | None = None
    # The markers that have a token of their own. The same letters in other tokens are only text.
    marker_ids: Mapping[str, int] = {}
