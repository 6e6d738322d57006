"""The stream writer, byte for byte, on real sockets."""

import asyncio
import json
import socket

import pytest

from shardline_router.api import connections, events
from shardline_router.api.http import error_body
from shardline_router.errors import GenerationFailed
from tests.support.apps import app_for, raw_request, serving, until, within

GET = ["GET /events HTTP/1.1", "Connection: close"]


def streaming(produce, closing=b"", on_end=lambda: None):
    async def handler(request):
        connection = request.transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        try:
            return await events.stream_events(request, {}, produce, error_body, closing)
        finally:
            on_end()

    app = app_for()
    app.router.add_get("/events", handler)
    return serving(app)


async def two_events(send):
    send({"a": 1})
    send("é\r\n\u2028")


async def a_flood(send):
    """Far more than the sockets hold."""
    for number in range(4000):
        send([number, "x" * 1000])


async def test_each_event_is_one_line_in_one_chunk():
    async with streaming(two_events, b"end") as client, raw_request(client, GET) as (head, reader):
        assert "Content-Type: text/event-stream\r\n" in head
        assert await within(reader.read()) == (
            b'f\r\ndata: {"a":1}\n\n\r\n'
            b'16\r\ndata: "\xc3\xa9\\r\\n\\u2028"\n\n\r\n'
            b"3\r\nend\r\n"
            b"0\r\n\r\n"
        )


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
async def test_an_http_1_0_stream_has_no_chunks_and_ends_by_hanging_up(connection):
    get = ["GET /events HTTP/1.0", f"Connection: {connection}"]
    async with streaming(two_events, b"end") as client, raw_request(client, get) as (head, reader):
        assert "chunked" not in head
        body = await within(reader.read())
    assert body.decode() == 'data: {"a":1}\n\ndata: "é\\r\\n\\u2028"\n\nend'


async def test_tokenize_ends_for_an_http_1_0_client_that_asks_to_stay(scripted_shard):
    body = b'{"inputs": " one"}'
    post = ["POST /tokenize HTTP/1.0", "Connection: keep-alive", f"Content-Length: {len(body)}"]
    async with (
        serving(app_for(scripted_shard)) as client,
        raw_request(client, post, body) as (_, reader),
    ):
        assert [t["text"] for t in json.loads(await within(reader.read()))] == ["<s>", " one"]


async def test_a_connection_carries_one_stream_after_another():
    again = b"GET /events HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n"
    async with streaming(two_events) as client, raw_request(client, GET[:1], again) as (_, reader):
        first, second = (await within(reader.read())).split(b"HTTP/1.1 200 OK")
    assert first.endswith(b"\r\n0\r\n\r\n")
    assert second.endswith(b"\r\n\r\n" + first)


async def test_an_idle_stream_gets_comments_until_its_next_event(monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_S", 0.01)
    go_on = asyncio.Event()

    async def produce(send):
        await go_on.wait()
        send(1)

    async with streaming(produce) as client:
        reply = await client.get("/events")
        assert await within(reply.content.readexactly(6)) == b":\n\n:\n\n"
        go_on.set()
        assert (await reply.content.read()).replace(b":\n\n", b"") == b"data: 1\n\n"


async def test_a_slow_reader_holds_up_no_producer_and_loses_nothing():
    is_produced = asyncio.Event()

    async def produce(send):
        await a_flood(send)
        is_produced.set()

    async with streaming(produce) as client:
        reply = await client.get("/events")
        await within(is_produced.wait())
        frames = (await reply.read()).split(b"\n\n")[:-1]
    assert [json.loads(frame[6:])[0] for frame in frames] == list(range(4000))


async def test_a_client_that_has_stopped_reading_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(connections, "STALLED_READER_S", 1)
    ends = []
    async with (
        streaming(a_flood, on_end=lambda: ends.append(1)) as client,
        raw_request(client, GET),
    ):
        await until(lambda: ends)


@pytest.mark.parametrize(
    ("error", "error_type"),
    [(GenerationFailed("lost"), "generation"), (KeyError("ours"), "incomplete_generation_stream")],
)
async def test_any_failure_is_the_last_event_and_the_closing_follows(error, error_type):
    async def produce(send):
        send(1)
        raise error

    async with streaming(produce, b"end") as client:
        first, last, closing = (await (await client.get("/events")).text()).split("\n\n")
    assert (first, json.loads(last[6:])["error_type"], closing) == ("data: 1", error_type, "end")


async def test_a_fault_before_the_reply_is_json_and_its_details_stay_in_the_log(caplog):
    async def handler(request):
        raise KeyError("a private detail")

    app = app_for()
    app.router.add_get("/fault", handler)
    async with serving(app) as client:
        reply = await client.get("/fault")
        assert (reply.status, (await reply.json())["error_type"]) == (500, "incomplete_generation")
        assert "a private detail" not in await reply.text()
    assert "a private detail" in caplog.text
