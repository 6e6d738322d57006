"""API keys and CORS."""

import socket
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from tests.support.apps import app_for, raw_request, serving

KEY = "Sésame-42"
VERTEX = {"aip_health_route": "/v1/endpoints/1", "aip_predict_route": "/v1/endpoints/1:predict"}
BODY = {"inputs": " red", "parameters": {}}


async def test_every_post_but_ping_needs_the_key():
    app = app_for(api_key=KEY, **VERTEX)
    paths = {route.resource.canonical for route in app.router.routes() if route.method == "POST"}
    assert paths >= {
        "/",
        "/tokenize",
        "/invocations",
        "/v1/completions",
        VERTEX["aip_predict_route"],
    }
    async with serving(app) as client:
        for path in paths - {"/ping"}:
            reply = await client.post(path, json=BODY)
            assert (path, reply.status) == (path, 401)
            assert reply.headers["WWW-Authenticate"] == "Bearer"
            assert "Authorization: Bearer" in await reply.text()
        assert (await client.post("/ping")).status == 503


async def test_every_get_that_we_serve_is_open():
    app = app_for(api_key=KEY, **VERTEX)
    async with serving(app) as client:
        for route in app.router.routes():
            if route.method in ("GET", "HEAD"):
                path = route.resource.canonical.replace("{", "").replace("}", "")
                assert (await client.request(route.method, path)).status != 401, path


@pytest.mark.parametrize("method", ["GET", "POST", "DELETE"])
async def test_a_new_route_is_guarded_without_anyone_asking(method):
    async def new(request):
        return web.Response()

    app = app_for(api_key=KEY)
    app.router.add_route(method, "/new", new)
    async with serving(app) as client:
        assert (await client.request(method, "/new")).status == 401
        with_key = {"Authorization": f"Bearer {KEY}"}
        assert (await client.request(method, "/new", headers=with_key)).status == 200


async def test_only_the_exact_key_lets_a_caller_generate(scripted_shard):
    async with serving(app_for(scripted_shard, api_key=KEY)) as client:

        async def answer(value):
            reply = await client.post("/generate", json=BODY, headers={"Authorization": value})
            return await reply.json()

        for value in (f"Bearer {KEY}", f"bearer {KEY}", f"Bearer  {KEY}"):
            assert await answer(value) == {"generated_text": " green blue"}
        wrong = [f"Bearer {key}" for key in (KEY.lower(), KEY[:-1], KEY + "2", "")]
        for value in (*wrong, KEY, f"Basic {KEY}"):
            assert (await answer(value))["error_type"] == "unauthorized", value


async def test_a_caller_with_no_key_is_refused_before_it_has_sent_its_body():
    head = ["POST /generate HTTP/1.1", "Content-Length: 1000"]
    async with serving(app_for(api_key=KEY)) as client, raw_request(client, head) as (reply, _):
        assert reply.startswith("HTTP/1.1 401")


def test_a_key_in_a_malformed_header_is_not_logged(scripted):
    url = urlsplit(scripted.url)
    with socket.create_connection((url.hostname, url.port), timeout=30) as connection:
        # As a shell sends it after reading the key from a file with CRLF.
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer hush\r\r\n\r\n")
        assert b" 400 " in connection.makefile("rb").readline()
    assert "hush" not in scripted.log


async def test_by_default_any_page_may_read_replies_streams_and_errors(scripted_shard):
    async with serving(app_for(scripted_shard)) as client:
        for path, body in [("/generate", BODY), ("/generate_stream", BODY), ("/", {}), ("/no", {})]:
            reply = await client.post(path, json=body, headers={"Origin": "https://a.example"})
            assert reply.headers["Access-Control-Allow-Origin"] == "*"
            assert reply.headers["Access-Control-Expose-Headers"] == "*"


async def test_a_preflight_needs_no_key_and_lets_the_page_send_one():
    headers = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
    async with serving(app_for(api_key=KEY)) as client:
        reply = await client.options("/v1/chat/completions", headers=headers)
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "*")
    assert "POST" in reply.headers["Access-Control-Allow-Methods"]
    allowed = reply.headers["Access-Control-Allow-Headers"].split(", ")
    assert {"Content-Type", "Authorization"} <= set(allowed)


async def test_only_the_listed_origins_are_allowed_however_they_were_typed():
    listed = ("HTTPS://A.example:443/app/", "http://localhost:5173")
    others = ("https://b.example", "http://a.example", "https://a.example.org", "null", "*")
    async with serving(app_for(cors_allow_origin=listed)) as client:
        for origin in ("https://a.example", "http://localhost:5173", *others):
            headers = (await client.get("/live", headers={"Origin": origin})).headers
            expected = None if origin in others else origin
            assert headers.get("Access-Control-Allow-Origin") == expected
            assert headers["Vary"] == "Origin"


@pytest.mark.parametrize("origin", ["a.example", "https://*.example"])
async def test_an_origin_that_no_page_can_have_is_named_in_the_log(origin, caplog):
    app_for(cors_allow_origin=(origin,))
    assert f"{origin!r} matches no page" in caplog.text
