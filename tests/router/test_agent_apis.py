"""The Responses and Messages APIs, through their makers' libraries and a running server."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support.chats import CITY, THINK, serve_agent

ASK = [{"role": "user", "content": "Rain?"}]
ZURICH, ANSWER = {"city": "Zürich"}, " north south east west"
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}
GREEDY = {"temperature": 0}
THINKING = {"extra_body": GREEDY | {"chat_template_kwargs": THINK}}


class City(pydantic.BaseModel):
    city: Literal["Zürich"]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    flags = "--api-key", "sesame", "--max-total-tokens", 1024
    with serve_agent(tmp_path_factory.mktemp("agent"), *flags) as server:
        yield server


@pytest.fixture
def client(agent):
    return openai.OpenAI(base_url=f"{agent.url}/v1", api_key="sesame", max_retries=0)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def respond(**fields):
        fields = {"model": "m", "input": "Rain?", "extra_body": GREEDY} | fields
        if request.param == "whole":
            reply = client.responses.parse(**fields)
            openai.types.responses.Response.model_validate(reply.to_dict(warnings=False))
            return reply
        kinds = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        raw = {key: value for key, value in fields.items() if key != "text_format"}
        events = [
            kinds.validate_python(e.to_dict()) for e in client.responses.create(**raw, stream=True)
        ]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        for index, item in enumerate(events[-1].response.output):
            deltas = (e.delta for e in events if hasattr(e, "delta") and e.output_index == index)
            assert "".join(deltas) == (getattr(item, "arguments", "") or item.content[0].text)
        if events[-1].type == "response.incomplete":
            return events[-1].response
        with client.responses.stream(**fields) as stream:
            return stream.get_final_response()

    return respond


def test_responses_calls_a_tool_and_reads_its_result(respond):
    [call] = respond(tools=[FUNCTION], instructions="Be brief.").output
    assert (call.type, call.name, json.loads(call.arguments)) == (
        "function_call",
        "weather",
        ZURICH,
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": " red"}
    sent = {key: getattr(call, key) for key in ("type", "name", "arguments", "call_id")}
    reply = respond(tools=[FUNCTION], input=[*ASK, sent, result])
    assert (reply.output_text, reply.status, reply.usage.output_tokens) == (
        " green blue",
        "completed",
        3,
    )


def test_responses_reasons_and_then_fills_a_format(respond):
    thought, message = (reply := respond(**THINKING)).output
    assert (thought.content[0].text, message.content[0].text) == ("brown", ANSWER)
    assert reply.usage.output_tokens_details.reasoning_tokens == 3
    assert reply.usage.total_tokens == reply.usage.input_tokens + reply.usage.output_tokens
    assert respond(**THINKING, text_format=City).output_parsed == City(**ZURICH)


def test_responses_says_when_it_is_incomplete(respond):
    reply = respond(max_output_tokens=2)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.output_text, reply.output[0].status) == (" south east", "incomplete")


IMAGE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` is not supported"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' are not supported"),
        ({"background": True}, "`background`"),
        ({"extra_body": {"guided_regex": "a"}}, "`guided_regex`"),
        ({"truncation": "auto"}, "`truncation`"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "'item_reference'"),
        ({"input": IMAGE}, "'input_image'"),
        ({"input": "1" * 2000}, "maximum context length"),
    ],
)
def test_responses_refuses_by_name(client, fields, named):
    with pytest.raises(openai.UnprocessableEntityError, match=named):
        client.responses.create(**{"model": "m", "input": "Rain?"} | fields)


@pytest.fixture
def messages(agent):
    return anthropic.Anthropic(base_url=agent.url, api_key="sesame", max_retries=0).messages


@pytest.fixture(params=["whole", "streamed"])
def message(request, messages):
    def message(**fields):
        fields = {"model": "m", "max_tokens": 99, "messages": ASK, "extra_body": GREEDY} | fields
        if request.param == "whole":
            return anthropic.types.Message.model_validate(messages.create(**fields).to_dict())
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    return message


def test_messages_calls_a_tool_and_reads_its_result(message, messages):
    fields = {"tools": [TOOL], "system": [{"type": "text", "text": "Be brief."}]}
    [call] = (reply := message(**fields)).content
    assert (reply.stop_reason, call.name, call.input) == ("tool_use", "weather", ZURICH)
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": " red"}],
    }
    turns = [*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    reply = message(**fields, messages=turns)
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", " green blue")
    count = messages.count_tokens(model="m", messages=turns, **fields).input_tokens
    assert reply.usage.cache_read_input_tokens > 0
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == count
    assert reply.usage.output_tokens == 3


def test_messages_thinks_and_then_fills_a_format(message):
    thought, text = message(**THINKING, thinking={"type": "enabled", "budget_tokens": 50}).content
    assert (thought.thinking, text.text) == ("brown", ANSWER)
    shape = {"format": {"type": "json_schema", "schema": CITY}}
    assert json.loads(message(**THINKING, output_config=shape).content[1].text) == ZURICH


def test_messages_says_why_it_stopped_and_a_stop_in_a_thought_is_none(message):
    reply = message(**THINKING, stop_sequences=["row", "h ea"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "h ea")
    assert (reply.content[0].thinking, reply.content[1].text) == ("brown", " north sout")
    assert reply.usage.output_tokens == 6
    assert message(max_tokens=1).stop_reason == "max_tokens"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"messages": [{"role": "user", "content": "1" * 2000}]},
            r"prompt is too long: \d+ tokens > 1023",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "'image'"),
        ({"tool_choice": {"type": "tool", "name": "x"}, "tools": [TOOL]}, "names 'x'"),
    ],
)
def test_messages_refuses_in_its_own_shape(message, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        message(**fields)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_a_thread_is_refused_in_the_way_that_makes_its_client_send_all(messages):
    with pytest.raises(anthropic.BadRequestError, match="thread_unsupported_request"):
        messages.create(
            model="m", max_tokens=1, messages=ASK, extra_body={"thread": {"type": "create"}}
        )


def test_count_tokens_takes_a_prompt_that_is_too_long(messages):
    turns = [{"role": "user", "content": "1" * 2000}]
    assert messages.count_tokens(model="m", messages=turns).input_tokens > 2000


def test_a_wrong_x_api_key_is_refused(agent):
    own = anthropic.Anthropic(base_url=agent.url, api_key="barley", max_retries=0)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        own.messages.create(model="m", max_tokens=1, messages=ASK)


def test_a_chats_stop_applies_to_its_content_alone_and_frees_the_shard(agent, client):
    ask = {"model": "m", "messages": ASK, **THINKING}
    [choice] = client.chat.completions.create(**ask, stop=["brown", "east"]).choices
    assert (choice.message.reasoning, choice.message.content) == ("brown", " north south ")
    assert choice.finish_reason == "stop"
    own = client.with_options(default_headers={"User-Agent": "mine"}).chat.completions
    with own.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.role == "assistant"
    assert 'tgi_request_failure{err="dropped"} 0' in agent.get("/metrics").text


def test_a_pattern_that_does_not_compile_leaves_the_tools_usable(respond):
    odd = {"properties": {"a": {"type": "string", "pattern": "^{.*}$"}, "b": {"type": "int"}}}
    offered = [FUNCTION, {"type": "function", "name": "zoo", "parameters": odd}]
    choice = {"type": "function", "name": "zoo"}
    assert respond(tools=offered, tool_choice=choice, max_output_tokens=60).output[0].name == "zoo"


def test_no_effort_means_no_thought_though_the_template_has_no_switch(respond):
    assert [item.type for item in respond(**THINKING, reasoning={"effort": "none"}).output] == [
        "message"
    ]


def test_the_format_is_in_the_log_and_on_info(agent):
    assert "tool calls: in the Hermes format" in agent.log
    assert {
        "topic": "reasoning",
        "value": "between <think> and </think>",
        "source": "the chat template",
    } in agent.get("/info").json()["decisions"]
