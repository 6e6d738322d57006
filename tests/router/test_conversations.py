"""What a template is given, and what follows from its habits."""

import itertools

import pytest

from shardline_router.prompt.conversation import describe
from shardline_router.prompt.template import ChatTemplate
from tests.support import reciting
from tests.support.chats import CLOCK, TEMPLATES

EACH = "{% for m in messages %}SOME{% endfor %}assistant:"
SAID = "<{{ m.role }}>{{ m.content }}"
KNOWING = {
    "any role": SAID,
    "only holds the word": "{% if m.role in ['system', 'user', 'assistant'] %}"
    + SAID
    + "{% endif %}{# by a developer #}",
    "one system, first": "{% if m.role in ['user', 'assistant'] or loop.first %}"
    + SAID
    + "{% endif %}",
    "refuses a later one": "{% if m.role == 'system' and not loop.first %}"
    f"{{{{ raise_exception('first') }}}}{{% endif %}}{SAID}",
    "no system": f"{{% if m.role in ['user', 'assistant'] %}}{SAID}{{% endif %}}",
    "developer": f"{{% if m.role != 'developer' or true %}}{SAID}{{% endif %}}",
}
MARKERS = "<think>", "</think>", "<|im_end|>", "<tool_call>", "</tool_call>"
ASK = {"role": "user", "content": "Rain?"}


def chat(source, messages=(ASK,), kind="special", **fields):
    words = reciting.vocabulary(kind, *MARKERS)
    return reciting.Chat(ChatTemplate(source, {}), words, messages=[*messages], **fields)


@pytest.mark.parametrize("name", KNOWING)
def test_no_instruction_is_lost_or_moved_whichever_roles_a_template_knows(name):
    source = EACH.replace("SOME", KNOWING[name])
    for roles in itertools.product(["system", "developer", "user"], repeat=3):
        roles = [*roles[:2], "user", "assistant", roles[2], "user"]
        text = chat(source, [{"role": r, "content": f"[{i}]"} for i, r in enumerate(roles)]).text
        places = [text.index(f"[{index}]") for index in range(len(roles))]
        assert places == sorted(places)
        assert ("<developer>" in text) == (name == "developer" and "developer" in roles)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{{ '<think></think>' if enable_thinking is false }}", "<think></think>"),
        ("{{ '<think>' if thinking else '</think>' }}", "</think>"),
        ("<think>", "<think></think>"),  # it has no switch
    ],
)
def test_no_effort_means_no_thought(prompt, expected):
    source = EACH.replace("SOME", SAID) + prompt
    own = chat(source, reasoning_effort="none")
    assert (own.text.partition("assistant:")[2], own.layout.thinking) == (expected, None)
    assert chat(source, reasoning_effort="low").layout.thinking


def test_a_thought_goes_back_under_the_name_that_the_template_reads():
    turn = {"role": "assistant", "content": "Dry.", "reasoning": "Hm."}
    source = EACH.replace("SOME", "{{ m.thinking }}" + SAID)
    assert "Hm.<assistant>Dry." in chat(source, [ASK, turn, ASK]).text


@pytest.mark.parametrize(
    ("end", "kind", "ids", "texts"),
    [
        ("<|im_end|>", "special", 1, ()),
        ("<|im_end|>", "text", 0, ("<|im_end|>",)),
        ("</s>", "special", 0, ()),
    ],
)
def test_the_templates_end_of_turn_ends_a_reply(end, kind, ids, texts):
    own = chat(EACH.replace("SOME", f"{SAID}{end} "), kind=kind)
    assert [own.words.pieces[each] for each in own.layout.end_ids] == [end] * ids
    assert own.layout.end_texts == texts


CALLED = [
    ASK,
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "clock", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "noon"},
]


def test_a_template_that_writes_calls_but_shows_no_tools_is_told_of_them_in_its_own_format():
    own = chat(TEMPLATES["hermes"].replace("{{ tools | tojson }}", ""), tools=[CLOCK])
    assert own.layout.calls.name == "Hermes"
    assert '"name": "clock"' in own.text
    assert 'reply with only <tool_call>\n{"name": <its name>' in own.text


@pytest.mark.parametrize(
    ("lead", "written"),
    [
        (
            "Use <tool_call> for",
            '<tool_call>\n{"name": "clock", "arguments": {"a": 1}}\n</tool_call>',
        ),
        ("List of tools:", "<|tool_call_start|>[clock(a=1)]<|tool_call_end|>"),
    ],
)
def test_a_template_that_shows_tools_but_writes_no_calls_gets_them_written(lead, written):
    source = lead + "{{ tools | tojson }}" + EACH.replace("SOME", SAID)
    assert f"<assistant>{written}<tool>noon" in chat(source, CALLED, tools=[CLOCK]).text


def test_the_format_is_named_and_the_generic_one_is_warned_of():
    def notes(name):
        own = describe(ChatTemplate(TEMPLATES[name], {}), reciting.vocabulary("text").encoder)
        return {note["topic"]: note["value"] for note in own}

    assert notes("hermes")["tool calls"] == "in the Hermes format"
    assert "warning" not in notes("hermes")
    assert "generic" in notes("plain")["tool calls"]
    assert "not trained on" in notes("plain")["warning"]
