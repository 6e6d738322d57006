"""Build the Dockerfile with buildah, over bases that debootstrap makes in place of Docker Hub's.

The bases hold Debian's Python, which is 3.11. Mirrors and indexes are those of this host.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.images import DOCKERFILE, Image
from tests.support.tools import ROOT, deploy_tool

SUITE = "bookworm"
DEBIAN = ROOT / ".tools/images" / SUITE  # kept between runs
SLIM, FULL = (f"docker.io/library/python:3.12-{kind}{SUITE}" for kind in ("slim-", ""))

# Like Docker Hub's slim image: pip and Python's headers, but no compiler and no headers of libc.
# It also sets what AWS's Neuron images do, all of which our last stage must override.
SLIM_STEPS = """
FROM localhost/debian
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
RUN python3 -m venv /usr/local && cd /tmp && apt-get update && apt-get download libpython3.11-dev \
    && dpkg --fsys-tarfile *.deb | tar --extract --directory / ./usr/include && rm *.deb
ENV TEMP=/home/model-server/tmp
RUN mkdir -p $TEMP
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
HEALTHCHECK CMD curl --fail http://localhost:8080/ping
ENTRYPOINT ["false"]
CMD ["torchserve"]
"""
FULL_STEPS = f"""
FROM {SLIM}
RUN apt-get install --yes --no-install-recommends gcc libc6-dev
"""


def output(*command):
    return subprocess.check_output([*map(str, command)], text=True).strip()


def bootstrap():
    if DEBIAN.exists():
        return
    shutil.rmtree(draft := DEBIAN.with_suffix(".draft"), ignore_errors=True)
    draft.mkdir(parents=True)
    mirrors = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    options = "--variant=minbase", "--include=python3-venv,ca-certificates"
    subprocess.run([deploy_tool("debootstrap"), *options, SUITE, draft, *mirrors[:1]], check=True)
    shutil.rmtree(draft / "var/cache/apt")
    (draft / "etc/apt/apt.conf.d/host").write_text(output("apt-config", "dump", "Acquire"))
    draft.rename(DEBIAN)


def pip_options(folder):
    """The options under which pip, in a build, has this host's settings and the files they name."""
    listed = output(sys.executable, "-m", "pip", "config", "list")
    found = re.findall(r"^(global|:env:)\.([\w-]+)='(.*)'$", listed, re.MULTILINE)
    settings = {name: value.replace("\\n", " ") for _, name, value in sorted(found, reverse=True)}
    lines = ["[global]", *map("=".join, settings.items()), "compile=false"]
    (file := folder / "pip.conf").write_text("\n".join(lines))
    options = [f"--volume={file}:/etc/pip.conf:ro"]
    for word in {word for value in settings.values() for word in value.split()}:
        if (path := Path(word.removeprefix("file://"))).is_absolute() and path.exists():
            path = path.parent if path.name == "simple" else path  # its pages link to ../
            options.append(f"--volume={path}:{path}:ro")
    if settings.keys() & {"index-url", "extra-index-url", "find-links"}:
        index = settings.get("index-url", "https://pypi.org/simple")  # in place of the vendor's
        options.append(f"--build-arg=PIP_EXTRA_INDEX_URL={settings.get('extra-index-url', index)}")
    return options


class Builder:
    """Its images are in `folder`, and go with it. It pulls none."""

    def __init__(self, folder):
        self._folder, self._pip = folder, pip_options(folder)
        self._command = deploy_tool("buildah"), f"--root={folder}/store", f"--runroot={folder}/run"

    def __enter__(self):
        bootstrap()
        empty = self._buildah("from", "scratch")
        self._buildah("add", empty, DEBIAN, "/")
        self._buildah("commit", "--rm", "--format=docker", empty, "localhost/debian")
        (context := self._folder / "context").mkdir()
        for tag, steps in (SLIM, SLIM_STEPS), (FULL, FULL_STEPS):
            (context / "Dockerfile").write_text(steps)
            self._build(tag, context)
        return self

    def __exit__(self, *error):
        self._buildah("rm", "--all")
        self._buildah("rmi", "--all", "--force")

    def build(self, name, *options):
        """`name` is the argument IMAGE. The result says what the built image's own record does."""
        tag, ignored = f"localhost/shardline-{name}", f"{DOCKERFILE}.dockerignore"
        files = f"--file={DOCKERFILE}", f"--ignorefile={ignored}"
        self._build(
            tag, ROOT, "--layers", *files, f"--build-arg=IMAGE={name}", *self._pip, *options
        )
        config = json.loads(self._buildah("inspect", "--type=image", tag))["Docker"]["config"]
        return Image(
            env=dict(pair.split("=", 1) for pair in config["Env"]),
            user=int(config["User"].partition(":")[0] or 0),
            workdir=config["WorkingDir"] or "/",
            entrypoint=config["Entrypoint"],
            root=Path(self._buildah("mount", self._buildah("from", "--pull-never", tag))),
            config=config,
        )

    def _build(self, tag, context, *options):
        # A chroot needs no OCI runtime, and so no cgroups, which CI's machines may not delegate.
        fixed = "--isolation=chroot", "--pull-never", "--format=docker", f"--tag={tag}"
        subprocess.run([*self._command, "build", *fixed, *options, context], check=True)

    def _buildah(self, *words):
        return output(*self._command, *words)
