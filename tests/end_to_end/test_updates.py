"""From a training run to a reply, over HTTP, with real processes."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from shardline_proto import shard_pb2 as pb
from tests.support.adapters import ATTENTION, save_adapters
from tests.support.models import Reference, edit_json, save_tiny
from tests.support.processes import Http, Shard, wait_until
from tests.support.streams import events
from tests.support.tokenizers import byte_level
from tests.support.updating import ALL_LINEAR

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ASK = {"prompt": "The fox", "temperature": 0, "logprobs": 0, "ignore_eos": True}


def ask(server, reference=None, **fields):
    """Returns the reply's version. `reference` may be one for each version."""
    reply = server.post(
        "/v1/completions", ASK | {"max_tokens": 6, "return_token_ids": True} | fields
    )
    assert reply.status_code == 200, reply.text
    version, [choice] = reply.headers["x-model-version"], reply.json()["choices"]
    assert reply.json()["system_fingerprint"].endswith(version)
    if reference:
        own = reference[version] if isinstance(reference, dict) else reference
        scores = choice["logprobs"]["token_logprobs"]
        own.assert_greedy(choice["prompt_token_ids"], choice["token_ids"], scores)
    return version


def load(server, name, path, **fields):
    return server.post(
        "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)} | fields
    )


def update(server, path):
    return server.post("/update_weights_from_disk", {"model_path": str(path)})


def restart(server, name):
    count = server.log.count("Ready: serving") + server.log.count("Cannot use")
    server.children()[name].kill()
    wait_until(lambda: server.log.count("Ready: serving") + server.log.count("Cannot use") > count)


@contextmanager
def under_load(work, clients=4):
    """Gives the results so far. None of the calls may fail."""
    results, stop = [], threading.Event()

    def loop():
        while not stop.is_set():
            results.append(work())

    with ThreadPoolExecutor(clients) as pool:
        loops = [pool.submit(loop) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
            for each in loops:
                each.result()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    save_tiny(root / "base")
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = "--update-root", root, "--replicas", 2, "--logprobs-mode", "processed_logprobs"
    with Http("serve", root / "base", *flags, "--max-loras", 4) as server:
        wait_until(lambda: server.ready().log.count("Ready: serving") == 2)
        yield server


def test_the_routes_are_off_by_default_and_need_the_key(scripted, scripted_shard, tmp_path):
    for path in "/v1/load_lora_adapter", "/update_weights_from_disk", "/pause":
        assert (reply := scripted.post(path, {})).status_code == 404
        assert "--update-root" in reply.text
    flags = "--shard", scripted_shard.address, "--update-root", tmp_path, "--api-key", "k"
    with Http("router", *flags) as router:
        assert load(router.ready(), "a", "b").status_code == router.get("/server_info").status_code
        assert router.post("/pause", {}).status_code == 401
        body, key = {"model_path": "b"}, {"Authorization": "Bearer k"}
        reply = router.post("/update_weights_from_disk", body, headers=key)
        assert "started without --update-root" in reply.json()["message"]
        assert "NCCL" in router.post("/init_weight_transfer_engine", {}, headers=key).text


def test_an_adapter_is_loaded_replaced_and_unloaded_on_every_replica(server, root):
    _, first = save_adapters(root / "base", root, run=ATTENTION)
    base = ask(server, first[""])
    version = load(server, "poet", "run").json()["version"]
    assert {ask(server, first["run"], model="poet") for _ in range(4)} == {f"{base}+{version}"}
    assert server.get("/info").json()["adapter_versions"] == {"poet": version}
    assert "load_inplace" in load(server, "poet", "run").text
    assert load(server, "tgi", "run").status_code == 422
    assert "outside --update-root" in load(server, "x", root.parent).text

    assert server.post("/pause?mode=keep&clear_cache=false", None).json() == {"is_paused": True}
    body = ASK | {"model": "poet", "max_tokens": 6, "stream": True}
    waiting = server.post("/v1/completions", body, stream=True)
    _, second = save_adapters(root / "base", root, run=ALL_LINEAR)
    assert load(server, "poet", root / "run", load_inplace=True).json()["version"] != version
    assert server.post("/pause?mode=abort", None).ok
    assert server.gauges()["tgi_queue_size"] == 1
    server.post("/resume", None)
    assert events(waiting)[0]["system_fingerprint"].endswith(version)
    ask(server, second["run"], model="poet")

    # Training overwrites the folder, and then both shards restart.
    save_adapters(root / "base", root, run=ATTENTION | {"r": 2})
    for name in "shard-0", "shard-1":
        restart(server, name)
    ask(server, second["run"], model="poet")

    assert server.post("/v1/unload_lora_adapter", {"lora_name": "poet"}).status_code == 200
    for path, body in ("completions", ASK | {"model": "poet"}), ("unload_lora_adapter", None):
        assert server.post(f"/v1/{path}", body or {"lora_name": "poet"}).status_code == 404
    assert "poet" not in server.get("/metrics").text
    assert ask(server, first[""]) == base


def test_a_pause_keeps_a_stream_whole_or_waits_for_it_or_ends_it(server):
    body = ASK | {"max_tokens": 500, "stream": True}
    whole = events(server.post("/v1/completions", body))
    for mode in "keep", "wait", "abort":
        stream = server.post("/v1/completions", body, stream=True)
        assert server.post(f"/pause?mode={mode}", None).ok
        assert server.gauges()["tgi_batch_current_size"] == 0
        assert server.get("/is_paused").json()["is_paused"]
        server.post("/resume", None)
        *chunks, _ = events(stream)
        if mode == "abort":
            assert "/pause" in chunks[-1]["error"]["message"]
        else:
            assert [c["choices"] for c in chunks] == [c["choices"] for c in whole[:-1]]
    assert server.post("/pause?mode=nap", None).status_code == 422


def test_a_trainer_gets_ids_and_the_samplers_own_logprobs(server, root):
    body = ASK | {"temperature": 0.5, "logprobs": 2, "max_tokens": 3, "return_token_ids": True}
    [choice] = server.post("/v1/completions", body | {"return_tokens_as_token_ids": True}).json()[
        "choices"
    ]
    ids, scores = choice["token_ids"], choice["logprobs"]
    rows = Reference(root / "base").logprobs(choice["prompt_token_ids"] + ids)[-4:-1]
    expected = (rows / 0.5).log_softmax(1)
    assert scores["token_logprobs"] == pytest.approx(expected[range(3), ids].tolist(), abs=2e-3)
    assert scores["tokens"] == [f"token_id:{each}" for each in ids]
    assert next(iter(scores["top_logprobs"][0])) == f"token_id:{expected[0].argmax()}"
    settings = server.get("/server_info").json()["vllm_config"]
    assert settings["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert settings["lora_config"]["max_loras"] == 4


def test_new_weights_arrive_under_load_and_outlive_a_restart(server, root):
    references = {ask(server): Reference(root / "base")}
    new, old = Reference(save_tiny(root / "next", seed=1)), [*references]
    known = type("Known", (dict,), {"__missing__": lambda *_: new})(references)
    with under_load(lambda: ask(server, known, max_tokens=40)) as versions:
        refused = update(server, save_tiny(root / "wide", hidden_size=96))
        assert (refused.status_code, refused.json()["success"]) == (400, False)
        wait_until(lambda: versions)
        version = update(server, "next").json()["version"]
        assert {ask(server, new) for _ in range(4)} == {version}
    assert {*old, version} >= set(versions)

    restart(server, "shard-0")
    assert {ask(server, new) for _ in range(4)} == {version}
    newer = Reference(save_tiny(root / "next", seed=2))
    restart(server, "shard-1")
    assert "has been overwritten" in server.log
    assert {ask(server, new) for _ in range(4)} == {version}
    count = server.log.count("Ready: serving")
    version = update(server, "next").json()["version"]
    wait_until(lambda: server.log.count("Ready: serving") > count)
    assert {ask(server, newer) for _ in range(4)} == {version}


@pytest.mark.slow
def test_an_overwritten_folder_does_not_go_live_at_a_restart(tmp_path):
    with Http("serve", save_tiny(tmp_path)) as server:
        shard = server.ready().children()["shard"]
        save_tiny(tmp_path, seed=1)
        shard.kill()
        assert server.wait_for_exit() == 1
        assert "has been overwritten" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_an_update_that_one_shard_refuses_reaches_none_and_other_routers_follow(tmp_path):
    base = save_tiny(tmp_path / "base")
    _, references = save_adapters(base, tmp_path / "inner", a=ATTENTION)
    shutil.copytree(tmp_path / "inner/a", tmp_path / "outer")
    with ExitStack() as stack:
        shards = [
            stack.enter_context(Shard(base, "--update-root", own, "--num-shard", ranks)).ready()
            for own, ranks in ((tmp_path, 2), (tmp_path / "inner", 1))
        ]
        flags = "--update-root", tmp_path, *(w for s in shards for w in ("--shard", s.address))
        first = stack.enter_context(Http("router", *flags))
        wait_until(lambda: first.log.count("Ready: serving") == 2)
        assert load(first, "a", "outer").status_code == 400
        assert [[*shard.describe().model.adapters] for shard in shards] == [[], []]

        # A direct caller updates one shard, and the router passes it on.
        stub = shards[0].stub
        version = stub.Stage(pb.StageRequest(path=str(tmp_path / "inner/a"), is_adapter=True))
        stub.Publish(pb.Catalog(number=1, adapters={"a": version}))
        wait_until(lambda: version.id in shards[1].describe().model.held_versions)
        *_, last = stub.Generate(pb.Request(text="x", adapter="a", max_new_tokens=2))
        assert last.adapter_version == version.id
        with pytest.raises(grpc.RpcError, match="higher number"):
            stub.Publish(pb.Catalog(number=1))
        with pytest.raises(grpc.RpcError, match="does not hold"):
            next(stub.Generate(pb.Request(text="x", weights_version="absent")))

        second = stack.enter_context(Http("router", *flags)).ready()
        ask(second, references["a"], model="a")
        for number in range(100):
            edit_json(tmp_path / "inner/a/adapter_config.json", lora_alpha=6 + number / 10)
            assert load(second, f"n{number}", "inner/a").ok
        wait_until(lambda: len(first.get("/info").json()["adapters"]) == 101)
        with ThreadPoolExecutor(20) as pool:
            assert len({*pool.map(lambda n: ask(first, model=f"n{n}"), range(100))}) == 100
        ask(first, references["a"], model="n0")


def test_a_fleet_rolls_to_another_version_and_template_with_no_failed_request(tmp_path):
    old, new = (save_tiny(tmp_path / str(seed), seed=seed) for seed in (1, 2))
    for folder in old, new:
        (folder / "chat_template.jinja").write_text(folder.name + "{{ messages[0].content }}")
    sockets = [f"unix://{tmp_path}/{name}" for name in "ab"]
    references = {folder.name: Reference(folder) for folder in (old, new)}
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "ignore_eos": True}
    body |= {"model": str(old), "max_tokens": 60, "logprobs": True, "return_token_ids": True}

    def chat():
        reply = router.post("/v1/chat/completions", body)
        assert reply.status_code == 200, reply.text
        return reply.headers["x-model-version"], reply.json()

    with (
        Http(
            "router", "--shard", sockets[0], "--shard", sockets[1], "--update-root", old
        ) as router,
        Shard(old, "--max-batch-size", 1, listen=sockets[0]) as first,
    ):
        router.ready()
        with (
            Shard(new, "--max-batch-size", 1, listen=sockets[1]) as second,
            under_load(chat, clients=8) as replies,
        ):
            router.wait_for_log("shares the requests")
            names = {
                s.describe().model.weights_version: n for s, n in ((first, "1"), (second, "2"))
            }
            wait_until(lambda: len({version for version, _ in replies}) == 2)
            first.popen.terminate()
            assert first.wait_for_exit() == 0
            count = len(replies)
            wait_until(lambda: len(replies) > count + 10)
    for version, reply in replies[-30:]:
        name, prompt, [choice] = names[version], reply["prompt_token_ids"], reply["choices"]
        assert byte_level().decode(prompt) == f"{name}Hi"
        scores = [token["logprob"] for token in choice["logprobs"]["content"]]
        references[name].assert_greedy(prompt, choice["token_ids"], scores)
