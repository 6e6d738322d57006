"""Callers that are slow, silent or gone hold nothing that another needs."""

import asyncio
import json
import logging
import resource
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psutil
import pytest
from aiohttp import web

from shardline_router import pacing, pipeline
from shardline_router.api import connections, room
from shardline_router.api.connections import ROOM
from shardline_router.api.http import PIPELINE
from tests.support.apps import app_for, serving, until, within
from tests.support.processes import Http
from tests.support.streams import ENDLESS

LIVE = b"GET /live HTTP/1.1\r\nHost: test\r\n\r\n"
CHUNKED = b"POST /generate HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"
LARGE = {"inputs": " red", "parameters": {}, "padding": "x" * 500_000}
ANSWER = {"generated_text": " green blue"}


def post(path, body):
    data = json.dumps(body).encode()
    return b"POST %b HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%b" % (
        path.encode(),
        len(data),
        data,
    )


@asynccontextmanager
async def connected(client, data=b""):
    """It takes in little that it has not been asked to read."""
    own = socket.socket()
    own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
    own.connect((client.host, client.port))
    reader, writer = await asyncio.open_connection(sock=own, limit=2**10)
    try:
        writer.write(data)
        yield reader, writer
    finally:
        writer.transport.abort()


async def status(reader):
    return int((await within(reader.readuntil(b"\r\n\r\n"))).split()[1])


async def rest(reader):
    with suppress(ConnectionError):
        return await within(reader.read())
    return b""


@pytest.fixture
def small_room(monkeypatch):
    monkeypatch.setattr(room, "MIN_BYTES", 0)
    monkeypatch.setattr(room, "NUM_FULL_BODIES", 1)
    return 2_000_000


@pytest.mark.parametrize(
    ("first", "later"),
    [
        pytest.param(b"", b"", id="nothing"),
        pytest.param(LIVE[:-2], b"", id="half a head"),
        pytest.param(LIVE, LIVE[:1], id="a byte of a later one"),
        pytest.param(LIVE + LIVE[:-2], b"", id="half of a pipelined one"),
        pytest.param(post("/ping", {}) + LIVE[:9], b"", id="half of one after a body"),
    ],
)
async def test_a_head_that_does_not_arrive_is_given_up(monkeypatch, first, later):
    monkeypatch.setattr(connections, "HEAD_S", 0.1)
    async with serving(app_for()) as client, connected(client, first) as (reader, writer):
        if later:
            assert await status(reader) == 200
            writer.write(later)
        await rest(reader)


async def test_a_head_that_trickles_gains_no_time(monkeypatch):
    monkeypatch.setattr(connections, "HEAD_S", 0.1)
    async with serving(app_for()) as client, connected(client, LIVE[:-4]) as (reader, writer):
        await until(lambda: reader.at_eof() or reader.exception() or writer.write(b"t"))


@pytest.mark.parametrize("first", [LIVE, LIVE * 40, post("/generate", LARGE)], ids=len)
async def test_an_idle_connection_outlasts_the_deadline_for_a_head(monkeypatch, first):
    monkeypatch.setattr(connections, "HEAD_S", 0.2)
    async with serving(app_for()) as client, connected(client, first) as (reader, writer):
        await asyncio.sleep(0.4)
        writer.write(LIVE[:-2] + b"Connection: close\r\n\r\n")
        assert (await rest(reader)).count(b"HTTP/1.1 ") == first.count(b"HTTP/1.1") + 1


async def test_the_oldest_connection_gives_way_but_not_one_that_generates(
    monkeypatch, scripted_shard
):
    monkeypatch.setattr(room, "MAX_CONNECTIONS", 4)
    async with serving(app := app_for(scripted_shard)) as client, AsyncExitStack() as stack:
        async with connected(client, post("/generate_stream", ENDLESS)) as (stream, _):
            assert await status(stream) == 200
            silent = [await stack.enter_async_context(connected(client)) for _ in range(10)]
            assert await (await client.post("/generate", json=LARGE)).json() == ANSWER
            assert [await rest(reader) for reader, _ in silent[:7]] == [b""] * 7
            assert app[PIPELINE].dispatcher.num_running == 1
        reader, writer = silent[-1]
        writer.write(LIVE)
        assert await status(reader) == 200


async def test_stalled_uploads_give_way_to_a_prompt_one(small_room, scripted_shard):
    async with serving(app := app_for(scripted_shard)) as client, AsyncExitStack() as stack:
        stalled = []
        for _ in range(20):
            caller = connected(client, post("/generate", LARGE)[:-1])
            stalled.append(await stack.enter_async_context(caller))
            await stalled[-1][1].drain()
        assert await status(stalled[0][0]) == 429
        assert await (await client.post("/generate", json=LARGE)).json() == ANSWER
        assert 0 < app[ROOM].num_bytes <= small_room
        await stack.aclose()
        await until(lambda: app[ROOM].num_bytes == 0)


async def test_slow_readers_hold_no_place_and_give_way(small_room, scripted_shard):
    app = app_for(scripted_shard, max_concurrent_requests=1)
    async with serving(app) as client, AsyncExitStack() as stack:
        readers = []
        for _ in range(5):
            caller = connected(client, post("/tokenize", {"inputs": "1" * 300_000}))
            readers.append((await stack.enter_async_context(caller))[0])
            assert await status(readers[-1]) == 200
        assert await (await client.post("/generate", json=LARGE)).json() == ANSWER
        assert app[ROOM].num_bytes <= small_room
        assert not (await rest(readers[0])).endswith(b"0\r\n\r\n")


async def test_whole_replies_that_are_not_read_count_against_the_room(small_room):
    async def large(request):
        return web.Response(body=b"x" * 1_500_000)

    app, get = app_for(), LIVE.replace(b"live", b"large")
    app.router.add_get("/large", large)
    async with serving(app) as client, connected(client, get) as (first, _):
        assert await status(first) == 200
        async with connected(client, get) as (second, _):
            assert await status(second) == 200
            assert len(await rest(first)) < 1_500_000
            await within(second.readexactly(1_500_000))


async def test_an_unread_stream_gives_up_its_place_when_it_has_been_generated(scripted_shard):
    # Its last event repeats the input, which is more than the sockets hold.
    parameters = {"truncate": 2, "return_full_text": True}
    body = {"inputs": "the " * 100_000 + " red", "parameters": parameters}
    app = app_for(scripted_shard, max_concurrent_requests=1)
    async with serving(app) as client, connected(client, post("/generate_stream", body)) as (r, _):
        assert await status(r) == 200
        await until(lambda: app[PIPELINE].metrics.successes.value)
        assert await (await client.post("/generate", json=LARGE)).json() == ANSWER
        drain = asyncio.create_task(app[PIPELINE].drain())
        await asyncio.sleep(0.05)
        assert not drain.done()
        await within(r.readexactly(400_000))
        await within(drain)


async def test_requests_sent_far_ahead_are_not_kept(scripted_shard):
    padded = LIVE[:-2] + b"".join(b"%d: %b\r\n" % (n, b"x" * 8000) for n in range(100)) + b"\r\n"
    body = {"inputs": "x", "parameters": {"max_new_tokens": 100_000}}
    app = app_for(scripted_shard)
    async with (
        serving(app) as client,
        connected(client, post("/generate_stream", body)) as (reader, writer),
    ):
        assert await status(reader) == 200
        writer.write(padded * 40)  # more than aiohttp would queue before it stopped reading
        await within(writer.drain())


@pytest.mark.parametrize(("depth", "size", "count"), [(2, 500_000, 6), (4, 4000, 30)])
async def test_a_client_may_stay_a_few_requests_ahead(scripted_shard, depth, size, count):
    one = post("/generate", LARGE | {"padding": "x" * size})
    async with serving(app_for(scripted_shard)) as client, connected(client) as (reader, writer):
        writer.write(one * depth)
        for number in range(count):
            assert await status(reader) == 200
            await within(reader.readuntil(b"}"))
            writer.write(one * (number + depth < count))


async def test_a_burst_of_long_token_lists_is_not_held_decoded_all_at_once(
    small_room, monkeypatch, scripted_shard
):
    monkeypatch.setattr(pacing, "TURN_S", 1e-9)  # so that each step waits for all the others'
    body = {"prompt": [1] * 20_000, "max_tokens": 1}  # the room holds three, once decoded
    async with serving(app := app_for(scripted_shard)) as client, AsyncExitStack() as stack:
        monkeypatch.setattr(app[PIPELINE].dispatcher, "_place", lambda _: None)  # they stay queued
        for _ in range(12):
            await stack.enter_async_context(connected(client, post("/v1/completions", body)))
        failures = app[PIPELINE].metrics.failures["overloaded"]
        await until(lambda: app[PIPELINE].dispatcher.num_queued + failures.value == 12)
        assert failures.value == 0


async def test_a_stream_that_must_give_way_to_a_later_body_is_told_so(small_room, scripted_shard):
    body = {"prompt": [1] * 50_000, "stream": True}
    own = post("/v1/completions", body)
    async with (
        serving(app := app_for(scripted_shard)) as client,
        connected(client, own[:-1]) as (reader, writer),
    ):
        await until(lambda: app[ROOM].num_bytes == len(own) - 1)
        async with connected(client, later := post("/generate", LARGE)[:-1]):
            await until(lambda: app[ROOM].num_bytes == len(own) - 1 + len(later))
            writer.write(own[-1:])
            assert await status(reader) == 429


async def test_a_drain_waits_for_a_reader_whose_stream_ends_during_it(monkeypatch, scripted_shard):
    monkeypatch.setattr(pipeline, "LAST_WORDS_S", 0)
    parameters = {"truncate": 2, "return_full_text": True, "max_new_tokens": 50}
    body = {"inputs": "the " * 100_000 + "x", "parameters": parameters}
    app = app_for(scripted_shard)
    async with serving(app) as client, connected(client, post("/generate_stream", body)) as (r, _):
        assert await status(r) == 200
        drain = asyncio.create_task(app[PIPELINE].drain())
        await until(lambda: app[PIPELINE].metrics.successes.value)
        await asyncio.sleep(0.05)
        assert not drain.done()
        await within(r.readexactly(400_000))
        await within(drain)


async def test_a_body_with_many_parts_counts_for_what_it_takes_when_decoded(small_room):
    async with serving(app_for()) as client, connected(client, CHUNKED) as (stalled, _):
        await asyncio.sleep(0.05)
        await client.post("/generate", json={"inputs": "a", "unknown": [[]] * 20_000})
        assert await status(stalled) == 429


async def test_a_client_that_was_told_to_continue_still_gets_its_refusal():
    head = CHUNKED[:-2] + b"Expect: 100-continue\r\n\r\n"
    async with serving(app_for()) as client, connected(client, head) as (reader, writer):
        assert await status(reader) == 100
        writer.write(b"1\r\n{\r\n0\r\n\r\n")
        assert await status(reader) == 400


async def test_malformed_chunks_are_refused_at_once():
    async with serving(app_for()) as client, connected(client, CHUNKED + b"1\r\n{\r\n") as (r, w):
        await asyncio.sleep(0.05)
        w.write(b"not a size\r\n")
        assert await status(r) == 400
        assert b"chunks are malformed" in await rest(r)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(post("/generate", LARGE)[:20], id="head"),
        pytest.param(post("/generate", LARGE)[:200], id="small body"),
        pytest.param(post("/generate", LARGE)[:-1], id="large body"),
        pytest.param(CHUNKED + b"ffff\r\n{", id="chunk"),
        pytest.param(CHUNKED[:-2] + b"Expect: 100-continue\r\n\r\n", id="expecting"),
        pytest.param(post("/nowhere", LARGE)[:-1], id="unread body"),
        pytest.param(post("/tokenize", {"inputs": "1" * 200_000}), id="tokens"),
        pytest.param(post("/generate", ENDLESS), id="generating"),
        pytest.param(post("/generate_stream", ENDLESS), id="stream"),
        pytest.param(LIVE.replace(b"live", b"docs/swagger-ui-bundle.js"), id="file"),
    ],
)
async def test_hanging_up_is_no_fault_and_leaves_nothing(scripted_shard, caplog, data):
    caplog.set_level(logging.INFO, "shardline_router")
    async with serving(app := app_for(scripted_shard)) as client:
        caplog.clear()  # of the warning that this template knows no tools
        for delay_s in (0, 0.001, 0.05):
            async with connected(client, data) as (_, writer):
                await writer.drain()
                await asyncio.sleep(delay_s)
        assert await (await client.post("/generate", json=LARGE)).json() == ANSWER
        await until(lambda: not (app[ROOM].num_bytes or app[PIPELINE].dispatcher.num_running))
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []
    assert 500 not in [getattr(record, "fields", {}).get("status") for record in caplog.records]


def test_the_soft_limit_on_open_files_is_raised(tmp_path):
    command = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", sys.executable, "-m", "shardline")
    with Http("router", "--shard", f"unix://{tmp_path}/none", command=command) as router:
        assert router.get("/live").ok
        soft, hard = psutil.Process(router.popen.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft == hard > 256
