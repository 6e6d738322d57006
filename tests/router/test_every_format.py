"""Every format of calls and thoughts: found in a template, allowed by the masks, and read back."""

import json
import random
from functools import cache

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_router.errors import Invalid
from shardline_router.generation import Grammar
from shardline_router.prompt import formats
from shardline_router.prompt.literals import Literal
from shardline_router.prompt.template import ChatTemplate
from tests.support import reciting
from tests.support.chats import CLOCK, TEMPLATES

ASK = {"role": "user", "content": "Rain?"}
DAYS = {"type": "integer", "minimum": 1, "maximum": 9}
PROPERTIES = {"city": {"type": "string"}, "days": DAYS, "tags": {"type": "array"}}
JSON = '{"days": 2, "city": "1", "tags": ["a", {"b": true}]}'
TAGS, WIDE = '["a", {"b": true}]', "\N{FULLWIDTH VERTICAL LINE}"


def tool(name="weather", **schema):
    return {"function": {"name": name, "description": "Look.", "parameters": schema}}


FORECAST = tool(type="object", properties=PROPERTIES)


def each(before, after, between=""):
    """Jinja for a call's arguments, which is how the templates below differ most."""
    value = "{{ v if v is string else v | tojson }}"
    loop = "{% for k, v in c.function.arguments.items() %}"
    return f"{loop}{before}{value}{after}{{{{ '{between}' if not loop.last }}}}{{% endfor %}}"


NAME, KEY, OBJECT = "{{ c.function.name }}", "{{ k }}", "{{ c.function.arguments | tojson }}"
# The markers, what comes before the first call, each call, what parts two, and what ends them.
WRITTEN = {
    "function-XML": (
        "<tool_call> </tool_call>",
        "",
        f"<tool_call>\n<function={NAME}>\n{each(f'<parameter={KEY}>@', '@</parameter>@')}"
        "</function>\n</tool_call>",
        "\n",
        "",
    ),
    "key-value XML": (
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "",
        f"<tool_call>{NAME}@{each(f'<arg_key>{KEY}</arg_key>@<arg_value>', '</arg_value>@')}"
        "</tool_call>",
        "",
        "",
    ),
    "invoke-XML": (
        "<minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>\n",
        f'<invoke name="{NAME}">@'
        + each(f'<parameter name="{KEY}">', "</parameter>@")
        + "</invoke>",
        "\n",
        "\n</minimax:tool_call>",
    ),
    "invoke-XML, DeepSeek's": (
        "|DSML|",
        "<|DSML|tool_calls>\n",
        f'<|DSML|invoke name="{NAME}">@'
        + each(f'<|DSML|parameter name="{KEY}" string="false">', "</|DSML|parameter>@")
        + "</|DSML|invoke>",
        "\n",
        "\n</|DSML|tool_calls>",
    ),
    "Gemma": (
        '<|tool_call> <tool_call|> <|"|>',
        "",
        f"<|tool_call>call:{NAME}{{{{ '{{' }}}}"
        + each(f"{KEY}:", "", ",").replace(
            "v if v is string else v | tojson",
            """v | tojson | replace('"b": ', 'b:') | replace('"', '<|"|>')""",
        )
        + "}<tool_call|>",
        "",
        "",
    ),
    "Harmony": (
        "<|channel|> <|message|> <|end|> <|start|> <|constrain|>",
        "",
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{OBJECT}",
        "<|end|><|start|>assistant",
        "",
    ),
    "DeepSeek": (
        "<|tool^calls^begin|> <|tool^call^begin|> <|tool^sep|> "
        "<|tool^call^end|> <|tool^calls^end|>",
        "<|tool^calls^begin|>",
        f"<|tool^call^begin|>{NAME}<|tool^sep|>{OBJECT}<|tool^call^end|>",
        "",
        "<|tool^calls^end|>",
    ),
    "Kimi": (
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|> <|tool_calls_section_end|>",
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{OBJECT}<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "Python": (
        "<|tool_call_start|> <|tool_call_end|>",
        "<|tool_call_start|>[",
        f"{NAME}("
        + each(f"{KEY}=", "", ", ").replace("v if v is string else v | tojson", "'%r' | format(v)")
        + ")",
        ", ",
        "]<|tool_call_end|>",
    ),
}
HARMONY = "<|channel|>analysis<|message|>"
every_format = pytest.mark.parametrize("name", WRITTEN)
every_tokenizer = pytest.mark.parametrize("kind", ["special", "added", "text"])


@pytest.fixture(autouse=True)
def _start_no_process_for_each_grammar(monkeypatch):
    monkeypatch.setattr("shardline_shard.sampling.grammar.try_out", lambda source: "")


@cache
def parts_of(name):
    own = [part.replace("@", "{{ '\\n' }}") for part in WRITTEN[name]]
    if "DeepSeek" in name:
        own = [
            p.replace(" | ", " ¦ ").replace("|", WIDE).replace("¦", "|").replace("^", "\u2581")
            for p in own
        ]
    markers, first, call, between, last = own
    source = (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
        "{{ m.content }}{% for c in m.tool_calls %}"
        f"{{{{ {first!r} if loop.first else {between!r} }}}}"
        f"{call}{{{{ {last!r} if loop.last }}}}{{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    source += f"{{# {HARMONY if name == 'Harmony' else '<think>'} #}}"
    return ChatTemplate(source, {}), (*markers.split(), "<think>", "</think>", "<table>")


def chat(name, kind="special", content=None, **fields):
    template, markers = parts_of(name)
    body = {"messages": [ASK], "tools": [FORECAST, CLOCK]} | fields
    return reciting.Chat(template, reciting.vocabulary(kind, *markers), content, **body)


def reply(name, *calls):
    """As the template writes these (name, arguments)."""
    own = [
        {"id": f"functions.{called}:{index}", "function": {"name": called, "arguments": arguments}}
        for index, (called, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": "", "tool_calls": own}
    text = parts_of(name)[0].render([turn], opens_turn=False)
    return text.removeprefix("assistant:").removesuffix("</s>")


def parsed(read):
    return read and (*read[:2], [(name, json.loads(arguments)) for name, arguments in read[2]])


@every_format
@every_tokenizer
def test_calls_come_back_in_the_models_order_with_their_types(name, kind):
    own, calls = chat(name, kind), [("weather", json.loads(JSON)), ("clock", {})]
    assert own.layout.calls.name == name.partition(",")[0]
    text, thought = reply(name, *calls), "<think>Hm.</think>\n\nLook.\n"
    if name == "Harmony":
        thought = f"{HARMONY}Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Look."
        thought += "<|end|><|start|>assistant"
    assert parsed(own.recite(text + "\n\n")) == ("", "", calls)
    assert parsed(own.recite(thought + text)) == ("Hm.", "Look.", calls)


@every_format
@pytest.mark.parametrize("kind", ["added", "text"])
@pytest.mark.parametrize("city", ["", "  two\n\nlines \n", "a\\b 'c' </p> <table> {é}", "null"])
def test_a_string_comes_back_exactly(name, kind, city):
    if "<table>" in city and (name not in ("key-value XML", "Gemma") or kind == "text"):
        city = city.replace("table", "tablet")  # within a lexeme, its token must be spelled out
    if name == "Gemma":
        city = city.replace("\\", "").replace("\n", "")  # which this small template would escape
    calls = [("weather", {"city": city})]
    assert parsed(chat(name, kind).recite(reply(name, *calls)))[2] == calls


@every_format
@pytest.mark.parametrize(
    "arguments", [{"days": 10}, {"days": "x"}, {"town": "x", "days": 1}, {"city": "x"}], ids=str
)
def test_arguments_that_do_not_fit_cannot_be_written(name, arguments):
    own = chat(name, tools=[tool(properties=PROPERTIES, required=["days"])], tool_choice="required")
    assert own.recite(reply(name, ("weather", {"city": "x", "days": 9})))[2]
    assert own.recite(reply(name, ("weather", arguments))) is None


NESTED = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["a", "ab", 1, None]},
        "level": {"anyOf": [DAYS, {"type": "null"}]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "node": {"$ref": "#/$defs/node"},
    },
    "required": ["node", "flags"],
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"x": {"const": "y"}, "next": {"$ref": "#/$defs/node"}},
            "required": ["x"],
        }
    },
}


@pytest.mark.parametrize("name", ["function-XML", "Gemma", "Harmony", "Python"])
@pytest.mark.parametrize("kind", ["special", "text"])
def test_a_random_model_makes_calls_that_fit_the_schema(name, kind):
    messages = [ASK, {"role": "assistant", "content": "So"}]  # which leaves no thought to wander in
    own = chat(name, kind, tools=[tool(**NESTED)], tool_choice="weather", messages=messages)
    for seed in range(4):
        [(_, arguments)] = parsed(own.generate(random.Random(seed).choice))[2]
        jsonschema_rs.validate(NESTED, arguments)


def json_chat(name, tools, content=None, **fields):
    template = ChatTemplate(TEMPLATES[name], {})
    words = reciting.vocabulary("added", "<tool_call>", "</tool_call>")
    return reciting.Chat(template, words, content, messages=[ASK], tools=tools, **fields)


def hermes_call(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def test_properties_come_in_any_order_at_any_depth_but_only_once():
    own = json_chat("hermes", [tool(**NESTED)])
    good = '{"node": {"next": {"x": "y"}, "x": "y"}, "level": 3, "flags": [true], "mode": "ab"}'
    assert own.recite(hermes_call(good))[2] == [("weather", good)]
    assert own.recite(hermes_call(good.replace('"mode": "ab"', '"level": 3'))) is None


def test_an_open_object_takes_other_properties_but_no_wrong_value_for_its_own():
    own = json_chat("hermes", [tool(properties={"days": DAYS}, additionalProperties=True)])
    assert own.recite(hermes_call('{"day": [1.5], "days": 2, "daysx": {}}'))
    assert own.recite(hermes_call('{"days": "x"}')) is None


def test_an_object_may_have_more_properties_than_a_rule_has_bits():
    listed = {f"p{n}": {"type": "null"} for n in range(70)}
    own = json_chat("hermes", [tool(properties=listed, required=["p69"])])
    assert own.recite(hermes_call('{"p68": null, "p69": null, "p0": null}'))
    assert own.recite(hermes_call('{"p68": null}')) is None


def test_a_pattern_that_cannot_be_enforced_costs_no_other_tool_anything():
    def named(pattern):
        return json_chat("hermes", [tool(properties={"a": {"type": "string", "pattern": pattern}})])

    assert named("^(?!-)[a-z-]+$").recite(hermes_call('{"a": "b-c"}'))
    assert named("^[a-z-]+$").recite(hermes_call('{"a": "b-c"}'))
    assert named("^[a-z-]+$").recite(hermes_call('{"a": "B"}')) is None


@pytest.mark.parametrize(
    "answer",
    [
        '{"rain": true}',
        "```json\n{}\n```",
        '{"name": "weather", "sky": 1}',
        '{"name": "Bo", "parameters": 1}',
        "{",
    ],
)
def test_with_llamas_format_an_answer_may_look_like_the_start_of_a_call(answer):
    assert json_chat("llama", [FORECAST]).recite(answer) == ("", answer, [])


@pytest.mark.parametrize("name", ["llama", "plain"])
@pytest.mark.parametrize(
    "schema", [{"properties": {"name": {"type": "string"}}}, {"type": "object", "minProperties": 1}]
)
def test_calls_without_an_opener_go_with_a_response_format(name, schema):
    own = json_chat(name, [FORECAST], Grammar("json_schema", json.dumps(schema)))
    key = "parameters" if name == "llama" else "arguments"
    assert own.recite(f'{{"name": "weather", "{key}": {JSON}}}') == ("", "", [("weather", JSON)])
    assert own.recite('{"name": "weather"}') == ("", '{"name": "weather"}', [])
    assert own.recite("Dry.") is None


@every_tokenizer
def test_harmony_as_its_model_writes_it(kind):
    thought = f"{HARMONY}Hm.<|end|><|start|>assistant"
    call = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}"
    assert chat("Harmony", kind).recite(thought + call) == ("Hm.", "", [("weather", JSON)])
    final = thought + "<|channel|>final<|message|>"
    for fields in {}, {"tools": None}, {"content": Grammar("regex", r"\d+")}:
        assert chat("Harmony", kind, **fields).recite(final + "12") == ("Hm.", "12", [])


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.clock json",
        "<|channel|>analysis to=functions.clock code",
    ],
)
def test_harmonys_messages_come_in_any_order(head):
    said = [f"{HARMONY}A.", "<|channel|>commentary<|message|>B.", f"{HARMONY}C."]
    said, glue = [*said, "<|channel|>final<|message|>D."], "<|end|><|start|>assistant"
    assert chat("Harmony", tools=None).recite(glue.join(said)) == ("A.C.", "B.D.", [])
    text = glue.join([*said, head + "<|message|>{}"])
    assert chat("Harmony").recite(text) == ("A.C.", "B.D.", [("clock", "{}")])


@pytest.mark.parametrize("name", ["function-XML", "Python", "DeepSeek"])
@every_tokenizer
def test_words_may_follow_a_call_and_a_call_those_words(name, kind):
    call, read = reply(name, ("clock", {})), ("clock", "{}")
    assert chat(name, kind).recite(f"{call}\nNow.") == ("", "Now.", [read])
    assert chat(name, kind).recite(f"{call}\nNow.\n{call}") == ("", "Now.", [read, read])


@pytest.mark.parametrize("name", ["function-XML", "key-value XML", "Gemma"])
def test_a_value_and_an_answer_may_quote_a_thoughts_marks(name):
    calls = [("weather", {"city": "a </think> <table>"})]
    text = "<think>Hm.</think>Cut at </think>." + reply(name, *calls)
    text = text.replace("\\u003c", "<").replace("\\u003e", ">")
    assert parsed(chat(name, "added").recite(text)) == ("Hm.", "Cut at </think>.", calls)


@pytest.mark.parametrize("name", ["function-XML", "invoke-XML", "Gemma"])
@every_tokenizer
def test_a_key_may_hold_blanks_and_marks(name, kind):
    arguments = {"dc:title": 1, "size (cm)": 2}
    own = chat(name, kind, tools=[tool(properties=dict.fromkeys(arguments, DAYS))])
    assert parsed(own.recite(reply(name, ("weather", arguments))))[2] == [("weather", arguments)]


def test_so_may_gemmas_inner_keys():
    inner = {"properties": {"first name": DAYS, "dc:a": {"type": "object"}}}
    text = "<|tool_call>call:weather{a:{first name:1,dc:a:{b/c:None}}}<tool_call|>"
    [(_, read)] = parsed(chat("Gemma", tools=[tool(properties={"a": inner})]).recite(text))[2]
    assert read == {"a": {"first name": 1, "dc:a": {"b/c": None}}}


def test_a_type_that_the_model_states_decides():
    name, either = "invoke-XML, DeepSeek's", {"a": {"type": ["string", "integer"]}}
    own, text = chat(name, tools=[tool(properties=either)]), reply(name, ("weather", {"a": 1}))
    assert own.recite(text)[2] == [("weather", '{"a": 1}')]
    assert own.recite(text.replace("false", "true"))[2] == [("weather", '{"a": "1"}')]


@pytest.mark.parametrize(
    "unit", [{"$ref": "#/$defs/unit"}, {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]}]
)
def test_a_bare_string_keeps_to_pydantics_enums(unit):
    schema = {"properties": {"unit": unit}, "$defs": {"unit": {"enum": ["c", None]}}}
    own = chat("function-XML", tools=[tool(**schema)])
    texts = [reply("function-XML", ("weather", {"unit": each})) for each in ("c", "None", "k")]
    read = [parsed(own.recite(text)) for text in texts]
    assert [each and each[2][0][1] for each in read] == [{"unit": "c"}, {"unit": None}, None]


PAIR = {"type": "object", "properties": {"city": {"type": "string"}, "days": DAYS}}


@pytest.mark.parametrize("name", ["Harmony", "function-XML"])
@pytest.mark.parametrize(
    "schema",
    [
        PAIR | {"minProperties": 1},
        {"allOf": [{"$ref": "#/components/pair"}], "components": {"pair": PAIR}},
        {"allOf": [{"properties": {key: own}} for key, own in PAIR["properties"].items()]},
        PAIR | {"anyOf": [{"required": ["city"]}, {"required": ["days"]}]},
        {"oneOf": [PAIR, {"properties": {"days": DAYS}}]},
        {
            "properties": {
                "city": {"type": "string", "required": True},
                "days": DAYS | {"minimum": -(2**63)},
            }
        },
    ],
)
def test_no_way_to_write_a_schema_fixes_the_order_or_loses_a_type(name, schema):
    own, calls = chat(name, tools=[tool(**schema)]), [("weather", {"days": 2, "city": "12"})]
    assert parsed(own.recite(reply(name, *calls)))[2] == calls
    assert own.recite(reply(name, ("weather", {"city": "x", "days": 10}))) is None


def test_a_grammar_grows_only_with_its_schema():
    deep = {}
    for _ in range(40):
        deep = {"type": ["array", "array"], "anyOf": [{}, {}], "items": deep}
    named = {f"d{n}": PAIR for n in range(60)}
    wide = {name: {"allOf": [{"$ref": f"#/$defs/{name}"}]} for name in named}
    own = json_chat("hermes", [tool(properties=wide | {"deep": deep}, **{"$defs": named})])
    assert len(own.grammar.text) < 20_000
    with pytest.raises(Invalid, match="too many ways"):
        json_chat("hermes", [tool(allOf=[{"anyOf": [{}, {}]}] * 40)])


@every_format
def test_a_call_that_was_cut_short_can_be_sent_back(name):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"ci'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Bad JSON."}
    assert (
        "Bad JSON."
        in chat(name, messages=[ASK, {"role": "assistant", "tool_calls": [call]}, result]).text
    )


def test_a_call_may_end_a_thought():
    text = "<think>Hm." + reply("function-XML", ("clock", {}))
    assert chat("function-XML").recite(text) == ("Hm.", "", [("clock", "{}")])


def test_a_thought_ends_at_its_budget():
    own = chat("function-XML", tools=None, thinking_token_budget=5)
    assert own.recite("<think>~~~~</think>a") == ("~~~~", "a", [])
    assert own.recite(f"<think>{'~' * 9}</think>a") is None


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-1e9, 1e9)
    | st.text("a\"'\\\n\0é{,\U000e0001"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a'1"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(VALUES, st.sampled_from([repr, json.dumps]), st.integers(1, 5))
def test_a_literal_becomes_the_same_value_however_it_arrives(value, spell, size):
    literal, text, out, rest = Literal(), spell(value) + ")", "", ""
    for at in range(0, len(text), size):
        own, rest = literal.take(rest + text[at : at + size])
        out += own
    assert (json.loads(out), rest, literal.is_done) == (value, ")", True)


@pytest.mark.parametrize("own", formats.THINKING, ids=lambda own: own.opener)
def test_every_kind_of_thought_is_found_and_read(own):
    opens = "".join(formats.alternatives(own.frame.opens)[:1]).replace("~", "")
    turn = f"{own.opener}{{{{ m.reasoning_content }}}}{own.closer}{own.frame.glue}{opens}"
    source = f"{{% for m in messages %}}{turn}{{{{ m.content }}}}</s>{{% endfor %}}reply:"
    read = reciting.Chat(ChatTemplate(source, {}), reciting.vocabulary("text"), messages=[ASK])
    assert read.recite(turn.replace("{{ m.reasoning_content }}", "Hm.") + "Dry.") == (
        "Hm.",
        "Dry.",
        [],
    )
