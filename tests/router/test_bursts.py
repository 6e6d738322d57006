"""More requests than a shard holds wait in a queue that is bounded in count and in bytes."""

import asyncio
from collections import Counter

import aiohttp

from shardline.roles import _allow_open_files
from shardline_router.api.http import PIPELINE
from shardline_router.pipeline import BURST_BYTES
from tests.support.apps import app_for, serving


async def test_a_burst_waits_and_is_served_but_heavy_bodies_have_fewer_places(scripted_shard):
    async def burst(client, count):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

            async def ask():
                async with session.post(f"{client.url}/generate", json={"inputs": " red"}) as reply:
                    return reply.status, (await reply.json()).get("generated_text")

            return Counter(await asyncio.gather(*(ask() for _ in range(count))))

    _allow_open_files()
    async with serving(app := app_for(scripted_shard)) as client:
        assert await burst(client, 1000) == {(200, " green blue"): 1000}
        with app[PIPELINE].admit(128, BURST_BYTES):
            assert await burst(client, 2) == {(429, None): 2}
