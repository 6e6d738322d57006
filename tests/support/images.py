"""Read what the Dockerfile says of each image."""

import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.tools import ROOT

DOCKERFILE = ROOT / "deploy/docker/Dockerfile"
IMAGES = "router cpu cuda xpu tpu neuron neuron-legacy".split()


@dataclass
class Image:
    env: dict = field(default_factory=dict)
    user: int = 0
    workdir: str = "/"
    entrypoint: tuple = ()
    # Only of one that was built: its files, and its whole record.
    root: Path | None = None
    config: dict = field(default_factory=dict)


def read_image(name):
    """As `--build-arg IMAGE=name` builds it. The last stage has no name."""
    stages = {}
    for line in re.findall(r"^[A-Z].*", DOCKERFILE.read_text().replace("\\\n", ""), re.MULTILINE):
        word, rest = line.split(" ", 1)
        if word == "FROM":
            base, _, alias = rest.replace("${IMAGE}", name).partition(" AS ")
            lines = stages[alias] = [*stages.get(base, [])]
        elif stages:
            lines.append((word, rest))
    assert name in IMAGES
    assert name in stages

    image = Image()
    for word, rest in stages[""]:
        if word == "ENV":
            image.env.update(pair.split("=", 1) for pair in shlex.split(rest))
        elif word == "USER":
            variable, default = re.fullmatch(r"\$\{(\w+):-(.*)\}", rest).groups()
            image.user = int(image.env.get(variable, default).partition(":")[0])
        elif word == "WORKDIR":
            image.workdir = rest
        elif word == "ENTRYPOINT":
            image.entrypoint = json.loads(rest)
        else:
            assert word in "ARG CMD COPY HEALTHCHECK LABEL RUN".split(), f"{word} is not read here"
    return image
