"""Each format of tool calls, from the prompt through the shard's own masks to the reader."""

import asyncio
import json
import random
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.generation import Grammar, Token
from shardline_router.prompt import formats
from shardline_router.prompt.grammar import check_grammar
from shardline_router.prompt.template import ChatTemplate
from tests.support import reciting
from tests.support.chats import CLOCK, TEMPLATES, WEATHER
from tests.support.reciting import read

ASK = {"role": "user", "content": "Rain?"}
MARKERS = (
    "<tool_call> </tool_call> <think> </think> [TOOL_CALLS] [CALL_ID] [ARGS] <|python_tag|>".split()
)
ZURICH = '{"city": "Zürich"}'
# Two calls, as each kind of model writes them.
REPLIES = {
    "hermes": 'Look.\n<tool_call>\n{"name": "weather", "arguments": ARGS1}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "mistral list": 'Look.[TOOL_CALLS] [{"name": "weather", "arguments": ARGS1, "id": "abcDEF123"}'
    ', {"name": "clock", "arguments": {}}]',
    "mistral args": "Look.[TOOL_CALLS]weather[CALL_ID]abcDEF123[ARGS]ARGS1"
    "[TOOL_CALLS]clock[ARGS]{}",
    "llama": '{"name": "weather", "parameters": ARGS1}; {"name": "clock", "parameters": {}}',
    "plain": ' {"name": "weather", "arguments": ARGS1}\n{"name": "clock", "arguments": {}}',
}
every_format = pytest.mark.parametrize("name", TEMPLATES)
every_tokenizer = pytest.mark.parametrize("kind", ["special", "added", "text"])


@pytest.fixture(autouse=True)
def _start_no_process_for_each_grammar(monkeypatch):
    monkeypatch.setattr("shardline_shard.sampling.grammar.try_out", lambda source: "")


@cache
def template(source):
    return ChatTemplate(source + "{# </think> #}", {})


def Chat(source, kind="added", content=None, **fields):
    body = {"messages": [ASK], "tools": [WEATHER, CLOCK]} | fields
    return reciting.Chat(template(source), reciting.vocabulary(kind, *MARKERS), content, **body)


@every_format
@every_tokenizer
def test_a_models_own_calls_are_allowed_and_read(name, kind):
    chat, reply = Chat(TEMPLATES[name], kind), REPLIES[name].replace("ARGS1", ZURICH)
    content, calls = "Look." * ("Look." in reply), [("weather", ZURICH), ("clock", "{}")]
    assert chat.recite(reply) == ("", content, calls)
    assert chat.recite(f"<think>\nHm {{.\n</think>\n\n{reply}") == ("Hm {.", content, calls)
    if kind == "special":
        asyncio.run(check_grammar(chat.grammar))
    assert chat.recite(" Dry, {so} far.\n") == ("", " Dry, {so} far.\n", [])


@every_format
def test_calls_that_the_request_does_not_allow_cannot_be_written(name):
    source, reply = TEMPLATES[name], REPLIES[name].replace("ARGS1", ZURICH)
    reply = reply.removeprefix("Look.")

    def makes_calls(text, **fields):  # a marker that is spelled out in letters is only prose
        return bool((read := Chat(source, "special", **fields).recite(text)) and read[2])

    assert makes_calls(reply, tool_choice="required")
    assert not makes_calls(reply.replace("Zürich", "Bern"))
    assert not makes_calls(reply.replace('ch"}', 'ch", "day": 1}'))
    assert not makes_calls(reply.replace("{}", '{"zone": 1}'))
    assert not makes_calls(reply.replace("clock", "clack"))
    assert not makes_calls(reply, parallel_tool_calls=False)
    assert Chat(source, tool_choice="required").recite("Dry.") is None


@every_format
@pytest.mark.parametrize("kind", ["special", "text"])
def test_a_random_model_makes_one_valid_call_of_a_named_tool(name, kind):
    source = TEMPLATES[name].replace("assistant:", "</think>")
    chat = Chat(source, kind, tool_choice={"function": {"name": "weather"}})
    for seed in range(5):
        _, content, [(called, arguments)] = chat.generate(random.Random(seed).choice)
        assert (content, called, json.loads(arguments)) == ("", "weather", {"city": "Zürich"})


def test_llamas_python_tag_may_lead_its_call():
    reply = '<|python_tag|>{"name": "clock", "parameters": {}}'
    assert Chat(TEMPLATES["llama"], "special").recite(reply) == ("", "", [("clock", "{}")])


@every_tokenizer
@pytest.mark.parametrize("is_opened", [False, True])
@pytest.mark.parametrize(
    ("grammar", "good"),
    [(Grammar("regex", r"^\d/\d$"), "1/2"), (Grammar("json_schema", '{"enum": [[7]]}'), "[7]")],
)
def test_a_grammar_applies_after_the_reasoning(kind, is_opened, grammar, good):
    chat = Chat(TEMPLATES["hermes"] + "<think>\n" * is_opened, kind, grammar, tools=None)
    thought = "<think>" * (not is_opened) + "Any words.</think>\n\n"
    assert chat.recite(thought + good) == ("Any words.", good, [])
    assert chat.recite(thought + "Any words.") is None
    assert chat.recite(good) == (None if is_opened else ("", good, []))


def test_tools_and_a_response_format_allow_either():
    chat = Chat(TEMPLATES["hermes"], content=Grammar("json_schema", '{"type": "array"}'))
    call = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    read = [chat.recite(reply) for reply in ("[1]", call, "Dry.")]
    assert read == [("", "[1]", []), ("", "", [("clock", "{}")]), None]


def test_a_tool_may_have_a_recursive_schema():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    tool = {
        "function": {"name": "f", "parameters": {"$defs": {"node": node}, "$ref": "#/$defs/node"}}
    }
    reply = '{"name": "f", "arguments": {"next": {"next": {}}}}'
    assert Chat(TEMPLATES["plain"], tools=[tool]).recite(reply)[2] == [
        ("f", '{"next": {"next": {}}}')
    ]


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>So", ("far", "dry")), ("<think>So</think>It", ("", "far</think>dry"))],
)
def test_a_continued_message_goes_on_where_it_stands(begun, expected):
    messages = [ASK, {"role": "assistant", "content": begun}]
    chat = Chat(TEMPLATES["hermes"], "text", messages=messages)
    assert chat.text.endswith(begun)
    assert chat.recite("far</think>dry")[:2] == expected


def words(*texts):
    return [Token(0, 0, text, text, 0, False, ()) for text in texts]


def test_a_marker_spelled_in_letters_is_text_if_it_has_a_token():
    layout = Chat(TEMPLATES["hermes"]).layout
    tokens = words("<think>", "a </", "think>", "</think>", "<tool", "_call>")
    assert read(layout, [tokens]) == ("a </think>", "<tool_call>", [])


FRAGMENTS = [*MARKERS, *'{}"\\ \n<[', "a", "think>", "</", '{"name": "f", "arguments": ', "f[ARGS]"]


@settings(max_examples=300)
@given(
    st.sampled_from([None, formats.PLAIN, *formats.OWN_FORMATS]),
    st.sampled_from([None, formats.THINKING[0], formats.Thinking("", "</think>")]),
    st.lists(st.sampled_from(FRAGMENTS + list(REPLIES.values())), min_size=1).map("".join),
    st.lists(st.integers(0, 120)),
)
def test_streamed_and_whole_replies_agree_however_the_text_is_divided(form, thinking, text, cuts):
    layout, cuts = formats.Layout(thinking, form), sorted(cuts)
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = read(layout, [words(text)])
    assert read(layout, [words(piece) for piece in pieces]) == whole
    assert read(layout, [words(character) for character in text]) == whole


@given(st.dictionaries(st.text('a{}"\\'), st.text('a{}"\\<') | st.just({"a": ["</tool_call>"]})))
def test_arguments_come_back_exactly_whatever_their_strings_hold(arguments):
    text = REPLIES["hermes"].replace("ARGS1", json.dumps(arguments))
    calls = read(formats.Layout(calls=formats.HERMES), [words(*text)])[2]
    assert calls == [("weather", json.dumps(arguments)), ("clock", "{}")]


def history(first="call_one", second="call_two"):
    calls = [
        {"id": first, "function": {"name": "weather", "arguments": ZURICH}},
        {"id": second, "function": {"name": "clock", "arguments": ""}},
    ]
    return [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "wet"},
        {"role": "tool", "tool_call_id": second, "content": "noon"},
    ]


@every_format
@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_the_template_sees_calls_and_results_with_their_ids(name, tool_choice):
    messages = history("abcDEF123", "ghiJKL456")
    text = Chat(TEMPLATES[name], messages=messages, tool_choice=tool_choice).text
    assert ("Look at the sky." in text) == (tool_choice == "auto")
    assert ZURICH in text  # as an object, and not as a string that holds one
    assert "weather abcDEF123: wet" in text
    assert "clock ghiJKL456: noon" in text
    assert text.endswith("assistant:")
    assert text.count("assistant:") == (3 if name == "llama" else 2)  # it takes one call a turn


def test_mistral_gets_ids_of_the_length_that_it_insists_on():
    chat = Chat(TEMPLATES["mistral args"], messages=history())
    assert chat.text.count(chat.layout.calls.written_id("call_one")) == 2
    new = chat.layout.calls.new_id()
    assert chat.layout.calls.written_id(new) == new != chat.layout.calls.new_id()


@pytest.mark.parametrize("name", ["hermes", "plain"])
def test_tool_prompt_takes_the_place_of_our_instruction(name):
    assert ("To call a tool" in Chat(TEMPLATES[name]).text) == (name == "plain")
    text = Chat(TEMPLATES[name], tool_prompt="Pick well.").text
    assert ("Pick well.<|end|>" in text, "To call a tool" in text) == (True, False)


def test_a_format_that_we_do_not_know_is_not_mistaken_for_one_that_we_do():
    source = TEMPLATES["hermes"].replace("{{ c.function | tojson }}", "<f={{ c.function.name }}>")
    assert Chat(source).layout.calls is formats.PLAIN


def test_developer_messages_are_system_messages_to_a_template_that_lacks_them():
    messages = [{"role": "developer", "content": "Be brief."}, ASK]
    assert Chat(TEMPLATES["hermes"], messages=messages, tools=None).text.startswith("system: Be")
