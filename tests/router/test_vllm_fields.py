"""vLLM's fields on /v1: each works, is refused, or cannot change the reply."""

import json
from typing import get_type_hints

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from shardline_router.api.anthropic.body import MessagesBody
from shardline_router.api.openai import ChatBody, CompletionBody
from shardline_router.api.openai.responses_body import ResponsesBody
from tests.support import models, tokenizers
from tests.support.processes import Http
from tests.support.streams import events

ASK = [{"role": "user", "content": "Rain?"}]
IDS = {
    word: tokenizers.byte_level().encode(word, add_special_tokens=False).ids[0]
    for word in (" two", " three", "x", "y")
}


def complete(server, prompt=" one", **fields):
    reply = server.post(
        "/v1/completions", {"prompt": prompt, "temperature": 0, "max_tokens": 9} | fields
    )
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


@pytest.mark.clients  # their next release may add one
@pytest.mark.parametrize(
    ("params", "body"),
    [
        (ChatParams, ChatBody),
        (CompletionCreateParamsBase, CompletionBody),
        (ResponseCreateParamsBase, ResponsesBody),
        (MessageCreateParamsBase, MessagesBody),
    ],
)
def test_every_field_of_the_makers_own_request_types_is_accounted_for(params, body):
    assert not get_type_hints(params).keys() - {
        "betas",  # a header
        *body.__struct_fields__,
        *body.REFUSED,
        *body.HARMLESS,
    }


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_token_ids": [IDS[" three"]]}, " two"),
        ({"stop_token_ids": [IDS[" three"]], "ignore_eos": True}, " two"),
        ({"stop_token_ids": [IDS[" three"]], "include_stop_str_in_output": True}, " two three"),
        ({"stop": "thr", "include_stop_str_in_output": True}, " two thr"),
        ({"stop": "t", "min_tokens": 2, "max_tokens": 4}, " two three four five"),
        ({"stop_token_ids": [IDS["x"]], "guided_regex": "ab"}, "ab"),
        ({"allowed_token_ids": [IDS["y"], IDS[" two"]], "max_tokens": 1}, " two"),
        ({"allowed_token_ids": [IDS["y"]], "max_tokens": 2}, "yy"),
        ({"guided_choice": ["a.b"]}, "a.b"),
        ({"structured_outputs": {"choice": ["(é)"]}}, "(é)"),
        ({"guided_regex": "q{3}"}, "qqq"),
        ({"guided_json": {"const": 7}}, "7"),
        ({"structured_outputs": {"json": '{"const": 7}'}}, "7"),
        ({"guided_grammar": 'root ::= "a" b\nb ::= "c"'}, "ac"),
        ({"structured_outputs": {"grammar": 'start: "a" "c"'}}, "ac"),
        ({"temperature": 30, "min_p": 0.99, "max_tokens": 3, "top_k": -1}, " two three four"),
        ({"top_k": 0, "max_tokens": 1, "use_beam_search": False, "length_penalty": 1.0}, " two"),
        (
            {"prompt": " red", "skip_special_tokens": False, "ignore_eos": True, "max_tokens": 3},
            " green blue<|end|>",
        ),
        ({"stop": [*"ABCDE"], "logprobs": 20, "prompt": [" one"] * 8, "max_tokens": 1}, " two"),
    ],
    ids=str,
)
def test_a_field_has_its_effect(scripted, fields, text):
    assert complete(scripted, **fields)["text"] == text


def test_bad_words_are_never_completed_and_min_tokens_holds_off_the_end(scripted):
    assert " three" not in complete(scripted, bad_words=["three"])["text"]
    assert complete(scripted, bad_words=["three four"])["text"].startswith(" two three")
    assert " four" not in complete(scripted, bad_words=["three four"])["text"]
    assert complete(scripted, bad_words=["one two"])["text"].startswith(
        " two"
    )  # half is the prompt's
    assert complete(scripted, " six")["finish_reason"] == "stop"
    assert len(complete(scripted, " six", min_tokens=5, return_token_ids=True)["token_ids"]) > 5


def test_ids_and_prompt_logprobs_come_back(tiny):
    own = complete(tiny, "The fox", return_token_ids=True, prompt_logprobs=2, logprobs=1)
    echoed = complete(tiny, "The fox", echo=True, logprobs=0)["logprobs"]["token_logprobs"]
    ids, (first, *scored) = own["prompt_token_ids"], own["prompt_logprobs"]
    assert first is None
    assert [s[str(i)]["logprob"] for s, i in zip(scored, ids[1:], strict=True)] == echoed[
        1 : len(ids)
    ]
    assert all({1, 2} <= {each["rank"] for each in s.values()} for s in scored)
    assert len(own["logprobs"]["tokens"]) == len(own["token_ids"])
    assert all(len(top) == 1 for top in own["logprobs"]["top_logprobs"])
    assert tiny.post("/detokenize", {"tokens": ids}).json() == {"prompt": "<s>The fox"}
    cut = complete(tiny, ids, truncate_prompt_tokens=1, return_token_ids=True)
    assert cut["prompt_token_ids"] == ids[-1:]
    assert (
        complete(tiny, "The fox", add_special_tokens=False, return_token_ids=True)[
            "prompt_token_ids"
        ]
        == ids[1:]
    )

    body = {"messages": ASK, "temperature": 0, "max_tokens": 3, "return_token_ids": True}
    whole = tiny.post("/v1/chat/completions", body | {"prompt_logprobs": 0}).json()
    assert (
        len(whole["prompt_logprobs"])
        == len(whole["prompt_token_ids"])
        == whole["usage"]["prompt_tokens"]
    )
    *chunks, _ = events(tiny.post("/v1/chat/completions", body | {"stream": True}))
    assert [c.get("prompt_token_ids") for c in chunks] == [whole["prompt_token_ids"], None, None]
    assert [i for c in chunks for i in c["choices"][0]["token_ids"]] == whole["choices"][0][
        "token_ids"
    ]


def test_a_prompt_that_is_too_long_says_so_in_known_words_or_is_truncated(tiny):
    body = {"messages": [{"role": "user", "content": "1" * 2000}], "max_tokens": 12}
    error = tiny.post("/v1/chat/completions", body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 511 tokens" in error["message"]
    reply = tiny.post("/v1/chat/completions", body | {"truncate_prompt_tokens": -1})
    assert reply.json()["usage"]["prompt_tokens"] == 500


def test_a_cached_prefix_is_shared_only_within_one_salt(tiny):
    def cached(salt):
        body = {"prompt": [*range(50, 150)], "max_tokens": 1, "cache_salt": salt}
        return (
            tiny.post("/v1/completions", body).json()["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]
            > 0
        )

    assert [*map(cached, ["a", "b", None, "a"])] == [False, False, False, True]


def test_the_last_message_is_continued_or_closed_as_asked(tiny):
    def text(messages, **fields):
        return tiny.post("/chat_tokenize", {"messages": messages} | fields).json()["templated_text"]

    begun = [*ASK, {"role": "assistant", "content": "It"}]
    assert (
        text(begun)
        == text(begun, continue_final_message=True, add_generation_prompt=False)
        == text(ASK).removesuffix("north") + "It"
    )
    closed = text(begun, add_generation_prompt=False)
    assert closed.startswith(text(begun) + "<|end|>")
    assert text(begun, add_generation_prompt=True) == closed + text(ASK).removeprefix(
        text(ASK, add_generation_prompt=False)
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"use_beam_search": True}, "`use_beam_search`"),
        ({"chat_template": "x"}, "`chat_template`"),
        ({"modalities": ["text", "audio"]}, "`modalities`"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "`structural_tag`"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one format"),
        ({"guided_grammar": "root ::= ("}, "grammar"),
        ({"adapter_id": "none"}, "no adapter 'none'"),
        ({"allowed_token_ids": [10**6]}, "`allowed_token_ids` has the id"),
        ({"allowed_token_ids": [IDS["y"]], "guided_regex": "a"}, "leave no token"),
        ({"min_tokens": 9, "max_tokens": 8}, "`min_tokens`"),
        ({"prompt_logprobs": 1, "stream": True}, "`prompt_logprobs`"),
        ({"continue_final_message": True}, "`continue_final_message`"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_name(tiny, fields, named):
    reply = tiny.post("/v1/chat/completions", {"messages": ASK} | fields)
    assert (reply.status_code, named in reply.json()["error"]["message"]) == (422, True)


def test_an_unknown_field_is_logged_once_as_text(tiny):
    for _ in range(2):
        complete(tiny, **{"novel\nty": 1, "user": "me"})
    assert tiny.log.count("unknown field 'novel\\nty'") == 1
    assert "unknown field 'user'" not in tiny.log


def test_one_model_is_shown_by_its_id(tiny):
    [card] = tiny.get("/v1/models").json()["data"]
    assert tiny.get(f"/v1/models/{card['id']}").json() == card
    assert tiny.get("/v1/models/other").json()["error"]["code"] == "model_not_found"


@pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_base_model_tuned_on_chat_has_its_defaults_and_ends_its_turn(tmp_path, is_on):
    models.save_scripted(tmp_path, tokenizers.byte_level())
    defaults = {"eos_token_id": tokenizers.EOS, "temperature": 900.0, "top_k": 0, "top_p": 7}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    with Http("serve", "--model-id", tmp_path, f"--sampling-defaults={is_on}") as server:
        reply = complete(server.ready(), temperature=None, seed=0, max_tokens=3)
        assert (reply["text"] == " two three four") != is_on
        assert ("sampling defaults to {'temperature': 900.0}" in server.log) == is_on
        assert "top_p is no default" in server.log
        assert server.generate(" one", max_new_tokens=2)["generated_text"] == " two three"
        messages = [*ASK, {"role": "assistant", "content": " red"}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 9}
        [choice] = server.post("/v1/chat/completions", body).json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (" green blue", "stop")
