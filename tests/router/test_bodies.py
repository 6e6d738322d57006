"""Bodies as people really send them, and those that pass a limit."""

import gzip
import json
import random
import zlib

import pytest
import requests
from aiohttp.compression_utils import ZLibDecompressor
from hypothesis import given
from hypothesis import strategies as st

from shardline_router.api import bodies
from shardline_router.api.json_text import MAX_DEPTH, MAX_OBJECTS, Census
from shardline_router.api.tgi_bodies import GenerateParameters
from tests.bench.rogues import gzip_bomb
from tests.support.apps import app_for, raw_request, serving, within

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


def true_count(value):
    if isinstance(value, str):
        return 1
    return 1 + sum(map(true_count, [*value, *value.values()] if isinstance(value, dict) else value))


@given(VALUES, st.booleans(), st.sampled_from([1, 2, 3, 1000]))
def test_brackets_and_escapes_in_strings_are_not_parts_wherever_pieces_end(value, is_ascii, size):
    data, census = json.dumps(value, ensure_ascii=is_ascii).encode(), Census()
    for at in range(0, len(data), size):
        census.add(data[at : at + size])
    assert (census.depth, census.num_objects) == (true_depth(value), true_count(value))


async def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent():
    head = ["POST /generate HTTP/1.1", "Content-Length: 101"]
    async with serving(app_for(payload_limit=100)) as client, raw_request(client, head) as (r, _):
        assert r.startswith("HTTP/1.1 413")


@pytest.mark.parametrize("num_sent", [0, 10, 50_000])
async def test_a_stalled_upload_is_told_so(monkeypatch, num_sent):
    monkeypatch.setattr(bodies, "BODY_S", 0.01)
    head = ["POST /generate HTTP/1.1", "Content-Length: 100000"]
    async with serving(app_for()) as client, raw_request(client, head, b" " * num_sent) as (r, _):
        assert r.startswith("HTTP/1.1 408")


def bare_deflate(data):
    return zlib.compress(data)[2:-4]


def two_members(data):
    return gzip.compress(data[:9]) + gzip.compress(data[9:])


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("GZIP", gzip.compress),
        ("gzip", two_members),
        ("deflate", zlib.compress),
        ("deflate", bare_deflate),
        ("identity", bytes),
    ],
)
def test_each_content_encoding_is_undone(scripted, encoding, pack):
    data = json.dumps({"padding": random.Random(0).randbytes(200_000).hex()} | BODY).encode()
    headers = {"Content-Encoding": encoding}
    reply = requests.post(scripted.url + "/generate", pack(data), headers=headers)
    assert reply.json() == {"generated_text": WHOLE}


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "br", "zstd"])
def test_a_body_that_is_not_in_its_encoding_is_refused_and_is_no_fault_of_ours(scripted, encoding):
    before, headers = len(scripted.log), {"Content-Encoding": encoding}
    reply = requests.post(scripted.url + "/generate", b"\xff" * 300_000, headers=headers)
    assert (reply.status_code, encoding in reply.json()["error"]) == (400, True)
    assert scripted.get("/health").ok
    assert "Traceback" not in scripted.log[before:]


@pytest.mark.parametrize(
    ("line", "key", "status", "most"),
    [
        ("POST /generate", "key", 413, 2_100_000),
        ("POST /generate", "wrong", 401, 0),
        ("POST /nowhere", "", 404, 0),
        ("GET /live", "", 200, 0),
    ],
)
async def test_no_more_is_inflated_than_is_read(monkeypatch, line, key, status, most):
    sizes, inflate = [], ZLibDecompressor.decompress_sync

    def counting(*arguments, **options):
        sizes.append(len(piece := inflate(*arguments, **options)))
        return piece

    monkeypatch.setattr(ZLibDecompressor, "decompress_sync", counting)
    bomb = gzip_bomb(300)
    head = [f"{line} HTTP/1.1", f"Authorization: Bearer {key}", "Content-Encoding: gzip"]
    head += [f"Content-Length: {len(bomb)}", "Connection: close"]
    async with serving(app_for(api_key="key")) as client, raw_request(client, head, bomb) as reply:
        assert reply[0].startswith(f"HTTP/1.1 {status}")
        await within(reply[1].read())
    assert most - 100_000 <= sum(sizes) <= most


def test_a_client_that_sends_all_of_a_huge_body_before_it_reads_gets_the_refusal(scripted):
    assert requests.post(scripted.url + "/generate", b" " * 20_000_000).status_code == 413


def calling(name="f", arguments="{}"):
    call = {"id": "1", "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "x"}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}, result]}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (
            "/v1/completions",
            {"prompt": "a", "stop": ["a"] * 390_000},
            f"over {MAX_OBJECTS} strings",
        ),
        ("/v1/completions", {"prompt": ["a"] * 90_000}, "90000 entries"),
        ("/vertex", {"instances": [[{}] * 400_000]}, f"over {MAX_OBJECTS} strings"),
        ("/chat_tokenize", calling(arguments=f'{{"a": {[[]] * 400_000}}}'), "strings, arrays"),
        ("/chat_tokenize", calling(name="f" * 257), "length <= 256"),
        ("/v1/completions", {"prompt": "a", "model": "m" * 1025}, "length <= 1024"),
        ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "t" * 10**6}}}, "grammar"),
        (
            "/v1/completions",
            {"prompt": "a", "grammar": {"type": "regex", "value": "a" * 10**6}},
            "limit is 262144",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_take_long_or_be_repeated_is_refused_briefly(scripted, path, body, named):
    reply = scripted.post(path, body)
    assert (reply.status_code, named in reply.text, len(reply.text) < 3000) == (422, True, True)


@pytest.mark.parametrize(
    ("path", "key", "entry", "count", "most"),
    [
        ("/v1/completions", "prompt", "a", 390_000, 32),
        ("/v1/completions", "prompt", [1] * 5_000, 33, 32),
        ("/invocations", "prompt", "a", 390_000, 32),
        ("/vertex", "instances", {}, 400_000, 128),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_too_many_prompts_get_tgis_error_however_many(tiny, path, key, entry, count, most):
    reply = tiny.post(path, {key: [entry] * count})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "batch size exceeded")
    assert f"at most {most}." in reply.text


def test_there_is_room_for_as_many_numbers_as_prompts_can_have_ids(tiny):
    most = MAX_OBJECTS + 32 * 511
    assert "most 511 tokens" in tiny.post("/v1/completions", {"prompt": [1] * most}).text
    assert f"over {most} values" in tiny.post("/v1/completions", {"prompt": [1] * (most + 1)}).text


def test_a_whole_reply_that_is_written_in_turns_is_complete(scripted):
    body = {"prompt": "x", "max_tokens": 70, "n": 8, "temperature": 0, "logprobs": 1}
    choices = scripted.post("/v1/completions", body).json()["choices"]
    assert [(c["index"], c["logprobs"]["tokens"]) for c in choices] == [
        (index, ["x"] * 70) for index in range(8)
    ]


def test_a_long_chat_is_written_whole(scripted):
    messages = [{"role": "user", "content": str(number)} for number in range(3000)]
    text = scripted.post("/chat_tokenize", {"messages": messages}).json()["templated_text"]
    assert text == f"<s>{''.join(f'user: {n}<|end|>' for n in range(3000))}assistant: north"
