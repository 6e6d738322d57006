"""OpenAI's routes, on the scripted model, mostly through OpenAI's own client."""

import openai
import pytest

from tests.support import models, tokenizers
from tests.support.processes import Http
from tests.support.streams import events

COUNT = " two three four five six seven"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def client(scripted):
    return openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0)


def streamed_texts(client, prompt, **options):
    chunks = list(client.completions.create(model="m", prompt=prompt, stream=True, **options))
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    return [chunk.choices[0].text for chunk in chunks], chunks[-1].choices[0].finish_reason


def test_models_lists_the_served_model(client, scripted_model):
    assert [model.id for model in client.models.list()] == [str(scripted_model)]


def test_choices_keep_the_order_of_their_prompts(client):
    reply = client.completions.create(model="m", prompt=["x", " red"], max_tokens=9)
    choices = [(c.index, c.text, c.finish_reason) for c in reply.choices]
    assert choices == [(0, "x" * 9, "length"), (1, " green blue", "stop")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        4,
        12,
        16,
    )


def test_a_character_over_several_tokens_is_sent_whole(client):
    assert streamed_texts(client, " hello") == (["", "", "", "😀", " world", ""], "stop")


def test_no_part_of_a_stop_string_is_sent(client):
    assert streamed_texts(client, " one", stop="ee four fi") == ([" two", " thr", "", ""], "stop")
    reply = client.completions.create(model="m", prompt=" one", stop=["ee four fi"])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" two thr", "stop")


@pytest.mark.parametrize(
    ("options", "texts", "reason"),
    [
        ({"stop": "reen blur"}, [" g", "reen blue", ""], "stop"),
        ({"stop": "blue sky"}, [" green", " ", "blue"], "stop"),
        ({"stop": "blue sky", "max_tokens": 2}, [" green", " blue"], "length"),
    ],
)
def test_a_possible_stop_waits_and_is_released(client, options, texts, reason):
    assert streamed_texts(client, " red", **options) == (texts, reason)


def test_sentencepiece_spaces_survive_from_the_first_token(tmp_path):
    models.save_scripted(tmp_path, tokenizers.sentencepiece())
    with Http("serve", "--model-id", tmp_path) as server:
        client = openai.OpenAI(base_url=f"{server.ready().url}/v1", api_key="unused")
        assert "".join(streamed_texts(client, "one")[0]) == COUNT
        assert "".join(streamed_texts(client, "hello")[0]) == "😀 world"
        assert server.post("/", {"inputs": "one"}).json() == [{"generated_text": "one" + COUNT}]


def test_chat_uses_the_template_with_one_bos(client):
    reply = client.chat.completions.create(
        model="mine", messages=HELLO, logprobs=True, top_logprobs=2
    )
    [choice] = reply.choices
    assert (reply.model, reply.object, choice.finish_reason) == ("mine", "chat.completion", "stop")
    assert (choice.message.role, choice.message.content) == ("assistant", " south east west")
    assert [t.token for t in choice.logprobs.content] == [" south", " east", " west", "</s>"]
    assert all(t.top_logprobs[0].token == t.token for t in choice.logprobs.content)
    prompt = "<s>user: hello<|end|>assistant: north"
    assert reply.usage.prompt_tokens == len(
        tokenizers.byte_level().encode(prompt, add_special_tokens=False)
    )


def test_a_final_assistant_message_is_continued(client):
    parts = [{"type": "text", "text": " one"}, {"type": "text", "text": " two"}]
    messages = [*HELLO, {"role": "assistant", "content": parts}]
    reply = client.chat.completions.create(model="m", messages=messages, max_completion_tokens=2)
    assert reply.choices[0].message.content == " three four"


def test_a_chat_stream_ends_with_usage_and_done(scripted, scripted_model):
    body = {
        "model": "tgi",
        "messages": HELLO,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    *chunks, usage, done = events(scripted.post("/v1/chat/completions", body))
    assert [c["choices"][0]["delta"] for c in chunks] == [
        {"role": "assistant", "content": text} for text in (" south", " east", " west", "")
    ]
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None, None, None, "stop"]
    assert {(c["object"], c["model"], c["usage"]) for c in chunks} == {
        ("chat.completion.chunk", str(scripted_model), None)
    }
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 4, "[DONE]")
    again = events(scripted.post("/v1/chat/completions", body))
    assert {c["id"] for c in chunks} == {usage["id"]} != {again[0]["id"]}


def test_openais_stream_helper_gathers_a_whole_message(client):
    with client.chat.completions.stream(model="m", messages=HELLO) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", " south east west")


def test_completions_take_the_newer_name_for_the_length(scripted):
    reply = scripted.post("/v1/completions", {"prompt": "x", "max_completion_tokens": 3})
    assert reply.json()["choices"][0]["text"] == "xxx"


def test_an_error_midway_is_an_event_before_done(scripted, client):
    error, done = events(
        scripted.post("/v1/completions", {"prompt": models.POISON, "stream": True})
    )
    assert (error["error"]["http_status_code"], done) == (424, "[DONE]")
    with pytest.raises(openai.APIError, match="NaN"):
        streamed_texts(client, models.POISON)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "error_type", "named"),
    [
        ({"prompt": "x", "suffix": "y"}, "suffix not supported", "suffix"),
        ({"prompt": list("abcde")}, "batch size exceeded", "at most 4"),
        ({"prompt": [1, 2]}, "validation", "prompt"),
        ({"prompt": "x", "echo": True}, "validation", "echo"),
        ({"prompt": "x", "logprobs": 0}, "validation", "logprobs"),
        ({"prompt": "x", "n": 2}, "validation", "`n`"),
        ({"prompt": "x", "temperature": -1}, "validation", "temperature"),
        ({"prompt": "y" * 140_000}, "validation", "at most 131071 tokens"),
        ({"messages": []}, "validation", "messages"),
        ({"messages": IMAGE}, "validation", "image_url"),
        ({"messages": [{"role": "user"}]}, "validation", "content"),
        ({"messages": [{"role": "pirate", "content": "arr"}]}, "template_error", "no pirates"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "validation", "tools"),
        ({"messages": HELLO, "logit_bias": {"5": 1}}, "validation", "logit_bias"),
        ({"messages": HELLO, "response_format": {"type": "json_object"}}, "validation", "format"),
        (
            {"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 1},
            "validation",
            "not both",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_a_422_before_any_event(scripted, stream, body, error_type, named):
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    reply = scripted.post(path, body | {"stream": stream})
    assert (reply.status_code, reply.json()["error_type"]) == (422, error_type)
    assert named in reply.json()["error"]
