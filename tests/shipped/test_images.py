"""The Dockerfile, its entry point, and the Compose file."""

import json
import shutil
import subprocess
from unittest.mock import patch

import pytest

from shardline.entrypoint import translate
from tests.support.containers import Container
from tests.support.hub import Hub, sha_of
from tests.support.images import DOCKERFILE, IMAGES, read_image
from tests.support.tools import ROOT, deploy_tool


@pytest.mark.parametrize(
    ("words", "env", "command", "variables"),
    [
        ("", {}, "serve", {"PORT": "80"}),
        ("--model-id serve", {}, "serve --model-id serve", {"PORT": "80"}),
        ("-e", {"PORT": "81"}, "serve -e", {"PORT": "81"}),
        ("-e", {"PORT": "tcp://192.0.2.1:1"}, "serve -e", {"PORT": "80"}),
        ("serve -e", {}, "serve -e", {"PORT": "80"}),
        ("serve", {"HF_MODEL_ID": " "}, "serve", {"PORT": "8080", "MODEL_ID": "/opt/ml/model"}),
        ("serve", {"HF_MODEL_ID": "m", "PORT": "80"}, "serve", {"PORT": "8080"}),
        ("serve", {"MODEL_ID": "m"}, "serve", {"PORT": "8080"}),
        ("router --shard a:1", {}, "router --shard a:1", {}),
    ],
)
def test_the_entry_point_takes_each_form(words, env, command, variables):
    assert translate(words.split(), env) == (command.split(), variables)


def test_on_sagemaker_what_the_image_keeps_in_its_volume_goes_to_the_instances_disk():
    env = read_image("neuron").env
    with patch("pathlib.Path.exists", return_value=False):
        moved = env | translate(["serve"], env)[1]
        given = translate(["serve"], env | {"SHARDLINE_CACHE_DIR": "/opt/ml/model/cache"})[1]
    assert not [value for value in moved.values() if value.startswith("/data")]
    assert (moved["HF_HOME"], moved["SHARDLINE_CACHE_DIR"]) == ("/tmp", "/tmp/shardline")
    assert "SHARDLINE_CACHE_DIR" not in given


def test_only_the_router_is_not_root_and_each_other_image_has_an_extra():
    project = (ROOT / "pyproject.toml").read_text()
    for name in IMAGES:
        image = read_image(name)
        extra = image.env.get("IMAGE_EXTRAS", "").strip("[]")
        assert (image.user != 0) == (not extra) == (name == "router")
        assert not extra or f"\n{extra} = [" in project


@pytest.mark.deploy
def test_the_dockerfile_passes_hadolint():
    config = DOCKERFILE.with_name("hadolint.yaml")
    subprocess.run([deploy_tool("hadolint"), "--config", config, DOCKERFILE], check=True)


@pytest.mark.deploy
@pytest.mark.parametrize("layout", [".", "hub"])
def test_flags_alone_serve_a_tgi_volume_on_port_80(host, scripted_model, tmp_path, layout):
    cached, sha = tmp_path / "data" / layout / "models--team--model", sha_of(scripted_model)
    shutil.copytree(scripted_model, cached / "snapshots" / sha)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(sha)
    (tmp_path / "tmp").mkdir()
    mounts = {"/data": tmp_path / "data", "/tmp": tmp_path / "tmp"}
    with host.entered():
        # As Docker does, for the network that it makes for a container.
        subprocess.run(["sysctl", "-qw", "net.ipv4.ip_unprivileged_port_start=0"], check=True)
        hub = Hub({"team/model": {"main": scripted_model}})
    flags, env = ["--model-id", "team/model"], {"HF_ENDPOINT": hub.url}
    with hub, Container(host, "cpu", flags, env, mounts) as server:
        server.wait_for_log("Ready: serving")
        server.assert_answers(80)
        assert hub.calls
        assert not [call for call in hub.calls if call.endswith(".safetensors")]
        server.terminate()
        assert server.wait_for_exit() == 0


def compose(*files):
    flags = [word for name in files for word in ("--file", ROOT / "deploy/compose" / name)]
    command = [deploy_tool("docker-compose"), *flags, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env={"MODEL_ID": "/model"}))["services"]


@pytest.mark.deploy
def test_compose_builds_the_images_that_it_names():
    for services in compose("compose.yaml"), compose("compose.yaml", "gpu.yaml"):
        for service in services.values():
            build = service["build"]
            assert f"{build['context']}/{build['dockerfile']}" == str(DOCKERFILE.resolve())
            assert service["image"] == f"shardline-{build['args']['IMAGE']}"


@pytest.mark.deploy
def test_composes_services_answer_and_are_healthy(stack, hosts, scripted_model, tmp_path):
    services, running = compose("compose.yaml"), {}
    (names := tmp_path / "hosts").write_text(f"{hosts[1].address} shard\n")
    for host, name in zip(hosts, ("router", "shard"), strict=True):
        service, mounts = services[name], {"/etc/hosts": names, "/model": scripted_model}
        paths = [volume["target"] for volume in service.get("volumes", [])]
        for path in paths + [each.partition(":")[0] for each in service.get("tmpfs", [])]:
            mounts[path] = tmp_path / name / path.strip("/")
            mounts[path].mkdir(parents=True)
        running[name] = stack.enter_context(
            Container(host, service["image"], service["command"], service["environment"], mounts)
        )
    running["router"].wait_for_log("Ready: serving")
    running["router"].assert_answers(services["router"]["ports"][0]["target"])
    for name, container in running.items():
        assert container.passes(services[name]["healthcheck"]["test"][1:])
