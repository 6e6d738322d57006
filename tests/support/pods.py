"""Build a kustomization, and run the containers of a pod as the kubelet would."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.support.containers import Container
from tests.support.tools import ROOT, deploy_tool

MODEL = "/models/m"  # in place of the Hub's


@cache
def build(folder):
    """The resources, by kind and name."""
    import yaml

    command = [deploy_tool("kubectl"), "kustomize", ROOT / "deploy/kubernetes" / folder]
    resources = yaml.safe_load_all(subprocess.check_output(command, timeout=60))
    return {(each["kind"], each["metadata"]["name"]): each for each in resources}


def manuals_kustomizations():
    return re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)


def customised(folder, text):
    """A user's own kustomization, in a folder beside deploy/."""
    (folder / "deploy").symlink_to(ROOT / "deploy")
    (mine := folder / "mine").mkdir()
    (mine / "kustomization.yaml").write_text(text)
    return mine


def templates(folder):
    """Every pod template, by its component label."""
    found = []
    for (kind, _), resource in build(folder).items():
        if kind == "Deployment":
            found.append(resource["spec"]["template"])
        elif kind == "LeaderWorkerSet":
            group = resource["spec"]["leaderWorkerTemplate"]
            found += [group["leaderTemplate"], group["workerTemplate"]]
    return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in found}


def containers(template):
    spec = template["spec"]
    return {each["name"]: each for each in [*spec.get("initContainers", []), *spec["containers"]]}


def environment(folder, container):
    env = {}
    for source in container.get("envFrom", []):
        env |= build(folder)["ConfigMap", source["configMapRef"]["name"]]["data"]
    return env | {each["name"]: each["value"] for each in container["env"] if "value" in each}


def expand(words, env):
    return [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in words]


class Pod:
    def __init__(self, stack, host, folder, component, model, env=(), mounts=(), claims=()):
        """`claims` gives the folder of each claim. Any other volume ends with the pod."""
        self._stack, self._host, self._folder = stack, host, folder
        self._env, self._mounts = dict(env), {MODEL: model, **dict(mounts)}
        self._template = templates(folder)[component]
        self._volumes = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for volume in self._template["spec"].get("volumes", []):
            if claim := volume.get("persistentVolumeClaim"):
                (self._volumes / volume["name"]).symlink_to(claims[claim["claimName"]])
            else:
                (self._volumes / volume["name"]).mkdir()
        self.specs, self.running = containers(self._template), {}

    def start(self, name):
        spec, message = self.specs[name], self._volumes / f"{name}.message"
        message.write_text("")
        mounts = {m["mountPath"]: self._volumes / m["name"] for m in spec.get("volumeMounts", [])}
        mounts |= {"/dev/termination-log": message, **self._mounts}
        env = environment(self._folder, spec)
        env |= {"MODEL_ID": MODEL} if "MODEL_ID" in env else {}
        env |= self._env
        user = self._template["spec"]["securityContext"]["runAsUser"]
        read_only = [m["mountPath"] for m in spec.get("volumeMounts", []) if m.get("readOnly")]
        args = expand(spec["args"], env)
        started = Container(self._host, spec["image"], args, env, mounts, user, read_only)
        self.running[name] = self._stack.enter_context(started)
        return started

    def termination_message(self, name):
        return (self._volumes / f"{name}.message").read_text()

    def port(self, name):
        return self.specs[name]["ports"][0]["containerPort"]

    def passes(self, name, kind):
        spec, container = self.specs[name], self.running[name]
        match spec[f"{kind}Probe"]:
            case {"httpGet": {"path": path, "port": port}}:
                (number,) = (p["containerPort"] for p in spec["ports"] if p["name"] == port)
                return container.status(number, path) == 200
            case {"exec": {"command": command}}:
                written = {each["name"]: each.get("value") for each in spec["env"]}
                return container.passes(expand(command, written))
            case {"grpc": {"port": port}}:
                address = f"{self._host.address}:{port}"
                return container.passes(["python", "-c", GRPC_PROBE, address])
        raise AssertionError(f"{kind}Probe is not read here")

    def is_in_service(self):
        """Every container must be running, sidecars too, and pass any readiness probe it has."""
        return all(
            name in self.running
            and self.running[name].popen.poll() is None
            and ("readinessProbe" not in spec or self.passes(name, "readiness"))
            for name, spec in self.specs.items()
        )

    def wait_for(self, name, kind):
        self.running[name].wait_for(lambda: self.passes(name, kind))


GRPC_PROBE = """
import grpc, sys
from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as stubs
reply = stubs.HealthStub(grpc.insecure_channel(sys.argv[1])).Check(pb.HealthCheckRequest(), 30)
sys.exit(reply.status != reply.SERVING)
"""
