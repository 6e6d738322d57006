"""Tools, reasoning and structured output, through real clients and a running server."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

from tests.support.chats import CITY, CLOCK, THINK, WEATHER, serve_agent
from tests.support.streams import events

ASK = [{"role": "user", "content": "Rain?"}]
GREEDY = {"model": "m", "messages": ASK, "temperature": 0}
ZURICH = {"city": "Zürich"}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent")) as server:
        yield server


def chat_of(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    return client.chat.completions


def test_a_call_is_made_and_its_result_is_read(agent):
    chat = chat_of(agent)
    [choice] = chat.create(**GREEDY, tools=[WEATHER]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ZURICH)

    with chat.stream(**GREEDY, tools=[openai.pydantic_function_tool(City)]) as stream:
        [streamed] = stream.get_final_completion().choices
    [again] = streamed.message.tool_calls
    assert (streamed.finish_reason, again.function.parsed_arguments) == (
        "tool_calls",
        City(**ZURICH),
    )
    assert len(again.id) == len(call.id)
    assert again.id != call.id

    result = {"role": "tool", "tool_call_id": call.id, "content": " red"}
    messages = [*ASK, choice.message, result]
    [answer] = chat.create(model="m", messages=messages, tools=[WEATHER]).choices
    assert (answer.message.content, answer.finish_reason) == (" green blue", "stop")


class City(pydantic.BaseModel):
    city: Literal["Zürich"]


def test_a_template_named_tool_use_is_used_for_tools_alone(agent):
    def text(**fields):
        return agent.post("/chat_tokenize", GREEDY | fields).json()["templated_text"]

    assert text() == "user: Rain?<|end|>assistant: north"
    assert text(tools=[WEATHER]) == f"Tools: {json.dumps([WEATHER], ensure_ascii=False)}" + (
        "user: Rain?<|end|>assistant: dog"
    )


def test_a_call_that_is_cut_short_ends_with_length(agent):
    chat = chat_of(agent)
    whole = chat.create(**GREEDY, tools=[WEATHER], logprobs=True).choices[0]
    length = [each.token for each in whole.logprobs.content].index("Z") + 1
    [cut] = chat.create(**GREEDY, tools=[WEATHER], max_tokens=length).choices
    [call] = cut.message.tool_calls
    assert (cut.finish_reason, call.function.arguments) == ("length", '{"city":"Z')


@pytest.mark.parametrize("server", ["agent", "scripted"], ids=["own format", "no format"])
def test_the_hubs_client_streams_the_arguments_of_a_named_tool(request, server):
    hub = InferenceClient(base_url=request.getfixturevalue(server).url, api_key="unused")
    options = {"tools": [CLOCK, WEATHER], "tool_choice": "weather", "temperature": 0}
    *choices, last = [c.choices[0] for c in hub.chat_completion(ASK, stream=True, **options)]
    parts = [choice.delta.tool_calls[0].function for choice in choices]
    [call] = hub.chat_completion(ASK, **options).choices[0].message.tool_calls
    assert (parts[0].name, len(parts) > 3, last.finish_reason) == ("weather", True, "tool_calls")
    assert "".join(part.arguments for part in parts) == call.function.arguments
    assert json.loads(call.function.arguments) == ZURICH


def test_reasoning_comes_apart_from_content(agent):
    body = GREEDY | {"chat_template_kwargs": THINK}
    message = agent.post("/v1/chat/completions", body).json()["choices"][0]["message"]
    expected = {"reasoning": "brown", "reasoning_content": "brown"}
    expected["content"] = " north south east west"
    assert message == {"role": "assistant"} | expected
    *chunks, _ = events(agent.post("/v1/chat/completions", body | {"stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert {key: "".join(delta.get(key, "") for delta in deltas) for key in expected} == expected


def test_a_pydantic_model_is_filled_after_the_reasoning(agent):
    extra = {"chat_template_kwargs": THINK}
    [choice] = chat_of(agent).parse(**GREEDY, response_format=City, extra_body=extra).choices
    assert (choice.message.reasoning_content, choice.message.parsed) == ("brown", City(**ZURICH))


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
        {"type": "json_schema", "value": {"name": "city", "schema": CITY}},
        {"type": "json", "value": CITY},
        {"type": "json_object", "value": json.dumps(CITY)},
        {"type": "regex", "value": r'\{"city": "Z(ü)rich"\}'},
    ],
)
def test_every_spelling_of_a_format_shapes_a_random_models_reply(tiny, response_format):
    body = {"messages": ASK, "seed": 0, "response_format": response_format}
    [choice] = tiny.post("/v1/chat/completions", body).json()["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == (ZURICH, "stop")


def test_json_object_gives_an_object_with_no_schema(scripted):
    hub = InferenceClient(base_url=scripted.url, api_key="unused")
    reply = hub.chat_completion(ASK, response_format={"type": "json_object"}, max_tokens=1, seed=0)
    assert reply.choices[0].message.content == "{"
