"""TGI's routes, on the scripted model."""

import json

import pytest
import requests
from huggingface_hub import InferenceClient

from tests.support.models import POISON
from tests.support.streams import events

COUNT = " two three four five six seven"


def test_generate_gives_only_the_text_unless_asked_for_more(scripted):
    reply = scripted.post("/generate", {"inputs": " one", "parameters": {}})
    assert reply.json() == {"generated_text": COUNT}
    assert (reply.headers["x-prompt-tokens"], reply.headers["x-generated-tokens"]) == ("2", "7")
    assert reply.headers["x-compute-characters"] == "4"
    assert int(reply.headers["x-total-time"]) >= int(reply.headers["x-inference-time"])


def test_details_list_every_token_and_the_prompt(scripted):
    reply = scripted.generate(" red", decoder_input_details=True, top_n_tokens=2)
    details = reply["details"]
    assert reply["generated_text"] == " green blue"  # ended by the second of the end tokens
    assert [(t["text"], t["special"]) for t in details["tokens"]] == [
        (" green", False),
        (" blue", False),
        ("<|end|>", True),
    ]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == (
        "eos_token",
        3,
        None,
    )
    assert [(t["text"], t["logprob"] is None) for t in details["prefill"]] == [
        ("<s>", True),
        (" red", False),
    ]
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert {len(top) for top in details["top_tokens"]} == {2}


def test_a_stream_numbers_its_tokens_and_ends_with_the_whole_text(scripted):
    reply = scripted.post("/generate_stream", {"inputs": " hello", "parameters": {"details": True}})
    *middle, last = stream = events(reply)
    assert [event["token"]["text"] for event in stream] == ["", "", "", "😀", " world", "</s>"]
    assert [event["index"] for event in stream] == [1, 2, 3, 4, 5, 6]
    assert all(e.keys() == {"index", "token", "generated_text", "details"} for e in stream)
    assert all(e["generated_text"] is None and e["details"] is None for e in middle)
    assert last["generated_text"] == "😀 world" == scripted.generate(" hello")["generated_text"]
    ending = {"finish_reason": "eos_token", "generated_tokens": 6, "seed": None, "input_length": 2}
    assert last["details"] == ending
    assert (reply.headers["Cache-Control"], reply.headers["x-accel-buffering"]) == (
        "no-cache",
        "no",
    )


def test_the_root_route_answers_with_a_list_that_repeats_the_prompt(scripted):
    assert scripted.post("/", {"inputs": " one"}).json() == [{"generated_text": " one" + COUNT}]
    body = {"inputs": " one", "parameters": {"return_full_text": False}, "stream": True}
    assert events(scripted.post("/", body))[-1]["generated_text"] == COUNT


@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({"stop": ["ee fo"]}, " two three fo", "stop_sequence"),
        ({"max_new_tokens": 2}, " two three", "length"),
        ({"max_new_tokens": 7}, COUNT, "length"),
        ({"max_new_tokens": 10**6}, COUNT, "eos_token"),
        ({"max_new_tokens": 9, "ignore_eos": True}, COUNT + "xx", "length"),
    ],
)
def test_each_way_of_ending(scripted, parameters, text, reason):
    reply = scripted.generate(" one", **parameters)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, reason)


def test_truncate_keeps_the_end_of_the_prompt_and_its_bos(scripted):
    reply = scripted.generate("y" * 200_000 + " red one", truncate=3, decoder_input_details=True)
    assert [token["text"] for token in reply["details"]["prefill"]] == ["<s>", " red", " one"]


def test_tokenize_gives_real_texts_and_byte_offsets(scripted):
    tokens = scripted.post("/tokenize", {"inputs": "é one"}).json()
    assert [(t["text"], t["start"], t["stop"]) for t in tokens] == [
        ("<s>", 0, 0),
        ("é", 0, 2),
        ("é", 0, 2),
        (" one", 2, 6),
    ]


def test_tokenize_ignores_the_limits_and_keeps_offsets_true_in_a_long_text(scripted):
    text = "é one two" * 40_000
    tokens, data = scripted.post("/tokenize", {"inputs": text}).json(), text.encode()
    assert len(tokens) == 1 + 4 * 40_000
    assert all(data[t["start"] : t["stop"]].decode() == t["text"] for t in tokens[1:])


def test_huggingface_hubs_client_works(scripted):
    client = InferenceClient(scripted.url, token="unused")
    assert client.text_generation(" one", return_full_text=False) == COUNT
    stream = client.text_generation(" red", stream=True, details=True)
    assert [event.token.text for event in stream] == [" green", " blue", "<|end|>"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"temperature": 0}, "temperature"),
        ({"top_p": 1.1}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"typical_p": 0}, "typical_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": "many"}, "max_new_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": list("abcde")}, "at most 4"),
        ({"stop": [""]}, "stop"),
        ({"top_n_tokens": 6}, "<= 5"),
        ({"truncate": 10**6}, "truncate"),
        ({"best_of": 2}, "best_of"),
        ({"grammar": {"type": "regex", "value": "a"}}, "grammar"),
        ({"watermark": True}, "watermark"),
        ({"adapter_id": "mine"}, "adapter_id"),
    ],
)
def test_a_bad_parameter_is_a_422_before_any_event(scripted, path, parameters, named):
    reply = scripted.post(path, {"inputs": " one", "parameters": parameters})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert reply.json()["error"].startswith("Input validation error: ")
    assert named in reply.json()["error"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("length", "message"),
    [(0, "inputs"), (500, "ask for 11 tokens or fewer"), (511, "at most 511 tokens, but has 512")],
)
def test_a_prompt_of_the_wrong_length_is_a_422(tiny, path, length, message):
    reply = tiny.post(path, {"inputs": "y" * length, "parameters": {"max_new_tokens": 12}})
    assert reply.status_code == 422
    assert message in reply.json()["error"]


def test_by_default_a_reply_may_fill_the_context(tiny):
    assert tiny.generate("y" * 500, ignore_eos=True)["details"]["generated_tokens"] == 11


NULLS = dict.fromkeys(["do_sample", "stop", "details", "watermark", "seed", "grammar", "best_of"])
BODY = json.dumps({"inputs": " one", "parameters": NULLS, "unknown": [1]}, indent=2)


@pytest.mark.parametrize(
    ("data", "content_type"),
    [
        (BODY.encode(), None),
        (BODY.encode(), "application/x-www-form-urlencoded"),
        (BODY.replace("\n", "\r\n").encode("utf-8-sig"), "application/json; charset=utf-8"),
    ],
)
def test_bodies_as_people_send_them_give_the_clean_result(scripted, data, content_type):
    reply = requests.post(scripted.url + "/generate", data, headers={"Content-Type": content_type})
    assert reply.json() == {"generated_text": COUNT}


@pytest.mark.parametrize(
    ("data", "status"),
    [
        pytest.param(b"", 400, id="empty"),
        pytest.param(b'{"inputs": "a', 400, id="cut short"),
        pytest.param(b'{"inputs": "\xe9"}', 400, id="latin-1"),
        pytest.param(b'{"inputs": "\\ud800"}', 400, id="lone surrogate"),
        pytest.param(b'{"inputs": "a", "x": ' + b"[" * 100_000, 400, id="nested"),
        pytest.param(b"[]", 422, id="not an object"),
        pytest.param(b" " * 2_000_001, 413, id="too large"),
        pytest.param(iter([b" " * 1_100_000] * 2), 413, id="too large, in chunks"),
    ],
)
def test_a_body_that_cannot_be_read_is_refused(scripted, data, status):
    reply = requests.post(scripted.url + "/generate", data)
    assert reply.status_code == status
    assert reply.json().keys() == {"error", "error_type"}


def test_non_finite_logits_are_an_error_and_never_text(scripted):
    reply = scripted.post("/generate", {"inputs": POISON})
    assert (reply.status_code, reply.json()["error_type"]) == (424, "generation")
    assert "NaN" in reply.json()["error"]
    assert events(scripted.post("/generate_stream", {"inputs": POISON})) == [reply.json()]


def test_info_has_tgis_fields(tiny, tiny_model):
    info = tiny.get("/info").json()
    expected = {
        "model_id": str(tiny_model),
        "model_sha": None,
        "model_pipeline_tag": None,
        "max_concurrent_requests": 128,
        "max_stop_sequences": 4,
        "max_input_tokens": 511,
        "max_total_tokens": 512,
        "validation_workers": 2,
        "max_client_batch_size": 4,
        "router": "text-generation-router",
    }
    assert info.items() >= expected.items()
    assert info.keys() >= {"max_best_of", "version", "sha", "docker_label"}
