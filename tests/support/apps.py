"""A router's web application in this process, on a loopback port."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp

from shardline_router.api.connections import listening
from shardline_router.api.http import PIPELINE
from shardline_router.app import make_app
from shardline_router.config import RouterConfig
from shardline_router.errors import GenerationFailed
from shardline_router.pipeline import Pipeline


def app_for(shard=None, **settings):
    """With no shard it is never ready, which is enough to test what comes before generation."""
    return make_app(Pipeline(RouterConfig((shard.address,) if shard else (), **settings)))


class Client:
    """A session, and the address that it calls."""

    def __init__(self, session, host, port):
        self.host, self.port, self.url = host, port, f"http://{host}:{port}"
        self.get, self.post = session.get, session.post
        self.options, self.request = session.options, session.request


@asynccontextmanager
async def serving(app):
    """Gives a client. If the app has a shard, it is ready."""
    pipeline = app[PIPELINE]
    async with (
        listening(app, "127.0.0.1", 0) as (host, port),
        aiohttp.ClientSession(f"http://{host}:{port}") as session,
    ):
        client = Client(session, host, port)
        if not pipeline.config.shard:
            yield client
            return
        fleet = asyncio.create_task(pipeline.fleet.run())
        try:
            await until(lambda: pipeline.dispatcher.is_ready)
            yield client
        finally:
            pipeline.dispatcher.fail_all(GenerationFailed("the test is over."))
            fleet.cancel()  # which frees its requests on the shard, for the next test
            await asyncio.wait([fleet])


async def until(condition):
    """The bound only turns a hang into a failure."""
    for _ in range(3000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError("the condition never held")


@asynccontextmanager
async def raw_request(client, head, body=b""):
    """Send these bytes as they are. Gives the reply's head, and a reader for the rest."""
    reader, writer = await asyncio.open_connection(client.host, client.port)
    try:
        writer.write("\r\n".join([*head, "Host: test", "", ""]).encode() + body)
        yield (await within(reader.readuntil(b"\r\n\r\n"))).decode(), reader
    finally:
        writer.transport.abort()


async def within(awaitable):
    return await asyncio.wait_for(awaitable, 30)
