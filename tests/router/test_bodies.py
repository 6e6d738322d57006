"""Bodies as people really send them, and those that pass a limit."""

import gzip
import json

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.api import bodies
from shardline_router.api.json_text import MAX_DEPTH, depth
from shardline_router.api.tgi_bodies import GenerateParameters
from tests.support.apps import app_for, raw_request, serving

PARAMETERS = dict.fromkeys(GenerateParameters.__struct_fields__) | {"return_full_text": True}
BODY = {"inputs": "é red", "parameters": PARAMETERS, "stream": None, "unknown": [1]}
WHOLE = "é red green blue"
JSON = "application/json"


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        ("/generate", BODY, {"generated_text": WHOLE}),
        ("/invocations", BODY, [{"generated_text": WHOLE}]),
        ("/vertex", {"instances": [BODY]}, {"predictions": [WHOLE]}),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "content_type"),
    [
        ("utf-8", None),
        ("utf-8", "application/x-www-form-urlencoded"),  # curl -d
        ("utf-8", "text/plain;charset=UTF-8"),  # fetch()
        ("utf-8-sig", f"{JSON}; charset=utf-8"),  # Notepad
        ("utf-16", JSON),  # PowerShell's >
        ("latin-1", f'{JSON}; charset="ISO-8859-1"'),
        ("utf-8", f"{JSON}; charset=ISO-8859-1"),
        ("utf-8", f"{JSON}; charset=unheard-of"),
    ],
)
def test_bodies_as_people_send_them_give_the_clean_result(
    scripted, path, body, expected, encoding, content_type
):
    text = (json.dumps(body, indent=2, ensure_ascii=False) + "\n").replace("\n", "\r\n")
    headers = {"Content-Type": content_type}
    reply = requests.post(scripted.url + path, text.encode(encoding), headers=headers)
    assert reply.json() == expected


def nested(levels):
    return b'{"inputs": " red", "x": %b}' % (b"[" * (levels - 1) + b"]" * (levels - 1))


@pytest.mark.parametrize("path", ["/generate", "/invocations", "/tokenize"])
@pytest.mark.parametrize(
    ("data", "status", "named"),
    [
        pytest.param(b"\r\n", 400, "empty", id="empty"),
        pytest.param(b'{"inputs": "a', 400, "truncated", id="cut short"),
        pytest.param(b"{'inputs': 'a'}", 400, "byte 1", id="single quotes"),
        pytest.param(b'{"inputs": "\xe9"}', 400, "not UTF-8, at byte 12", id="latin-1"),
        pytest.param(b'{"inputs": "\\udc00 and on"}', 400, "surrogate", id="lone surrogate"),
        pytest.param(nested(MAX_DEPTH + 1), 400, "limit is 128", id="nested"),
        pytest.param(b"[" * 1_000_000, 400, "limit is 128", id="nested without end"),
        pytest.param(b"[]", 422, "Expected `object`", id="not an object"),
        pytest.param(b" " * 2_000_001, 413, "2000000 bytes", id="too large"),
    ],
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(scripted, path, data, status, named):
    reply = requests.post(scripted.url + path, data)
    assert (reply.status_code, reply.json().keys()) == (status, {"error", "error_type"})
    assert named in reply.json()["error"]


def test_the_size_limit_holds_for_chunked_and_compressed_bodies(scripted):
    url, zipped = scripted.url + "/generate", {"Content-Encoding": "gzip"}
    assert requests.post(url, iter([b" " * 1_100_000] * 2)).status_code == 413
    assert requests.post(url, gzip.compress(b" " * 2_000_001), headers=zipped).status_code == 413
    assert requests.post(url, gzip.compress(nested(2)), headers=zipped).status_code == 200


def test_a_body_at_the_limits_is_served(scripted):
    assert requests.post(scripted.url + "/generate", nested(MAX_DEPTH).ljust(2_000_000)).ok


TEXTS = st.text('[]{}"\\é', max_size=6)
VALUES = st.recursive(
    TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
)


def true_depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(true_depth, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.booleans())
def test_brackets_and_escapes_in_strings_are_not_nesting(value, is_ascii):
    assert depth(json.dumps(value, ensure_ascii=is_ascii).encode()) == true_depth(value)


async def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent():
    head = ["POST /generate HTTP/1.1", "Content-Length: 101"]
    async with serving(app_for(payload_limit=100)) as client, raw_request(client, head) as (r, _):
        assert r.startswith("HTTP/1.1 413")


async def test_a_stalled_upload_is_told_so_and_gives_up_its_turn(monkeypatch):
    monkeypatch.setattr(bodies, "LARGE_BODY_READ_S", 0.01)
    head = ["POST /generate HTTP/1.1", "Content-Length: 100000"]
    async with serving(app_for()) as client:
        for _ in range(bodies.LARGE_BODIES_AT_ONCE + 1):
            async with raw_request(client, head, b" " * 50_000) as (reply, _):
                assert reply.startswith("HTTP/1.1 408")
