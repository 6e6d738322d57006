"""SageMaker's and Vertex AI's routes, on the scripted model."""

import pytest

from shardline_router.api.http import PIPELINE
from tests.support.apps import app_for, serving, until
from tests.support.models import POISON
from tests.support.streams import ENDLESS, events

TEXT = {"inputs": " red", "parameters": {}}
CHAT = {"messages": [{"role": "user", "content": "Where?"}], "temperature": 0}
PROMPT = {"prompt": " red", "temperature": 0}


def lasting(reply):
    """Without what differs from one call to the next."""
    if not isinstance(reply, dict):
        return reply
    return {key: value for key, value in reply.items() if key not in ("id", "created", "usage")}


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_ping_follows_readiness(scripted_shard, method):
    async with serving(app_for()) as waiting, serving(app_for(scripted_shard)) as ready:
        assert (await waiting.request(method, "/ping")).status == 503
        reply = await ready.request(method, "/ping")
        assert (reply.status, await reply.read()) == (200, b"")


@pytest.mark.parametrize(
    ("path", "body"), [("/", TEXT), ("/v1/chat/completions", CHAT), ("/v1/completions", PROMPT)]
)
def test_invocations_answers_as_the_route_whose_body_it_is_given(scripted, path, body):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "accept_eula=true"}
    reply = scripted.post("/invocations", body, headers=headers)
    assert reply.status_code == 200
    assert lasting(reply.json()) == lasting(scripted.post(path, body).json())
    ours, theirs = (
        events(scripted.post(p, body | {"stream": True})) for p in ("/invocations", path)
    )
    assert list(map(lasting, ours)) == list(map(lasting, theirs))


@pytest.mark.parametrize("inputs", [None, "", 5])
def test_invocations_takes_the_first_shape_that_fits(scripted, inputs):
    reply = scripted.post("/invocations", {"inputs": inputs} | CHAT | PROMPT).json()
    assert reply["object"] == "chat.completion"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"text": "a"}, "`inputs`, `messages`, `prompt`"),
        ({"inputs": None, "messages": []}, "messages"),
        ({"inputs": "a", "parameters": {"top_k": 0}}, "top_k"),
        ([], "object"),
    ],
)
def test_invocations_names_the_fault_of_the_shape_that_was_meant(scripted, body, named):
    reply = scripted.post("/invocations", body)
    assert reply.status_code == 422
    assert named in reply.json()["error"]


def test_vertex_gives_each_instance_its_text_with_all_its_parameters(scripted):
    stopped = {"inputs": " one", "parameters": {"stop": ["four"], "return_full_text": True}}
    forced = {"inputs": " one", "parameters": {"grammar": {"type": "regex", "value": "yes"}}}
    reply = scripted.post(
        "/vertex", {"instances": [stopped, CHAT | {"stream": True}, forced, TEXT]}
    )
    texts = [" one two three four", " south east west", "yes", " green blue"]
    assert reply.json() == {"predictions": texts}


@pytest.mark.parametrize(
    ("instances", "status", "named"),
    [
        ([], 422, "instances"),
        ([TEXT, PROMPT], 422, "`instances[1]`: give one of `inputs`, `messages`"),
        ([TEXT, "text"], 422, "instances[1]"),
        ([CHAT | {"n": 2}], 422, "`n` must be 1"),
        ([{"inputs": "a", "parameters": {"top_n_tokens": 21}}], 422, "top_n_tokens"),
        ([TEXT] * 129, 422, "at most 128"),
        ([{"inputs": POISON}], 424, "NaN"),
    ],
)
def test_vertex_gives_each_error_its_own_status(scripted, instances, status, named):
    reply = scripted.post("/vertex", {"instances": instances})
    assert reply.status_code == status
    assert named in reply.json()["error"]


async def test_one_failed_instance_cancels_the_others(scripted_shard):
    app = app_for(scripted_shard)
    async with serving(app) as client:
        reply = await client.post("/vertex", json={"instances": [ENDLESS, {"inputs": POISON}]})
        assert reply.status == 424
        await until(lambda: app[PIPELINE].dispatcher.num_running == 0)


async def test_the_routes_that_vertex_names_are_served(scripted_shard):
    health = "/v1/endpoints/12/deployedModels/34"
    app = app_for(scripted_shard, aip_health_route=health, aip_predict_route=f"{health}:predict")
    async with serving(app) as client:
        assert (await client.get(health)).status == 200
        reply = await client.post(f"{health}:predict", json={"instances": [TEXT]})
        assert await reply.json() == {"predictions": [" green blue"]}


async def test_a_named_route_that_exists_keeps_its_meaning(scripted_shard):
    app = app_for(scripted_shard, aip_health_route="/health", aip_predict_route="/generate")
    async with serving(app) as client:
        assert (await client.get("/health")).status == 200
        reply = await client.post("/generate", json=TEXT)
        assert await reply.json() == {"generated_text": " green blue"}
