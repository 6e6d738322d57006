"""Do the calls and thoughts that real chat templates write come back? See docs/openai.md.

python -m tests.bench.templates FOLDER
"""

import json
import re
import sys
from itertools import takewhile
from pathlib import Path

from shardline_router.errors import RouterError
from shardline_router.prompt.template import ChatTemplate
from tests.support import reciting

ASK = {"role": "user", "content": "Will it rain?"}
ARGUMENTS = {"city": "Zürich", "days": 2, "code": "12", "units": ["mm", "h"], "exact": True}
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array"}
PROPERTIES = {k: {"type": TYPES[type(v)], "description": "Any."} for k, v in ARGUMENTS.items()}
SCHEMA = {"type": "object", "properties": dict(sorted(PROPERTIES.items())), "required": ["city"]}
TOOL = {
    "type": "function",
    "function": {"name": "forecast", "description": "Look.", "parameters": SCHEMA},
}
THOUGHT, WORDS = "I should look it up.", "It will be dry."
THINKING = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
SWITCHES = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
# With no tokenizer at hand, these are taken to be special tokens.
MARKER = re.compile(
    r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|</?(?:\w+:)?(?:think|tool_call)>|\[/?[A-Z_]+\]"
)


def own_words(template, chat, turn, tools):
    """What the template writes for this turn, from where the prompt leaves off."""
    whole = template.render([ASK, turn], tools, SWITCHES, opens_turn=False)
    after_question = [text.rpartition(ASK["content"])[2] for text in (whole, chat.text)]
    shared = "".join(
        a for a, _ in takewhile(lambda p: p[0] == p[1], zip(*after_question, strict=False))
    )
    if shared != after_question[1]:  # not within a marker
        shared = re.sub(r"<[^<>]*$", "", shared)
    own, thinking = after_question[0].removeprefix(shared), chat.layout.thinking
    is_open = thinking and not thinking.opener and thinking.closer not in own
    return thinking.closer + own if is_open else own  # earlier turns often lose their thought


def outcome(template, vocabulary, turns, tools, sign, is_right):
    """None if the template writes none of these turns."""
    for turn in turns:
        try:
            if sign not in template.render([ASK, turn], tools, SWITCHES, opens_turn=False):
                continue
            fields = {"tools": tools, "chat_template_kwargs": SWITCHES}
            chat = reciting.Chat(template, vocabulary, messages=[ASK], **fields)
        except RouterError:
            continue
        read = chat.recite(own := own_words(template, chat, turn, tools))
        if not (is_read := bool(read and is_right(*read))):
            print(f"  {own[:300]!r} gave {str(read)[:300]}")
        return is_read
    return None


def calling(arguments, call_id="functions.forecast:0"):
    call = {
        "id": call_id,
        "type": "function",
        "function": {"name": "forecast", "arguments": arguments},
    }
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def measure(source):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    answer = {"role": "assistant", "content": WORDS, **THINKING}
    calls = [
        calling(ARGUMENTS, "a1b2c3d4e"),
        calling(ARGUMENTS) | THINKING,
        calling(json.dumps(ARGUMENTS)),
    ]
    if "<|tool_calls_section_begin|>" in source:  # its ids hold the names
        del calls[0]
    try:
        sample = template.render([ASK, answer], [TOOL], SWITCHES, opens_turn=False)
    except RouterError:
        sample = ""
    end = sample.partition(WORDS)[2].split()[:1]  # whatever ends a turn is a token too
    markers = {*MARKER.findall(source + sample), *(e for e in end if not MARKER.search(e))}
    vocabulary = reciting.vocabulary("special", *sorted(markers))

    def has_call(reasoning, content, calls):
        own = [(name, json.loads(arguments)) for name, arguments in calls]
        return own == [("forecast", ARGUMENTS)] and not content.strip()

    def has_thought(reasoning, content, calls):
        return reasoning == THOUGHT and (calls or content.strip() == WORDS)

    thought = outcome(template, vocabulary, [answer], None, THOUGHT, has_thought)
    if thought is None:  # some keep only the thought before a call
        turn = calls[0] | THINKING
        thought = outcome(template, vocabulary, [turn], [TOOL], THOUGHT, has_thought)
    return outcome(template, vocabulary, calls, [TOOL], "rich", has_call), thought


def main(folder):
    results = {
        path.stem: measure(path.read_text()) for path in sorted(Path(folder).glob("*.jinja"))
    }
    for column, label in enumerate(("Calls", "Thoughts")):
        own = {name: each[column] for name, each in results.items() if each[column] is not None}
        missed = ", ".join(name for name in own if not own[name]) or "none"
        print(f"{label}: {sum(own.values())} of {len(own)} come back. Missed: {missed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
