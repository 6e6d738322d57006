"""No caller's pace or input holds what a shard's other callers need."""

import asyncio
import socket
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest
from grpc import StatusCode

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import ErrorCode, RequestError
from shardline_shard.base.phases import Phase
from shardline_shard.service.callers import SPARE_CALLS, Caller
from shardline_shard.service.gate import CALLER
from shardline_shard.service.servicer import PATIENCE_S, Servicer
from shardline_shard.service.wire import has_more_fields
from tests.shard.test_protocol import COUNT, Batch, status_of, text_of
from tests.support.altered import after
from tests.support.certificates import Authority
from tests.support.processes import Shard, peak_megabytes, wait_until

SLOTS, CAP, TOTAL = 2, 8, 4096
HASTE = """
from shardline_shard.service import gate
from shardline_shard.service import server
gate.MESSAGE_TIMEOUT_S = 2
server.OPTIONS = [(name, 5000 if "handshake" in name else value) for name, value in server.OPTIONS]
"""


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def shard(scripted_model, authority):
    flags = (
        *("--max-batch-size", SLOTS, "--max-requests-per-caller", CAP, "--batch-lease", 2),
        *("--max-total-tokens", TOTAL, "--max-batch-total-tokens", TOTAL),
        *authority.shard_flags("shard.test"),
    )
    with Shard(scripted_model, *flags, command=after(HASTE)) as shard:
        shard.stub = ShardStub(authority.channel(shard.address, "shard.test", "other.test"))
        yield shard.ready()
        assert "Traceback" not in shard.log


@pytest.fixture
def caller(shard, authority, request):
    name = f"{abs(hash(request.node.name))}.test"
    with authority.channel(shard.address, "shard.test", name) as channel:
        yield SimpleNamespace(channel=channel, stub=ShardStub(channel), name=name)
    wait_until(lambda: shard.describe().status.num_requests == 0)


@pytest.mark.slow
def test_a_connection_or_a_call_that_stays_silent_is_ended(shard, caller):
    host, _, port = shard.address.rpartition(":")
    is_over = threading.Event()
    with socket.create_connection((host, port), timeout=30) as silent:
        calls = [
            caller.channel.stream_stream(f"/shardline.v1.Shard/{name}")(
                iter(lambda: is_over.wait(), True), timeout=30
            )
            for name in ("Prefill", "DecodeStream")
        ]
        assert all("No whole message arrived" in call.details() for call in calls)
        assert silent.recv(1) == b""
    is_over.set()


def test_millions_of_requests_are_refused_before_they_are_parsed(shard, caller):
    before = peak_megabytes(shard.popen)
    prefill = caller.channel.unary_unary("/shardline.v1.Shard/Prefill")
    code, message = status_of(
        lambda: prefill(b"\x12\x00" * 2**21, compression=grpc.Compression.Gzip)
    )
    assert (code, "Send several calls" in message) == (StatusCode.INVALID_ARGUMENT, True)
    inflating = status_of(lambda: prefill(bytes(2**27), compression=grpc.Compression.Gzip))
    assert inflating[0] == StatusCode.RESOURCE_EXHAUSTED
    assert peak_megabytes(shard.popen) < before + 60


def test_fields_are_counted_wherever_a_list_of_messages_can_be():
    def is_too_many(message, most=100):
        return has_more_fields(message.SerializeToString(), message.DESCRIPTOR, most)

    chunks = {"input_chunks": {"chunks": [{}] * 101}}
    assert is_too_many(tgi.PrefillRequest(batch={"requests": [chunks]}))
    assert is_too_many(tgi.DecodeRequest(batches=[{}] * 101))
    large = {"prompt_ids": range(999), "sampling": {"logit_bias": dict.fromkeys(range(999), 1)}}
    assert not is_too_many(pb.PrefillRequest(requests=[large] * 100))
    assert is_too_many(pb.PrefillRequest(requests=[large] * 101))


def endless_here(request_id=0):
    return pb.Request(id=request_id, text="x", max_new_tokens=TOTAL - 100)


@pytest.mark.slow
def test_one_callers_many_generates_do_not_all_come_before_anothers(shard, caller):
    def keep_collecting(seconds):
        for _ in range(4):
            held.decode()
            time.sleep(seconds / 4)

    held = Batch(caller, *map(endless_here, range(SLOTS)))
    waiting = [caller.stub.Generate(endless_here()) for _ in range(CAP - SLOTS)]
    keep_collecting(0.4)
    mine = shard.stub.Generate(pb.Request(text=" one"), timeout=60)
    keep_collecting(PATIENCE_S + 0.4)
    before = shard.describe().counters.computed_tokens
    held.filter(close=True)
    assert text_of(mine) == COUNT
    assert shard.describe().counters.computed_tokens - before < TOTAL
    assert all(call.cancel() for call in waiting)


@pytest.mark.parametrize("has_running", [False, True])
async def test_a_long_wait_for_room_holds_up_others_unless_it_may_be_for_ones_own(
    monkeypatch, has_running
):
    def no_room(message, read):
        raise RequestError(ErrorCode.BUSY, "no room")

    monkeypatch.setattr("shardline_shard.service.servicer.PATIENCE_S", -1)
    shard = SimpleNamespace(config=ShardConfig("m"), phase=Phase.READY, is_stalled=False)
    servicer, waiter = Servicer(shard), Caller(CAP)
    waiter.batches["id"] = Mock(running={0: None} if has_running else {})
    CALLER.set(waiter)
    batch = SimpleNamespace(members={}, add=no_room)
    waiting = asyncio.create_task(servicer.wait_for_room(batch, pb.Request(), None))
    await asyncio.sleep(0)
    assert servicer._must_give_way(waiter)
    assert servicer._must_give_way(Caller(CAP)) is not has_running
    waiting.cancel()


@pytest.mark.slow
def test_a_caller_that_renews_its_lease_and_collects_nothing_loses_a_full_shard(shard, caller):
    idle = Batch(caller, *map(endless_here, range(SLOTS)))
    mine = shard.stub.Generate(pb.Request(text=" one"), timeout=30)
    wait_until(lambda: idle.peek().num_unfinished == 0)
    assert text_of(mine) == COUNT
    error = idle.peek().outputs[-1].error
    assert (error.retryable, "too slowly" in error.message) == (True, True)


def test_a_call_counts_until_its_reply_has_been_taken(shard, authority, caller):
    """Python's client takes every unary reply, but reads a stream only when asked."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1)]
    options += [("grpc.ssl_target_name_override", "shard.test"), ("grpc.enable_http_proxy", 0)]
    cert, key = authority.issue(caller.name)
    tls = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (authority.path, key, cert)))
    with grpc.secure_channel(shard.address, tls, options) as unread:
        describe = unread.unary_stream("/shardline.v1.Shard/Describe")
        calls = [describe(b"") for _ in range(CAP + SPARE_CALLS)]

        def is_refused():
            try:
                caller.stub.Describe(pb.DescribeRequest())
            except grpc.RpcError as error:
                return "calls in progress" in error.details()

        wait_until(is_refused)
        assert shard.describe().status.phase == pb.PHASE_READY
        assert [*calls[0]]
        wait_until(lambda: not is_refused())


async def test_hanging_up_on_tokenising_earns_no_second_thread():
    caller, begun, is_released = Caller(CAP), [], threading.Event()

    def work(number):
        begun.append(number)
        is_released.wait(30)

    for number in range(3):
        task = asyncio.create_task(caller.in_thread(work, number))
        await asyncio.sleep(0.02)
        task.cancel()
    is_released.set()
    await caller.in_thread(work, 3)
    assert begun == [0, 3]
