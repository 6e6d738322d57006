"""What one caller can make a real shard hold, and that nothing it sends reaches another."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardline_proto import shard_pb2 as pb
from shardline_proto import tgi_pb2 as tgi
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_shard.service.callers import Callers
from tests.shard.test_protocol import COUNT, Batch, endless, status_of, text_of
from tests.support.certificates import Authority
from tests.support.processes import Http, Shard, wait_until
from tests.support.tgi_router import TgiRouter

CAP = 2


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def shard(scripted_model, authority):
    flags = ("--max-requests-per-caller", CAP, *authority.shard_flags("shard.test"))
    with Shard(scripted_model, *flags) as shard:
        shard.stub = ShardStub(authority.channel(shard.address, "shard.test", "fixture.test"))
        yield shard.ready()
        assert "Traceback" not in shard.log


@pytest.fixture
def callers(shard, authority, request):
    """Two that no other test has used."""
    names = (f"{n}.{abs(hash(request.node.name))}.test" for n in "ab")
    channels = [authority.channel(shard.address, "shard.test", name) for name in names]
    yield [SimpleNamespace(channel=each, stub=ShardStub(each)) for each in channels]
    for channel in channels:
        channel.close()


def free_requests(caller):
    return caller.stub.Describe(pb.DescribeRequest()).status.free_requests


def generate(caller):
    return text_of(caller.stub.Generate(pb.Request(text=" one")))


def test_without_a_certificate_a_caller_is_its_address_whatever_its_port():
    known = Callers(CAP)
    peers = ("ipv4:127.0.0.1:1", "ipv4:127.0.0.1:2", "ipv6:%5B::1%5D:1", "unix:", "unix:/a")
    contexts = [SimpleNamespace(peer=lambda p=p: p, peer_identities=lambda: None) for p in peers]
    found = [known.find(context) for context in contexts]
    assert [found.index(caller) for caller in found] == [0, 0, 2, 3, 3]


def test_a_caller_at_its_cap_is_told_so_and_others_go_on(callers):
    greedy, other = callers
    stream = greedy.stub.Generate(endless())
    next(stream)
    batch = Batch(greedy, endless(1), endless(2))
    assert [a.error.code for a in batch.admissions] == [0, pb.ERROR_CODE_BUSY]
    assert not batch.add(endless(1))[0].HasField("error")  # a retry
    code, message = status_of(lambda: generate(greedy))
    assert code == StatusCode.RESOURCE_EXHAUSTED
    assert "--max-requests-per-caller (2)" in message
    assert (free_requests(greedy), free_requests(other), generate(other)) == (0, CAP, COUNT)
    stream.cancel()
    batch.filter(close=True)
    wait_until(lambda: free_requests(greedy) == CAP)


def test_a_batch_id_is_of_no_use_to_another_caller(callers):
    batch = Batch(callers[0], pb.Request(text=" one"))
    closing = pb.FilterRequest(batch_id=batch.id, close=True)
    assert status_of(lambda: callers[1].stub.Filter(closing))[0] == StatusCode.NOT_FOUND
    assert text_of(batch.finish()[0]) == COUNT


@pytest.mark.parametrize("version", [2, 3])
def test_tgi_callers_with_the_same_ids_do_not_reach_each_other(callers, version):
    one, other = (TgiRouter(caller.channel, version) for caller in callers)
    held = one.prefill(one.request(0, " one")).batch
    for call in (lambda: other.decode(held), lambda: other.filter(held.id)):
        assert status_of(call)[0] == StatusCode.NOT_FOUND
    other.clear(held.id)
    other.clear()
    assert other.run(other.request(0, " red"))[0].text == " green blue"
    assert one.finish(held)[0].text == COUNT


def test_tgi_requests_and_others_count_towards_one_cap(callers):
    greedy, other = (TgiRouter(caller.channel, 3) for caller in callers)
    batch = Batch(callers[0], endless())
    greedy.prefill(greedy.endless(0))
    code, message = status_of(lambda: greedy.prefill(greedy.endless(1), batch_id=1))
    assert code == StatusCode.RESOURCE_EXHAUSTED
    assert "room for 0 of the 2" in message
    assert batch.add(endless(1))[0].error.code == pb.ERROR_CODE_BUSY
    assert other.run(other.request(0, " one"))[0].text == COUNT
    greedy.clear()
    assert free_requests(callers[0]) == CAP - 1  # ClearCache has left the other service's batch
    batch.filter(close=True)


def test_tgi_calls_need_the_client_certificate_too(shard, authority):
    trusting = grpc.ssl_channel_credentials(authority.path.read_bytes())
    options = [("grpc.ssl_target_name_override", "shard.test"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(shard.address, trusting, options) as anonymous:
        for channel in (anonymous, shard.channel):
            assert status_of(TgiRouter(channel, 3).clear)[0] == StatusCode.UNAVAILABLE


def test_ended_requests_cannot_pile_up_unconfirmed(callers):
    batch = Batch(callers[0])
    for n in range(2 * CAP):
        assert not batch.add(pb.Request(id=n, text="x", max_new_tokens=1))[0].HasField("error")
        wait_until(lambda n=n: len(batch.peek().outputs) == n + 1)
    assert batch.add(endless(9))[0].error.code == pb.ERROR_CODE_BUSY
    batch.decode()
    assert batch.decode().status.free_requests == CAP


def test_open_batches_are_limited(callers):
    batches = [Batch(callers[0]) for _ in range(256)]
    assert status_of(lambda: Batch(callers[0]))[0] == StatusCode.RESOURCE_EXHAUSTED
    batches[0].filter(close=True)
    assert all(Batch(caller).id for caller in callers)


@pytest.mark.parametrize(("count", "size"), [(CAP + 512 + 1, 0), (9, 4 * 10**6)])
def test_calls_in_progress_are_limited_in_number_and_in_bytes(callers, count, size):
    watch = health_pb2_grpc.HealthStub(callers[0].channel).Watch
    request, held = health_pb2.HealthCheckRequest(service="x" * size), []
    for _ in range(count - 1):
        held.append(watch(request))
        next(held[-1])
    assert status_of(lambda: next(watch(request)))[0] == StatusCode.RESOURCE_EXHAUSTED
    assert generate(callers[1]) == COUNT


def test_huge_messages_and_lists_are_refused(callers):
    stub, batch = callers[0].stub, Batch(callers[0])
    for call, code in (
        (lambda: batch.add(pb.Request(text="x" * 2**22)), StatusCode.RESOURCE_EXHAUSTED),
        (lambda: batch.add(*[pb.Request()] * 1025), StatusCode.INVALID_ARGUMENT),
        (lambda: batch.filter(drop_ids=range(2**16 + 1)), StatusCode.INVALID_ARGUMENT),
        (lambda: next(stub.Generate(pb.Request(prompt_ids=[7] * 10**6))), StatusCode.OUT_OF_RANGE),
    ):
        assert status_of(call)[0] == code
    resumed = pb.Request(text="x", generated_ids=[7] * 10**6)
    assert batch.add(resumed)[0].error.code == pb.ERROR_CODE_NEVER_FITS


def test_a_router_queues_what_is_beyond_its_cap(shard, authority):
    tls = (*authority.caller_flags("router.test"), "--shard-tls-name", "shard.test")
    with Http("router", "--shard", shard.address, *tls) as router, ThreadPoolExecutor(12) as pool:
        replies = pool.map(router.ready().generate, [" one"] * 12)
        assert [reply["generated_text"] for reply in replies] == [COUNT] * 12


SCALARS = {
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_BYTES: st.binary(max_size=4),
    Field.TYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
    Field.TYPE_DOUBLE: st.floats(0, 1) | st.floats(),
    Field.TYPE_ENUM: st.integers(-1, 3),
    Field.TYPE_SINT32: st.integers(-(2**31), 2**31 - 1),
    Field.TYPE_STRING: st.text(max_size=20),
    Field.TYPE_UINT32: st.integers(0, 256) | st.integers(0, 2**32 - 1),
    Field.TYPE_UINT64: st.integers(0, 2) | st.integers(0, 2**64 - 1),
}


def any_fields(descriptor):
    def values(field):
        if field.message_type and field.message_type.GetOptions().map_entry:
            return st.dictionaries(*map(values, field.message_type.fields), max_size=4)
        one = any_fields(field.message_type) if field.message_type else SCALARS[field.type]
        return st.lists(one, max_size=4) if field.is_repeated else one

    return st.fixed_dictionaries({}, optional={f.name: values(f) for f in descriptor.fields})


METHODS = pb.DESCRIPTOR.services_by_name["Shard"].methods
CALLS = st.one_of(st.tuples(st.just(m), any_fields(m.input_type)) for m in METHODS)
RUNNABLE = st.fixed_dictionaries(
    {"text": st.text(min_size=1), "sampling": any_fields(pb.Sampling.DESCRIPTOR)}
)


def test_nothing_that_a_caller_sends_disturbs_a_bystander(shard, callers):
    (sender, bystander), is_over = callers, Event()

    def stand_by():
        while not is_over.wait(0.01):
            outputs = bystander.stub.Generate(pb.Request(text="x", max_new_tokens=100))
            tokens = [(t.position, t.text) for output in outputs for t in output.tokens]
            assert tokens == list(enumerate("x" * 100))

    def send(method, data):
        call = sender.channel.unary_stream(f"/shardline.v1.Shard/{method}")(data, timeout=30)
        with suppress(grpc.RpcError):
            if next(call) and method == "Generate":
                call.cancel()
            list(call)
        assert call.code() not in (StatusCode.UNKNOWN, StatusCode.UNAVAILABLE), call.details()
        assert call.code() != StatusCode.DEADLINE_EXCEEDED

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(CALLS, RUNNABLE, st.binary(max_size=40), st.integers(0, 60))
    def send_anything(call, runnable, noise, at):
        method, fields = call
        batch = Batch(sender, pb.Request(**runnable))
        if "batch_id" in method.input_type.fields_by_name:
            fields = {"batch_id": batch.id} | fields
        data = getattr(pb, method.input_type.name)(**fields).SerializeToString()
        for each in (data, noise, data[:at] + noise + data[at:]):
            send(method.name, each)
        with suppress(grpc.RpcError):
            batch.filter(close=True)

    with ThreadPoolExecutor(1) as pool:
        standing = pool.submit(stand_by)
        try:
            send_anything()
        finally:
            is_over.set()
        standing.result()
    assert shard.describe().status.phase == pb.PHASE_READY


def test_any_tgi_request_runs_or_is_refused_and_clearing_frees_all(callers):
    def fields_of(kind):
        return any_fields(kind.DESCRIPTOR)

    plausible = st.fixed_dictionaries(
        {
            "inputs": st.text(min_size=1),
            "parameters": fields_of(tgi.NextTokenChooserParameters),
            "stopping_parameters": st.fixed_dictionaries({"max_new_tokens": st.integers(1, 3)}),
        }
    )

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([2, 3]), fields_of(tgi.Request), plausible, st.booleans())
    def send_anything(version, anything, runnable, is_mixed):
        router = TgiRouter(callers[0].channel, version)
        try:
            router.decode(
                router.prefill(tgi.Request(**(anything if is_mixed else {}) | runnable)).batch
            )
        except grpc.RpcError as error:
            refusals = (StatusCode.INVALID_ARGUMENT, StatusCode.OUT_OF_RANGE, StatusCode.NOT_FOUND)
            if error.code() not in refusals:
                raise
        router.clear()
        assert free_requests(callers[0]) == CAP

    send_anything()
