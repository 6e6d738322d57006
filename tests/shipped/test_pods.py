"""The Kubernetes layouts, as real processes started from the built manifests."""

import re

import pytest

from tests.support.containers import LONG
from tests.support.hosts import inferentia_host
from tests.support.pods import Pod, build, customised, manuals_kustomizations
from tests.support.streams import events

pytestmark = pytest.mark.deploy


def assert_sigterm_to_all_loses_no_stream(pod, *others):
    name = "router" if "router" in pod.running else "server"
    router, port = pod.running[name], pod.port(name)
    router.assert_answers(port)
    streams = [router.call(port, "/generate_stream", LONG, stream=True) for _ in range(3)]
    router.wait_for(lambda: "\ntgi_queue_size 0" in router.call(port, "/metrics").text)
    everyone = [container for each in (pod, *others) for container in each.running.values()]
    for container in everyone:
        container.terminate()
    for stream in streams:
        assert [event["index"] for event in events(stream)] == [*range(1, 1501)]
    assert [container.wait_for_exit() for container in everyone] == [0] * len(everyone)
    assert "generated_tokens=1500" in router.log.partition("Draining")[2]


@pytest.mark.parametrize("order", ["shard router", "router shard"])
def test_sidecars_start_in_any_order_and_stop_together(stack, host, scripted_model, order):
    env = {"SHARDLINE_SKIP_SELF_CHECK": str(order != "shard router")}
    pod = Pod(stack, host, "overlays/cpu", "server", scripted_model, env)
    for name in order.split():
        pod.start(name)
        pod.wait_for(name, "startup")
        assert pod.passes(name, "liveness")
        if [*pod.running] == ["router"]:
            assert not pod.passes("router", "readiness")
    pod.wait_for("router", "readiness")
    for name in pod.running.keys() - {"router"}:
        pod.running[name].wait_for_log("Ready: ")
    assert_sigterm_to_all_loses_no_stream(pod)
    assert not any(map(pod.termination_message, pod.running))


def test_a_pod_of_several_shards_stays_in_service_while_one_is_down(stack, host, scripted_model):
    env = {"SHARDLINE_REPLICAS": "2"}  # each needs a CPU
    pod = Pod(stack, host, "overlays/eks-inferentia", "server", scripted_model, env)
    server, port = pod.start("server"), pod.port("server")

    def num_ready():
        return server.call(port, "/metrics").text.count('state="ready"} 1')

    pod.wait_for("server", "startup")
    server.wait_for(lambda: num_ready() == 2)
    server.children()["shard-1"].kill()
    server.wait_for(lambda: num_ready() == 1)

    def has_served_until_it_is_back():
        assert pod.is_in_service()
        assert pod.passes("server", "liveness")
        server.assert_answers(port)
        return num_ready() == 2

    server.wait_for(has_served_until_it_is_back)
    assert_sigterm_to_all_loses_no_stream(pod)


def test_a_pods_graphs_outlive_it_and_serve_others_from_a_read_only_claim(
    stack, host, scripted_model, tmp_path
):
    env = inferentia_host(tmp_path / "host", "inf2.xlarge")
    env |= {"NUM_SHARD": "1", "MAX_BATCH_SIZE": "1", "MAX_TOTAL_TOKENS": "64"}
    mounts = {str(tmp_path / "host"): tmp_path / "host"}

    def graphs_compiled(folder, claims):
        claims["shardline-data"].mkdir()
        pod = Pod(stack, host, folder, "server", scripted_model, env, mounts, claims)
        server = pod.start("server")
        server.wait_for(pod.is_in_service)
        server.assert_answers(pod.port("server"))
        server.terminate()
        assert server.wait_for_exit() == 0
        return int(re.search(r"Compiled (\d+) graphs", server.log)[1])

    assert graphs_compiled("overlays/eks-inferentia-70b", {"shardline-data": tmp_path / "first"})
    mine = customised(tmp_path, manuals_kustomizations()[1])
    claims = {"shardline-data": tmp_path / "new", "shardline-graphs": tmp_path / "first/shardline"}
    assert graphs_compiled(mine, claims) == 0


def test_the_termination_message_is_the_cause_and_nothing_else(stack, host, folder):
    (folder / "model.safetensors").unlink()
    pod = Pod(stack, host, "base", "server", folder)
    shard = pod.start("shard")
    assert shard.wait_for_exit() == 1
    assert "has no model.safetensors" in pod.termination_message("shard")
    assert shard.log.endswith(f" shard    {pod.termination_message('shard')}\n")
    assert not pod.passes("shard", "liveness")


def start_router(stack, host, folder, model, hosts_file):
    pod = Pod(stack, host, folder, "router", model, mounts={"/etc/hosts": hosts_file})
    pod.start("router")
    pod.wait_for("router", "startup")
    return pod


def publish(folder, hosts_file, host):
    """As the cluster's DNS does for a headless Service."""
    (name,) = (n for (_, n), r in build(folder).items() if "clusterIP" in r.get("spec", {}))
    hosts_file.write_text(f"{host.address} {name}\n")


def test_a_fleets_router_finds_a_shard_once_its_service_lists_it(
    stack, hosts, scripted_model, tmp_path
):
    (names := tmp_path / "hosts").touch()
    router = start_router(stack, hosts[0], "fleet", scripted_model, names)
    shard = Pod(stack, hosts[1], "fleet", "shard", scripted_model)
    shard.start("shard").wait_for_log("Ready: ")
    assert all(shard.passes("shard", kind) for kind in ("startup", "readiness", "liveness"))
    assert not router.passes("router", "readiness")
    publish("fleet", names, hosts[1])
    router.wait_for("router", "readiness")
    assert_sigterm_to_all_loses_no_stream(router, shard)


def test_a_leader_worker_set_makes_one_shard_of_two_hosts(stack, hosts, scripted_model, tmp_path):
    group = build("multi-host")["LeaderWorkerSet", "shardline-group"]["spec"]
    (names := tmp_path / "hosts").touch()
    publish("multi-host", names, hosts[0])

    def start(index, component):
        env = {
            "LWS_GROUP_SIZE": str(group["leaderWorkerTemplate"]["size"]),
            "LWS_WORKER_INDEX": str(index),
            "LWS_LEADER_ADDRESS": hosts[0].address,
        }
        pod = Pod(stack, hosts[index], "multi-host", component, scripted_model, env)
        pod.start("shard")
        return pod

    worker, leader = start(1, "worker"), start(0, "shard")
    router = start_router(stack, hosts[1], "multi-host", scripted_model, names)
    router.wait_for("router", "readiness")
    assert all(leader.passes("shard", kind) for kind in ("readiness", "liveness"))
    worker.running["shard"].wait_for_log("Ready: node 1")
    assert_sigterm_to_all_loses_no_stream(router, leader, worker)
