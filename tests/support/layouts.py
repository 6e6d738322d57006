"""Check a host's replicas, and what `compile` and `verify` do on a device."""

import re

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub
from tests.support.models import Reference
from tests.support.processes import Process, wait_until
from tests.support.served import assert_serves

START_TIMEOUT_S = 800  # for two dozen processes that share a core or two


def assert_each_replica_serves(server, model, count):
    """Through the router, and then each alone, since the router need not have used them all."""

    def all_ready():
        assert server.popen.poll() is None
        return server.log.count("Ready: serving") == count

    wait_until(all_ready, START_TIMEOUT_S)
    assert_serves(server, model, [f"Client {number} asks" for number in range(2 * count)])

    ready = r'shardline_shard_state\{shard="(.*?)",state="ready"\} 1'
    addresses = re.findall(ready, server.get("/metrics").text)
    assert len(addresses) == count
    reference, request = Reference(model), pb.Request(prompt_ids=[5, 6, 7], max_new_tokens=3)
    for address in addresses:
        with grpc.insecure_channel(address) as channel:
            outputs = ShardStub(channel).Generate(request, timeout=120)
            tokens = [token for output in outputs for token in output.tokens]
        assert len(tokens) == 3
        reference.assert_greedy([5, 6, 7], [t.id for t in tokens], [t.logprob for t in tokens])
    assert "Restarting" not in server.log


def compile_and_verify(*arguments, env):
    """The two commands' logs, with their lines joined."""
    logs = []
    for command in "compile", "verify":
        with Process(command, *arguments, env=env) as process:
            assert process.wait_for_exit() == 0
            logs.append(" ".join(process.log.split()))
    report = logs[1].split("```")[1]
    assert ("PASSED" in report, report.count(" pass ")) == (True, 6)
    return logs
