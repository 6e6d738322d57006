"""TGI's own Python client. It pins an old huggingface-hub, so it is installed with --no-deps."""

import json
from importlib import import_module

import pytest

from tests.support.models import POISON

pytestmark = [
    pytest.mark.clients,
    pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20"),
]


@pytest.fixture
def tgi():
    return import_module("text_generation")


@pytest.fixture
def client(tgi, scripted):
    return tgi.Client(scripted.url, timeout=60)


def test_generate_gives_text_and_details(client):
    reply = client.generate(" red", decoder_input_details=True, top_n_tokens=2)
    assert (reply.generated_text, reply.details.finish_reason) == (" green blue", "eos_token")
    assert [token.text for token in reply.details.prefill] == ["<s>", " red"]
    assert [top[0] for top in reply.details.top_tokens] == reply.details.tokens


def test_a_stream_ends_with_the_whole_text(client):
    *_, last = stream = list(client.generate_stream(" one", stop_sequences=["four"]))
    assert [event.token.text for event in stream] == [" two", " three", " four"]
    assert (last.generated_text, last.details.finish_reason) == (" two three four", "stop_sequence")


def test_best_of_and_grammars_work(tgi, client):
    [loser] = client.generate(" red", best_of=2, do_sample=True).details.best_of_sequences
    assert loser.generated_text == " green blue"
    for kind, value in [("json", {"enum": ["yes"]}), ("regex", '"yes"')]:
        grammar = tgi.types.Grammar(type=kind, value=value)
        assert json.loads(client.generate(" red", grammar=grammar).generated_text) == "yes"


def test_chat_works(tgi, client):
    reply = client.chat([tgi.types.Message(role="user", content="Where?")], temperature=0)
    assert reply.choices[0].message.content == " south east west"


def test_errors_become_its_own_exceptions(tgi, client):
    with pytest.raises(tgi.errors.ValidationError, match="watermark"):
        client.generate(" red", watermark=True)
    with pytest.raises(tgi.errors.ValidationError, match="top_n_tokens"):
        list(client.generate_stream(" red", top_n_tokens=21))
    with pytest.raises(tgi.errors.GenerationError, match="NaN"):
        client.generate(POISON)


async def test_the_async_client_works(tgi, scripted):
    client = tgi.AsyncClient(scripted.url, timeout=60)
    assert (await client.generate(" red")).generated_text == " green blue"
    texts = [event.token.text async for event in client.generate_stream(" red")]
    assert texts == [" green", " blue", "<|end|>"]
