"""huggingface_hub's InferenceClient, on TGI's routes."""

import json

import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient, errors

from tests.support.apps import app_for, serving
from tests.support.models import POISON
from tests.support.streams import ENDLESS


@pytest.fixture
def client(scripted):
    return InferenceClient(scripted.url, token="unused")


def test_text_comes_whole_or_streamed_and_with_or_without_details(client):
    assert client.text_generation(" red") == " red green blue"  # it leaves the default to us
    assert client.text_generation(" red", return_full_text=False) == " green blue"
    assert "".join(client.text_generation(" red", stream=True)) == " green blue<|end|>"

    whole = client.text_generation(" red", details=True, decoder_input_details=True, top_n_tokens=2)
    assert [token.text for token in whole.details.prefill] == ["<s>", " red"]
    assert [top[0]["text"] for top in whole.details.top_tokens] == [" green", " blue", "<|end|>"]

    *_, last = stream = list(client.text_generation(" red", stream=True, details=True))
    assert [event.token.id for event in stream] == [token.id for token in whole.details.tokens]
    assert (last.generated_text, last.details.finish_reason) == (" red green blue", "eos_token")


def test_every_sampling_option_can_be_sent_at_once(client):
    reply = client.text_generation(
        " red one",
        details=True,
        do_sample=True,
        frequency_penalty=0.1,
        max_new_tokens=5,
        repetition_penalty=1.1,
        return_full_text=False,
        seed=7,
        stop=["four"],
        temperature=0.5,
        top_k=10,
        top_p=0.9,
        truncate=2,
        typical_p=0.9,
        watermark=False,
    )
    assert reply.generated_text == " two three four"
    assert (reply.details.seed, reply.details.finish_reason) == (7, "stop_sequence")


def test_best_of_and_grammars_work(client):
    reply = client.text_generation(" red", best_of=2, temperature=0.5, details=True)
    assert [each.generated_text for each in reply.details.best_of_sequences] == [" red green blue"]
    for kind, value in [("json", {"enum": ["yes"]}), ("regex", '"yes"')]:
        grammar = {"type": kind, "value": value}
        text = client.text_generation(" red", grammar=grammar, return_full_text=False)
        assert json.loads(text) == "yes"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "options", "error", "named"),
    [
        (" red", {"watermark": True}, errors.ValidationError, "watermark"),
        (" red", {"adapter_id": "mine"}, errors.ValidationError, "no adapter 'mine'"),
        (POISON, {}, errors.GenerationError, "NaN"),
    ],
)
def test_errors_become_its_own_exceptions(client, stream, prompt, options, error, named):
    with pytest.raises(error, match=named):
        list(client.text_generation(prompt, stream=stream, **options))


def test_it_reads_health_and_info(scripted, scripted_model):
    client = InferenceClient(scripted.url, provider="hf-inference", token="unused")
    assert client.health_check()
    assert client.get_endpoint_info()["model_id"] == str(scripted_model)


async def test_the_async_client_sends_the_key_streams_and_sees_overload(scripted_shard):
    app = app_for(scripted_shard, api_key="secret", max_concurrent_requests=1)
    async with (
        serving(app) as other,
        AsyncInferenceClient(other.url, api_key="secret") as client,
    ):
        stream = await client.text_generation(" red", stream=True)
        assert [text async for text in stream] == [" green", " blue", "<|end|>"]
        key = {"Authorization": "Bearer secret"}
        async with other.post("/generate_stream", json=ENDLESS, headers=key):
            with pytest.raises(errors.OverloadedError):
                await client.text_generation(" red")
