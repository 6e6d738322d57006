"""The OpenAPI document, and the page that shows it."""

import re
from urllib.parse import urljoin

import jsonschema_rs
import pytest
import requests

from shardline_router.api.reference import pages
from shardline_router.api.tgi_bodies import GenerateParameters
from tests.support.apps import app_for
from tests.support.streams import events
from tests.support.tools import ROOT

EVERYTHING = {"details": True, "top_n_tokens": 2, "max_new_tokens": 3, "do_sample": True}
CHAT = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 2}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def document(scripted):
    return scripted.get("/api-doc/openapi.json").json()


def validator(document, schema):
    return jsonschema_rs.Draft202012Validator(schema | {"components": document["components"]})


def assert_described(document, path, method, reply):
    content = document["paths"][path][method]["responses"][str(reply.status_code)].get("content")
    if not content:
        assert reply.content == b""
        return
    kind = reply.headers["Content-Type"].split(";")[0]
    schema = content[kind]["schema"]
    if kind == "text/event-stream":
        values, data = events(reply), schema["properties"]["data"]
        if values[-1] == "[DONE]":
            done, data = data["anyOf"]
            assert done == {"const": values.pop()}
        schema = data["contentSchema"]
    else:
        values = [reply.json() if kind == "application/json" else reply.text]
    for value in values:
        validator(document, schema).validate(value)


async def test_every_route_is_in_the_document():
    app = app_for(aip_health_route="/up", aip_predict_route="/model:predict", update_root="/r")
    served = {
        (route.resource.canonical, route.method.lower())
        for route in app.router.routes()
        if route.method != "HEAD" and route.handler.__module__ != pages.__name__
    }
    paths = app[pages.DOCUMENT]["paths"]
    assert {(path, method) for path in paths for method in paths[path]} == served


async def test_the_document_asks_for_the_key_where_the_server_does():
    paths = app_for(api_key="secret")[pages.DOCUMENT]["paths"]
    assert paths["/"]["post"]["security"] == [{"key": []}]
    assert "security" not in paths["/"]["get"] | paths["/ping"]["post"]


def test_every_example_works_and_its_reply_is_as_described(scripted, document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            if body:
                validator(document, body["schema"]).validate(body["example"])
            model = scripted.get("/info").json()["model_id"]
            reply = requests.request(
                method, scripted.url + path.format(id=model), json=body.get("example")
            )
            assert reply.status_code == 200, (path, reply.text)
            assert_described(document, path, method, reply)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/generate", {"inputs": "a", "parameters": EVERYTHING | {"best_of": 2}}, 200),
        ("/", {"inputs": "a", "parameters": EVERYTHING | {"decoder_input_details": True}}, 200),
        ("/", {"inputs": "a", "parameters": EVERYTHING, "stream": True}, 200),
        ("/v1/chat/completions", CHAT, 200),
        ("/invocations", CHAT | STREAM, 200),
        ("/v1/completions", {"prompt": [" red", " one"]} | STREAM, 200),
        ("/generate", {}, 422),
    ],
)
def test_replies_with_every_option_are_as_described(scripted, document, path, body, status):
    reply = scripted.post(path, body)
    assert reply.status_code == status
    assert_described(document, path, "post", reply)


@pytest.mark.parametrize(
    "instance", [{}, {"inputs": ""}, {"inputs": "a", "parameters": {"top_p": 2}}, {"messages": []}]
)
def test_the_document_refuses_what_the_server_does(scripted, document, instance):
    content = document["paths"]["/vertex"]["post"]["requestBody"]["content"]["application/json"]
    assert not validator(document, content["schema"]).is_valid({"instances": [instance]})
    assert scripted.post("/vertex", {"instances": [instance]}).status_code == 422


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_the_page_loads_everything_from_this_server(scripted, path):
    page = scripted.get(path)
    links = [
        urljoin(page.url, url) for url in re.findall(r'(?:href=|src=|url: )"(.*?)"', page.text)
    ]
    assert len(links) == 4
    assert all(link.startswith(scripted.url) for link in links)
    assert {requests.get(link).status_code for link in links} == {200}


def test_no_other_installed_file_is_served(scripted):
    for name in ("LICENSE", "..%2Fcore.py"):
        assert scripted.get(f"/docs/{name}").status_code == 404


def test_the_manual_names_every_route_and_parameter(document):
    page = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/openai.md").read_text()
    for path in document["paths"]:
        assert re.search(f"[` ]{re.escape(path)}`", page), path
    for name in GenerateParameters.__struct_fields__:
        assert f"`{name}`" in page
