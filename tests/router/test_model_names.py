"""`model` chooses an adapter: a router in this process, on a shard that notes what it is asked."""

import grpc
import pytest

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import add_ShardServicer_to_server
from shardline_router.app import make_app
from shardline_router.config import RouterConfig
from shardline_router.pipeline import Pipeline
from tests.bench.fake_shards import FakeShard, Gate
from tests.support import tokenizers
from tests.support.apps import serving


class ShardWithAdapters(FakeShard):
    def __init__(self):
        super().__init__(Gate(1), tokenizers.byte_level().to_str().encode())
        self.asked = []

    async def Warmup(self, request, context):
        reply = await super().Warmup(request, context)
        reply.model.MergeFrom(pb.Model(adapters=["poet", "org/clerk"]))
        return reply

    async def Prefill(self, request, context):
        self.asked += [each.adapter for each in request.requests]
        return await super().Prefill(request, context)


@pytest.fixture
async def served():
    shard, server = ShardWithAdapters(), grpc.aio.server()
    add_ShardServicer_to_server(shard, server)
    pipeline = Pipeline(RouterConfig((f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",)))
    await server.start()
    async with serving(make_app(pipeline)) as client:
        yield client, shard
    await server.stop(None)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "x"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}]}),
    ],
)
async def test_model_chooses_an_adapter_and_a_misspelt_one_is_refused(served, path, body):
    client, shard = served
    listed = await (await client.get("/v1/models")).json()
    assert [entry["id"] for entry in listed["data"]] == ["fake", "poet", "org/clerk"]

    async def ask(name):
        reply = await client.post(path, json=body | {"model": name, "max_tokens": 1})
        return reply.status, await reply.json()

    replies = [await ask(name) for name in ("poet", "org/clerk", "fake", "tgi", "dummy", None)]
    assert shard.asked == ["poet", "org/clerk", "", "", "", ""]
    assert [reply["model"] for _, reply in replies[:4]] == ["poet", "org/clerk", "fake", "fake"]
    status, reply = await ask("peot")
    assert (status, reply["error"]["code"]) == (404, "model_not_found")
    assert "poet, org/clerk" in reply["error"]["message"]


async def test_the_log_and_the_metrics_name_the_adapter(served, caplog):
    caplog.set_level("INFO", "shardline_router")
    client, _ = served
    for model in ("poet", "tgi"):
        await client.post("/v1/completions", json={"model": model, "prompt": "x", "max_tokens": 3})
    text = await (await client.get("/metrics")).text()
    assert [line for line in text.splitlines() if line.startswith("shardline_adapter")] == [
        'shardline_adapter_requests_total{adapter="poet"} 1',
        'shardline_adapter_tokens_total{adapter="poet"} 3',
    ]
    assert [r.fields["adapter"] for r in caplog.records if hasattr(r, "fields")] == ["poet", None]


@pytest.mark.parametrize("field", [{"min_p": 0.5}, {"bad_words": ["x"]}, {"cache_salt": "s"}])
async def test_a_field_that_an_older_shard_would_pass_over_is_refused(served, field):
    client, shard = served
    reply = await client.post("/v1/completions", json={"prompt": "x"} | field)
    message = (await reply.json())["error"]["message"]
    assert (reply.status, shard.asked) == (422, [])
    assert f"`{next(iter(field))}` needs newer shards" in message
