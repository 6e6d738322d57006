"""OpenAI's routes, on the scripted model, mostly through OpenAI's own client."""

import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import GenerationError, HfHubHTTPError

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


def test_openais_client_reads_the_fields_of_an_error(client, scripted):
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client.completions.create(model="m", prompt="x", top_p=2)
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "validation")
    assert "top_p" in caught.value.body["message"]
    assert scripted.get("/v1/embeddings").json()["error"]["message"] == "Not Found"


def test_the_hubs_client_picks_its_exception_by_error_type(scripted):
    hub = InferenceClient(base_url=scripted.url, api_key="unused")
    poisoned = [*HELLO, {"role": "assistant", "content": models.POISON}]
    with pytest.raises(GenerationError, match="NaN"):
        list(hub.chat_completion(poisoned, stream=True))
    with pytest.raises(HfHubHTTPError, match="top_p"):
        hub.chat_completion(HELLO, top_p=2)


def test_seeded_choices_differ_and_can_be_repeated(tiny):
    def ask(**fields):
        body = {"prompt": [" one", " red"], "max_tokens": 8, "seed": 1, "ignore_eos": True}
        return tiny.post("/v1/completions", body | fields)

    def texts(**fields):
        return [choice["text"] for choice in ask(**fields).json()["choices"]]

    six = texts(n=3)
    assert (len(set(six)), texts(n=3), texts()) == (6, six, six[::3])
    assert not set(texts(n=3, seed=2)) & set(six)
    *chunks, last, _ = events(ask(n=3, stream=True, stream_options={"include_usage": True}))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert ["".join(c["text"] for c in choices if c["index"] == i) for i in range(6)] == six
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (4, 48)


def test_each_chat_choice_is_a_whole_message(client):
    with client.chat.completions.stream(model="m", messages=HELLO, n=2) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(m.role, m.content) for m in messages] == [("assistant", " south east west")] * 2


def test_logit_bias_changes_the_choice(client):
    bias = {str(tokenizers.byte_level().token_to_id("q")): 100}
    reply = client.chat.completions.create(model="m", messages=HELLO, logit_bias=bias, max_tokens=2)
    assert reply.choices[0].message.content == "qq"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_match_transformers_with_a_cached_prefix(tiny, tiny_model, max_tokens):
    ids = [*range(10 + max_tokens, 90)]
    body = {"prompt": ids, "max_tokens": max_tokens, "temperature": 0}
    usages = [tiny.post("/v1/completions", body).json()["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 64]
    assert usages[0]["completion_tokens"] == max_tokens

    body |= {"prompt": [ids], "echo": True, "logprobs": 2}
    [choice] = tiny.post("/v1/completions", body).json()["choices"]
    logprobs, expected = choice["logprobs"], models.Reference(tiny_model).logprobs(ids)
    scores = [float(expected[at, token_id]) for at, token_id in enumerate(ids[1:])]
    scores += [float(expected[-1].max())] * max_tokens
    assert logprobs["token_logprobs"] == pytest.approx([None, *scores], abs=2e-3)
    best = [top and max(top.values()) for top in logprobs["top_logprobs"][: len(ids)]]
    assert best == pytest.approx([None, *expected[:-1].max(-1).values.tolist()], abs=2e-3)
    assert choice["text"].startswith(tokenizers.byte_level().decode(ids))
    chunk, _ = events(tiny.post("/v1/completions", body | {"stream": True}))
    assert chunk["choices"] == [choice]


def test_offsets_point_at_each_token_in_the_text(client):
    options = {"echo": True, "logprobs": 0, "stop": "world peace"}
    [choice] = client.completions.create(model="m", prompt=" redé hello", **options).choices
    assert choice.text == " redé hello😀 world"
    assert choice.logprobs.text_offset == [0, 0, 4, 4, 5, 11, 11, 11, 11, 12, 18]
    assert choice.logprobs.top_logprobs[-1].keys() == {"</s>"}


def test_a_chat_with_no_tokens_only_counts_its_prompt(client):
    reply = client.chat.completions.create(model="m", messages=HELLO, max_tokens=0)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("", "length")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens > 0


def test_chat_tokenize_shows_the_prompt_that_chat_would_use(scripted):
    body = {"messages": [{"role": "user", "content": "é"}], "tools": [TOOL], "max_tokens": 0}
    reply = scripted.post("/chat_tokenize", body).json()
    text, tokens = reply["templated_text"], reply["tokenize_response"]
    assert text.startswith("<s>user: é\n\nYou have these tools")
    expected = tokenizers.byte_level().encode(text, add_special_tokens=False).ids
    assert [token["id"] for token in tokens] == expected
    assert all(text.encode()[t["start"] : t["stop"]].decode() == t["text"] for t in tokens)
    usage = scripted.post("/v1/chat/completions", body).json()["usage"]
    assert usage["prompt_tokens"] == len(tokens)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "error_type", "named"),
    [
        ({"prompt": "x", "suffix": "y"}, "suffix not supported", "suffix"),
        ({"prompt": ["a"] * 33}, "batch size exceeded", "at most 32"),
        ({"prompt": [1, [2]]}, "validation", "mixes"),
        ({"prompt": [[]]}, "validation", "no tokens"),
        ({"prompt": [99999]}, "validation", "99999"),
        ({"prompt": [5] * 140_000}, "validation", "at most 131071 tokens"),
        ({"prompt": "x", "logprobs": 21}, "validation", "<= 20"),
        ({"prompt": ["x", "y"], "n": 65}, "batch size exceeded", "at most 64"),
        ({"prompt": "x", "best_of": 2}, "validation", "best_of"),
        ({"prompt": "x", "logit_bias": {"99999": 1}}, "validation", "logit_bias"),
        ({"prompt": "x", "logit_bias": {"5": 101}}, "validation", "logit_bias"),
        ({"prompt": "x", "logit_bias": {"five": 1}}, "validation", "logit_bias"),
        ({"prompt": "x", "grammar": {"type": "regex", "value": "(a"}}, "validation", "grammar"),
        ({"prompt": "x", "temperature": -1}, "validation", "temperature"),
        ({"prompt": "y" * 140_000}, "validation", "at most 131071 tokens"),
        ({"messages": []}, "validation", "messages"),
        ({"messages": IMAGE}, "validation", "image_url"),
        ({"messages": [{"role": "user"}]}, "validation", "content"),
        ({"messages": [{"role": "pirate", "content": "arr"}]}, "template_error", "no pirates"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "validation", "tools"),
        ({"messages": HELLO, "tools": [TOOL, TOOL]}, "tool_error", "two tools"),
        ({"messages": HELLO, "tools": [{"function": {"name": 'a"'}}]}, "tool_error", "letters"),
        ({"messages": HELLO, "tools": [TOOL], "tool_choice": "g"}, "tool_error", "'g'"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_error", "no `tools`"),
        ({"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "validation", "result"),
        ({"prompt": "x", "logit_bias": {"-1": 1}}, "validation", "logit_bias"),
        ({"messages": HELLO, "functions": [TOOL["function"]]}, "validation", "functions"),
        ({"messages": HELLO, "chat_template_kwargs": {"messages": []}}, "validation", "messages"),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "validation", "schema"),
        (
            {"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2},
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
    assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": "x", "top_p": 2}, " field=top_p"),
        ({"prompt": "x", "stop": ["a"] * 65}, " field=stop"),
        ({"prompt": "x", "adapter_id": "a `secret` at `$.secret`"}, ""),
    ],
)
def test_the_log_of_a_422_names_the_field_and_no_text_of_the_callers(scripted, body, field):
    name = scripted.post("/v1/completions", body).headers["x-request-id"]
    assert (
        scripted.wait_for_log(f"request_id={name} status=422 total_s=\\S+(.*) error=validation\n")[
            1
        ]
        == field
    )
