"""Every kustomization, as kubectl builds it."""

import pytest

from shardline.arguments import make_config, parse
from shardline.entrypoint import translate
from shardline_router.config import RouterConfig
from shardline_shard.base.config import ShardConfig
from tests.shipped.sizes import fit_on_inf2
from tests.support.images import IMAGES
from tests.support.pods import (
    build,
    containers,
    customised,
    environment,
    expand,
    manuals_kustomizations,
    templates,
)
from tests.support.tools import ROOT

pytestmark = pytest.mark.deploy

TOP = ROOT / "deploy/kubernetes"
FOLDERS = sorted(
    {str(file.parent.relative_to(TOP)) for file in TOP.rglob("kustomization.yaml")}
    - {"fleet/routers", "components/compiled-graphs"}
)
LWS = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "leader"}


def settings(folder, container):
    env = environment(folder, container)
    return parse(translate(expand(container["args"], env | LWS), env)[0], env)[1]


def selected(folder, selector):
    return {
        name: template
        for name, template in templates(folder).items()
        if selector.items() <= template["metadata"]["labels"].items()
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_resources_fit_the_schemas_of_the_oldest_kubernetes_that_we_name(folder):
    from kubernetes_validate import validate

    resources = [r for (kind, _), r in build(folder).items() if kind != "LeaderWorkerSet"]
    for template in templates(folder).values():
        resources.append({"apiVersion": "v1", "kind": "PodTemplate", "template": template})
    for resource in resources:
        assert validate(resource, "1.30", strict=True) == "1.30"


@pytest.mark.parametrize("folder", FOLDERS)
def test_containers_are_locked_down_and_given_the_time_to_drain(folder):
    for template in templates(folder).values():
        for container in containers(template).values():
            assert container["image"].removeprefix("shardline-") in IMAGES
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["terminationMessagePolicy"] == "FallbackToLogsOnError"
            given = {"shard": (), **settings(folder, container)}
            drain_s = make_config(RouterConfig, given).graceful_termination_timeout
            assert template["spec"]["terminationGracePeriodSeconds"] > 5 + drain_s + 2


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_pod_has_two_containers_of_shards(folder):
    """Either one's restart would take the other out of service."""
    for template in templates(folder).values():
        assert sum(each["args"][0] != "router" for each in containers(template).values()) <= 1


@pytest.mark.parametrize("folder", ["base", "overlays/cpu", "overlays/gpu", "overlays/gke-tpu"])
def test_a_router_dials_each_native_sidecar_and_no_other(folder):
    spec = templates(folder)["server"]["spec"]
    (router,), shards = spec["containers"], spec["initContainers"]
    assert {shard["restartPolicy"] for shard in shards} == {"Always"}
    sockets = [settings(folder, shard)["listen"] for shard in shards]
    assert list(settings(folder, router)["shard"]) == sorted(set(sockets)) == sockets


@pytest.mark.parametrize("folder", FOLDERS)
def test_services_and_budgets_select_one_kind_of_pod(folder):
    for (kind, _), resource in build(folder).items():
        if kind == "Service":
            (template,) = selected(folder, resource["spec"]["selector"]).values()
            (port,) = template["spec"]["containers"][0]["ports"]
            assert resource["spec"]["ports"][0]["targetPort"] == port["name"]
        elif kind == "PodDisruptionBudget":
            assert len(selected(folder, resource["spec"]["selector"]["matchLabels"])) == 1


@pytest.mark.parametrize("folder", ["fleet", "multi-host"])
def test_the_policy_admits_routers_to_the_port_of_the_shards(folder):
    policy = build(folder)["NetworkPolicy", "shardline-shards"]["spec"]
    (rule,) = policy["ingress"]
    (shard,) = selected(folder, policy["podSelector"]["matchLabels"]).values()
    assert [*selected(folder, rule["from"][0]["podSelector"]["matchLabels"])] == ["router"]
    listen = settings(folder, containers(shard)["shard"])["listen"]
    assert listen == f"0.0.0.0:{rule['ports'][0]['port']}"


def test_the_manuals_kustomization_sets_the_images_and_the_model(tmp_path):
    mine = customised(tmp_path, text := manuals_kustomizations()[0])
    built = containers(templates(mine)["server"])
    assert all(each["image"].startswith("registry.example.com/") for each in built.values())
    assert f"MODEL_ID={settings(mine, built['shard'])['model_id']}" in text


def test_the_70b_overlay_has_the_memory_the_disks_and_the_time_for_its_model(tmp_path):
    folder = "overlays/eks-inferentia-70b"
    deployment = build(folder)["Deployment", "shardline"]["spec"]
    (server,) = containers(deployment["template"]).values()
    fit = fit_on_inf2(tmp_path, environment(folder, server))
    assert (fit["replicas"], fit["num_shard"]) == (1, 24)
    assert server["resources"]["limits"] == {"aws.amazon.com/neuron": 12}

    def size(quantity):
        return int(quantity.removesuffix("Gi")) * 2**30

    assert fit["footprint"]["host_bytes"] < size(server["resources"]["requests"]["memory"])
    named = {each["name"]: each for each in deployment["template"]["spec"]["volumes"]}
    mounted = {each["mountPath"]: named[each["name"]] for each in server["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory"}
    assert "emptyDir" not in mounted["/data"] | mounted["/tmp"]
    data = build(folder)[
        "PersistentVolumeClaim", mounted["/data"]["persistentVolumeClaim"]["claimName"]
    ]
    for claim in data, mounted["/tmp"]["ephemeral"]["volumeClaimTemplate"]:
        assert size(claim["spec"]["resources"]["requests"]["storage"]) > 1.2 * 141e9

    config = make_config(ShardConfig, settings(folder, server))
    assert config.start_timeout * 20e6 > 141e9
    assert (
        deployment["progressDeadlineSeconds"] >= 3 * config.start_timeout + config.compile_timeout
    )
    # Neither probe that can end the container waits for the model.
    assert {server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness")} == {
        "/live"
    }
