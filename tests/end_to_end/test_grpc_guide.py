"""The clients of docs/grpc.md, run from the page itself against a real shard."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardline.arguments import parse
from tests.support.tools import ROOT, grpcurl

ADDRESS = "127.0.0.1:50051"
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/grpc.md").read_text(), re.DOTALL)


def messages(output):
    return [
        json.loads(each) for each in re.findall(r"^\{$.*?^\}", output, re.MULTILINE | re.DOTALL)
    ]


def tokens(outputs):
    return [token for output in outputs for token in output.get("tokens", [])]


def text(outputs):
    return "".join(token.get("text", "") for token in tokens(outputs))


def first_calls(output):
    assert "shardline.v1.Shard.Prefill\n" in output
    health, described, *stream = messages(output)
    assert health == {"status": "SERVING"}
    assert "add_generation_prompt" in str(described["model"])
    assert (text(stream), stream[-1]["finish"]["reason"]) == ("x" * 128, "FINISH_REASON_LENGTH")


def sampling(output):
    finish = messages(output)[-1]["finish"]
    assert text(messages(output)) == " two three four"
    assert (finish["reason"], finish["seed"]) == ("FINISH_REASON_STOP_SEQUENCE", "1")


def python(output):
    assert output == "x" * 20


def resuming(output):
    assert [token["position"] for token in tokens(messages(output))] == [2, 3]


def example(output):
    assert sorted(output.splitlines()[1:]) == [
        "0: 'The capital of France isxxxxxxxxxxxx'",
        "2: 'Water boils atxxxxxxxxxxxx'",
    ]


def scheduling(output):
    ready, decoded, closed = messages(output)
    assert ready["model"]["family"] == "llama"
    assert text(decoded["outputs"]) in ("x", "xx", "xxx", "xxxx")
    assert closed.keys() == {"status"}


CLIENTS = [block for block in BLOCKS if not block[1].startswith("shardline ")]
CHECKS = [first_calls, sampling, python, resuming, example, scheduling]


@pytest.mark.parametrize(
    ("block", "check"), list(zip(CLIENTS, CHECKS, strict=True)), ids=[c.__name__ for c in CHECKS]
)
def test_each_client_on_the_page_does_what_it_says(scripted_shard, block, check):
    language, code = block
    assert code.count(ADDRESS) >= max(1, code.count("grpcurl"))
    code = code.replace(ADDRESS, scripted_shard.address)
    programs = [sys.executable, *([grpcurl()] if "grpcurl" in code else [])]
    path = os.pathsep.join([*(str(Path(each).parent) for each in programs), os.environ["PATH"]])
    command = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
    env = os.environ | {"PATH": path}
    check(subprocess.check_output([*command, code], cwd=ROOT, env=env, text=True, timeout=60))


def test_the_page_starts_a_shard_where_its_clients_call():
    command, given = parse(BLOCKS[0][1].split()[1:], {})
    assert (command, given["listen"]) == ("shard", ADDRESS)
