"""Routers find shards by name, over mutual TLS, and place requests on them.

A router that is given a name runs with a private /etc/hosts, and with no other source of names.
"""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_router.shards.channel import open_channel
from tests.support.certificates import Authority
from tests.support.processes import Http, Process, Shard, wait_until
from tests.support.streams import ENDLESS, pending_request

NAME, FIRST, SECOND = "shards.test", "127.0.0.2", "127.0.0.3"
COUNT = " two three four five six seven"
MOUNT = 'mount --bind "$0/hosts" /etc/hosts && mount --bind "$0/nsswitch" /etc/nsswitch.conf'


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def shards(scripted_model, authority):
    """Two on one port, as the pods of a Service are."""
    flags = authority.shard_flags(NAME)
    with (
        Shard(scripted_model, *flags, listen=f"{FIRST}:0") as first,
        Shard(scripted_model, *flags, listen=first.address.replace(FIRST, SECOND)) as second,
    ):
        for shard in (first, second):
            shard.stub = ShardStub(authority.channel(shard.address, NAME, "fixture.test"))
        yield first.ready(), second.ready()


@pytest.fixture
def hosts(tmp_path):
    path = tmp_path / "hosts"
    path.touch()
    return path


@pytest.fixture
def router_for(shards, authority, hosts):
    (hosts.parent / "nsswitch").write_text("hosts: files\n")
    user = ["--map-root-user"] if os.geteuid() else []
    private = ["unshare", "--mount", *user, "sh", "-c", f'{MOUNT} && exec "$@"', hosts.parent]
    if (trial := subprocess.run([*private, "true"], capture_output=True, text=True)).returncode:
        reason = f"mount namespaces are not allowed: {trial.stderr.strip()}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    def start(*names, flags=()):
        port = shards[0].address.rpartition(":")[2]
        return Http(
            *("router", *(f"--shard={name}:{port}" for name in names)),
            *(*authority.caller_flags("router.test"), *flags),
            command=(*private, sys.executable, "-m", "shardline"),
            env={"RESOLV_MULTI": "on"},  # every line for a name, and not only the first
        )

    return start


def publish(hosts, *addresses, name=NAME):
    """In place and in one write, so that no look-up sees half of it."""
    with hosts.open("r+") as file:
        file.write("".join(f"{address} {name}\n" for address in addresses).ljust(500))


def loads(shards):
    return [shard.describe().status.num_requests for shard in shards]


def joined(router, count):
    wait_until(lambda: router.log.count("Ready: serving") == count, 60)
    return router


@contextmanager
def streams(router, count):
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(pending_request(router, "/generate_stream", ENDLESS))
        yield


def test_shards_join_and_leave_by_dns_while_the_router_serves(shards, hosts, router_for):
    with router_for(NAME) as router:
        router.wait_for_log(f"Cannot resolve {NAME}")
        publish(hosts, FIRST)
        with streams(joined(router, 1), 1):
            wait_until(lambda: loads(shards) == [1, 0])
            one_shard = router.gauges()["shardline_kv_capacity_tokens"]
            publish(hosts, SECOND)
            router.wait_for_log(f"{FIRST}.* has left DNS")
            with streams(joined(router, 2), 3):
                wait_until(lambda: loads(shards) == [1, 3])
                both = router.gauges()["shardline_kv_capacity_tokens"]
        wait_until(lambda: router.gauges()["shardline_kv_capacity_tokens"] == both - one_shard)
        publish(hosts)
        wait_until(lambda: router.log.count("Cannot resolve") == 2)
        assert router.generate(" one")["generated_text"] == COUNT
        assert "Lost" not in router.log


def test_a_shard_with_two_names_or_two_addresses_is_used_once(hosts, router_for):
    publish(hosts, FIRST, f"::ffff:{FIRST}", name=f"{NAME} localhost")
    with router_for(NAME, "localhost", "missing.test", flags=("--shard-tls-name", NAME)) as router:
        router.ready().wait_for_log("are one shard")
        assert router.log.count("Ready: serving") == 1
        in_use = router.wait_for_log(r"from the shard at \[?(\S+?)\]?:\d+\n")[1]
        publish(hosts, *{FIRST, f"::ffff:{FIRST}"} - {in_use}, name=f"{NAME} localhost")
        assert joined(router, 2).generate(" one")["generated_text"] == COUNT
        assert router.log.count("Cannot resolve missing.test") == 1


def test_routers_share_shards_by_load_and_a_frozen_one_holds_up_no_other(shards, hosts, router_for):
    publish(hosts, FIRST, SECOND)
    wait_until(lambda: loads(shards) == [0, 0])
    shards[0].popen.send_signal(signal.SIGSTOP)
    with router_for(NAME) as one, router_for(NAME) as other:
        try:
            assert one.ready().generate(" one")["generated_text"] == COUNT
            assert "Cannot use" not in one.log  # which a wait for its deadline would have logged
        finally:
            shards[0].popen.send_signal(signal.SIGCONT)
        with streams(joined(one, 2), 1):
            wait_until(lambda: joined(other, 2).gauges()["shardline_kv_used_tokens"])
            with streams(other, 1), ThreadPoolExecutor(8) as pool:
                wait_until(lambda: loads(shards) == [1, 1])
                replies = pool.map(lambda router: router.generate(" one"), [one, other] * 4)
                assert [reply["generated_text"] for reply in replies] == [COUNT] * 8


def test_a_prompt_goes_to_the_shard_that_has_its_prefix(shards, authority):
    def cached_tokens(prompt):
        reply = router.post("/v1/completions", {"prompt": prompt, "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = (*authority.caller_flags("router.test"), "--shard-tls-name", NAME)
    wait_until(lambda: loads(shards) == [0, 0])
    with Http("router", *(f"--shard={shard.address}" for shard in shards), *flags) as router:
        with streams(joined(router, 2), 1):  # so that the prompt goes to the second choice
            wait_until(lambda: sum(loads(shards)) == 1)
            assert cached_tokens("1" * 300 + "a") == 0
        wait_until(lambda: router.gauges()["shardline_kv_used_tokens"] == 0)
        assert cached_tokens("1" * 300 + "b") >= 256


def test_every_tls_mismatch_is_said_with_the_flag_to_check(
    shards, scripted_shard, authority, tmp_path
):
    secure, stranger, name = shards[0].address, Authority(tmp_path), ("--shard-tls-name", NAME)
    ours, theirs = authority.caller_flags("router.test"), stranger.caller_flags("router.test")
    cases = (
        (secure, (), "give --shard-tls-ca"),
        (scripted_shard.address, ours, "The shard needs a current --tls-cert"),
        (secure, ours, "or --shard-tls-name"),
        (secure, (*theirs, *name), "that --shard-tls-ca has signed"),
        (secure, (*ours[:2], *name), "give --shard-tls-cert"),
        (secure, (*ours[:2], *theirs[2:], *name), "must have signed --shard-tls-cert"),
    )
    with ExitStack() as stack:
        routers = [stack.enter_context(Http("router", "--shard", a, *f)) for a, f, _ in cases]
        for router, (_, _, hint) in zip(routers, cases, strict=True):
            assert hint in router.wait_for_log("Cannot use the shard.*")[0]
            assert router.get("/health").status_code == 503


def test_health_speaks_tls_with_and_without_a_client_certificate(shards, authority, scripted_model):
    mutual = (*authority.caller_flags("probe.test"), "--shard-tls-name", NAME)
    with (
        Shard(scripted_model, *authority.shard_flags("127.0.0.1")[:4]) as open_to_all,
        Process("health", open_to_all.address, "--live", *mutual[:2]) as anonymous,
        Process("health", shards[0].address, *mutual) as known,
        Process("health", shards[0].address) as plain,
    ):
        assert [each.wait_for_exit() for each in (anonymous, known, plain)] == [0, 0, 1]
        assert "give --shard-tls-ca" in plain.log


@pytest.mark.slow
def test_each_end_gives_up_a_connection_whose_peer_has_gone_silent(scripted_shard):
    """A relay that takes what is sent and passes nothing on, so that TCP itself sees no fault."""

    async def go_silent():
        is_cut, ends = False, []

        async def carry(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(2**16):
                    if not is_cut:
                        writer.write(data)

        async def relay(near_reader, near_writer):
            far_reader, far_writer = await asyncio.open_connection(
                *scripted_shard.address.split(":")
            )
            ways = (near_reader, far_writer), (far_reader, near_writer)
            ends.extend(asyncio.create_task(carry(*way)) for way in ways)

        async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            async with open_channel(f"127.0.0.1:{port}", None, None) as channel:
                watch = HealthStub(channel).Watch(HealthCheckRequest())
                await watch.read()
                await asyncio.sleep(2)  # until the pings that measure bandwidth are over
                is_cut = True
                return await asyncio.wait(ends, timeout=50)  # gRPC's own default takes over 60

    closed, still_open = asyncio.run(go_silent())
    assert (len(closed), len(still_open)) == (2, 0)
