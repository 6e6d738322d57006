"""TGI's routes, on the scripted model."""

import json
from dataclasses import asdict
from statistics import fmean

import pytest

from shardline_router.api.http import PIPELINE
from shardline_router.api.tgi_bodies import GenerateParameters
from shardline_shard.checkpoint.model_config import text_config
from shardline_shard.checkpoint.record import Record
from tests.support.apps import app_for, serving, until
from tests.support.models import POISON
from tests.support.processes import wait_until
from tests.support.streams import ENDLESS, events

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
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": [""]}, "stop"),
        ({"top_n_tokens": 21}, "<= 20"),
        ({"truncate": 10**6}, "truncate"),
        ({"best_of": 2}, "best_of"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "best_of"),
        ({"best_of": 2**31, "do_sample": True}, "best_of"),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
        ({"grammar": {"type": "json"}}, "schema"),
        ({"watermark": True}, "watermark"),
        ({"adapter_id": "mine"}, "no adapter 'mine'"),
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


async def test_best_of_gives_the_likeliest_candidate_and_lists_the_rest(scripted_shard):
    shared = {"temperature": 4, "max_new_tokens": 8, "details": True, "return_full_text": True}
    async with serving(app_for(scripted_shard, max_best_of=6)) as client:

        async def generate(**own):
            reply = await client.post("/generate", json={"inputs": "a", "parameters": shared | own})
            content = await reply.json()
            return content["details"] | {"generated_text": content["generated_text"]}

        best = await generate(best_of=6)
        candidates = [best, *best.pop("best_of_sequences")]
        assert len({each["seed"] for each in candidates}) == 6
        means = [fmean(token["logprob"] for token in each["tokens"]) for each in candidates]
        assert means == sorted(means, reverse=True)
        assert [await generate(seed=each["seed"]) for each in candidates] == candidates
        assert (await (await client.get("/info")).json())["max_best_of"] == 6


async def test_each_candidate_takes_a_place(scripted_shard):
    body = {"inputs": " one", "parameters": {"best_of": 2, "do_sample": True}}
    async with serving(app_for(scripted_shard, max_concurrent_requests=2)) as client:
        assert (await client.post("/generate", json=body)).status == 200
        async with client.post("/generate_stream", json=ENDLESS):
            assert (await client.post("/generate", json=body)).status == 429


async def test_renewing_the_stream_of_decodes_loses_nothing(scripted_shard, monkeypatch):
    monkeypatch.setattr("shardline_router.shards.decoding.STREAM_USE_S", 0)
    body = {"inputs": "x", "parameters": {"max_new_tokens": 300}}
    async with serving(app := app_for(scripted_shard)) as client:
        reply = await client.post("/generate", json=body)
        assert await reply.json() == {"generated_text": "x" * 300}
        assert not any(count.value for count in app[PIPELINE].metrics.resumes.values())


async def test_a_router_that_stops_leaves_no_request_on_its_shard(scripted_shard):
    async with serving(app_for(scripted_shard)) as client:
        await client.post("/generate_stream", json=ENDLESS)
        await until(lambda: scripted_shard.describe().status.num_requests)
    wait_until(lambda: not scripted_shard.describe().status.num_requests)


@pytest.mark.parametrize(
    "own", [{"best_of": 2, "do_sample": True}, {"decoder_input_details": True}]
)
def test_what_only_a_whole_reply_can_hold_is_refused_on_a_stream(scripted, own):
    reply = scripted.post("/generate_stream", {"inputs": " one", "parameters": own})
    assert reply.status_code == 422
    assert "on a stream" in reply.json()["error"]


SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "regex", "value": r'\{"a": 1\}'},
        {"type": "json", "value": SCHEMA},
        {"type": "json_object", "value": json.dumps(SCHEMA)},
        {"type": "json_schema", "value": {"name": "one", "schema": SCHEMA}},
    ],
)
def test_a_grammar_in_each_of_tgis_spellings_shapes_the_text(scripted, grammar):
    reply = scripted.generate(" one", grammar=grammar, max_new_tokens=300, top_n_tokens=5)
    assert json.loads(reply["generated_text"]) == {"a": 1}
    assert all(t["logprob"] is not None for top in reply["details"]["top_tokens"] for t in top)


def test_adapter_id_names_the_adapter_and_an_empty_one_means_none():
    ids = ("mine", "", None)
    assert [GenerateParameters(adapter_id=i).translate().adapter for i in ids] == ["mine", "", ""]


async def test_image_markdown_is_text_unless_the_checkpoint_was_made_for_images(scripted_shard):
    app, record = app_for(scripted_shard), Record()
    async with serving(app) as client:

        async def answer(text):
            reply = await client.post("/generate", json={"inputs": text, "parameters": {}})
            return await reply.json()

        for link in ("https://a.example/cat.png", "data:image/png;base64,AAAA"):
            assert await answer(f"![]({link}) one") == {"generated_text": COUNT}
        text_config({"model_type": "gemma3"}, "config.json", record)
        app[PIPELINE].model().decisions.extend(map(asdict, record))
        for link in ("https://a.example/cat.png", "data:image/png;base64,AAAA"):
            assert "holds an image" in (await answer(f"![]({link}) one"))["error"]
        assert await answer("![a cat](cat.png) one") == {"generated_text": COUNT}


async def test_compute_type_is_the_device_unless_it_is_set(scripted, scripted_shard):
    body = {"inputs": " red", "parameters": {}}
    assert scripted.post("/generate", body).headers["x-compute-type"] == "cpu"
    async with serving(app_for(scripted_shard, compute_type="4-nvidia-l4")) as client:
        for path in ("/generate", "/generate_stream"):
            assert (await client.post(path, json=body)).headers["x-compute-type"] == "4-nvidia-l4"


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
        "max_concurrent_requests": 2048,
        "max_best_of": 2,
        "max_stop_sequences": 64,
        "max_input_tokens": 511,
        "max_total_tokens": 512,
        "validation_workers": 2,
        "max_client_batch_size": 32,
        "router": "text-generation-router",
    }
    assert info.items() >= expected.items()
    assert info.keys() >= {"version", "sha", "docker_label"}
