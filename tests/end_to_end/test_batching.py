"""The queue, cancellation, and what passes between a real router and a real shard."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from shardline_proto import shard_pb2 as pb
from tests.support.processes import Http, Shard, wait_until
from tests.support.streams import ENDLESS, events, pending_request

COUNT = " two three four five six seven"


def wait_for_gauges(router, queued, running):
    def reached():
        gauges = router.gauges()
        counts = gauges["tgi_queue_size"], gauges["tgi_batch_current_size"]
        return counts == (queued, running) and bool(gauges["shardline_kv_used_tokens"]) == bool(
            running
        )

    wait_until(reached)


class Recorder(grpc.GenericRpcHandler):
    """Passes calls on to a shard, and notes their names."""

    def __init__(self, channel):
        self.channel, self.names = channel, set()

    def service(self, call):
        self.names.add(name := call.method.rpartition("/")[2])
        if name == "DecodeStream":
            forward = self.channel.stream_stream(call.method)
            return grpc.stream_stream_rpc_method_handler(lambda data, _: forward(data))
        if name in ("Tokenizer", "Generate"):
            forward = self.channel.unary_stream(call.method)
            return grpc.unary_stream_rpc_method_handler(lambda data, _: forward(data))
        forward = self.channel.unary_unary(call.method)
        return grpc.unary_unary_rpc_method_handler(lambda data, _: forward(data))


def test_the_router_batches_by_hand_and_never_calls_generate(scripted_shard):
    recorder = Recorder(scripted_shard.channel)
    proxy = grpc.server(ThreadPoolExecutor(8), [recorder])
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    with Http("router", "--shard", address) as router:
        with pending_request(router.ready(), "/generate_stream", ENDLESS):
            assert router.generate(" one")["generated_text"] == COUNT
        wait_for_gauges(router, 0, 0)
    proxy.stop(0)
    driving = {"Prefill", "Decode", "DecodeStream", "Filter"}
    assert recorder.names == {"Describe", "Tokenizer", "Warmup", *driving}


def test_a_prompt_of_one_token_is_served(scripted):
    reply = scripted.generate(" red one", truncate=1, decoder_input_details=True)
    assert (len(reply["details"]["prefill"]), reply["generated_text"]) == (1, COUNT)


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_client_that_leaves_stops_its_work_and_frees_its_place(scripted, scripted_shard, path):
    with pending_request(scripted, path, ENDLESS):
        wait_for_gauges(scripted, 0, 1)
    before = scripted_shard.describe().counters.steps
    wait_for_gauges(scripted, 0, 0)
    after = scripted_shard.describe()
    assert after.status.num_requests == 0
    assert after.counters.steps - before <= 3 * after.limits.max_outputs_ahead


def test_a_client_that_leaves_during_its_prefill_is_dropped_alone(scripted, scripted_shard):
    before = scripted_shard.describe().counters.computed_tokens
    body = {"inputs": "x", "parameters": {"max_new_tokens": 2000, "details": True}}
    neighbour = scripted.post("/generate_stream", body, stream=True)
    with pending_request(scripted, "/generate", {"inputs": "z" * 120_000}):
        wait_until(lambda: scripted_shard.describe().status.kv_tokens_used > 120_000)
    assert events(neighbour)[-1]["generated_text"] == "x" * 2000
    wait_for_gauges(scripted, 0, 0)
    assert scripted_shard.describe().counters.computed_tokens - before < 100_000


def test_requests_queue_for_a_full_shard_and_the_rest_get_429(scripted_shard):
    limit = ("--max-concurrent-requests", 10)
    with (
        Http("router", "--shard", scripted_shard.address, *limit) as router,
        ExitStack() as clients,
    ):
        for _ in range(8):  # the shard's batch size
            clients.enter_context(pending_request(router.ready(), "/generate", ENDLESS))
        wait_for_gauges(router, 0, 8)
        queued = router.post("/generate_stream", {"inputs": " one"}, stream=True)
        with pending_request(router, "/generate", ENDLESS):
            wait_for_gauges(router, 2, 8)
            for path in ("/generate", "/generate_stream"):
                refused = router.post(path, {"inputs": " one"})
                assert (refused.status_code, refused.json()["error_type"]) == (429, "overloaded")
                assert refused.headers["Retry-After"] == "1"
            assert (router.get("/live").status_code, router.get("/health").status_code) == (
                200,
                200,
            )
        wait_for_gauges(router, 1, 8)
        clients.close()
        assert events(queued)[-1]["generated_text"] == COUNT
        wait_for_gauges(router, 0, 0)


@pytest.mark.slow
def test_huge_prompts_hold_up_neither_other_requests_nor_health(scripted):
    huge = {"inputs": "1" * 1_990_000 + " one", "parameters": {"truncate": 2}}
    with ThreadPoolExecutor(2) as pool:  # as many as the router has tokenising threads
        pending = [pool.submit(scripted.post, "/generate", huge) for _ in range(2)]
        for _ in range(5):
            assert scripted.get("/health").status_code == 200
            assert scripted.generate(" one")["generated_text"] == COUNT
        assert not any(each.done() for each in pending)
        assert [each.result().json() for each in pending] == [{"generated_text": COUNT}] * 2


def test_a_crowd_of_large_bodies_is_answered_in_turn(tiny):
    with ThreadPoolExecutor(12) as pool:
        replies = pool.map(lambda _: tiny.post("/generate", {"inputs": "y" * 10**6}), range(12))
        assert [reply.status_code for reply in replies] == [422] * 12


def test_a_large_body_gives_up_its_turn_once_it_is_running(scripted):
    large = {"inputs": "x" * 100_000, "parameters": ENDLESS["parameters"] | {"truncate": 2}}
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(pending_request(scripted, "/generate", large))
        wait_for_gauges(scripted, 0, 4)
    wait_for_gauges(scripted, 0, 0)


def test_a_direct_caller_is_not_starved_by_a_busy_router(scripted_model):
    with (
        Shard(scripted_model, "--max-batch-total-tokens", 256) as shard,
        Http("router", "--shard", shard.address) as router,
        ThreadPoolExecutor(10) as pool,
    ):

        def keep_busy(length):
            for _ in range(2000):
                if not done.is_set():
                    router.generate("x", max_new_tokens=length)

        done = threading.Event()
        router.ready()
        clients = [pool.submit(keep_busy, 20 + index) for index in range(10)]
        wait_until(lambda: router.gauges()["tgi_batch_current_size"] > 4)
        try:
            whole_cache = pb.Request(prompt_ids=[77] * 250, max_new_tokens=2)
            assert len(list(shard.stub.Generate(whole_cache, timeout=60))) == 2
            assert not any(client.done() for client in clients)
        finally:
            done.set()


def test_the_router_process_has_no_torch_in_it(tiny):
    tiny.generate("x", max_new_tokens=1)
    maps = {role: Path(f"/proc/{p.pid}/maps").read_text() for role, p in tiny.children().items()}
    assert {role: "libtorch" in text for role, text in maps.items()} == {
        "router": False,
        "shard": True,
    }


@pytest.mark.slow
def test_an_output_past_grpcs_default_size_reaches_its_client(scripted_model):
    flags = "--max-batch-prefill-tokens", 4096, "--max-top-n-tokens", 100
    with Http("serve", "--model-id", scripted_model, *flags) as server:
        options = {"decoder_input_details": True, "top_n_tokens": 100, "max_new_tokens": 1}
        assert len(server.ready().generate("x" * 4000, **options)["details"]["prefill"]) > 4000
