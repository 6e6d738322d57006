"""`shardline-entrypoint`: what a container runs. It takes the forms that TGI's images take."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shardline.init import leave_process_one
from shardline.sources import variable

PORT = "80"
SAGEMAKER_PORT = "8080"
SAGEMAKER_MODEL = "/opt/ml/model"
SAGEMAKER_DISK = Path("/tmp")  # where it mounts the instance's large disk
VOLUME = "/data"  # where the images keep models and compiled graphs
TERMINATION_LOG = Path("/dev/termination-log")  # Kubernetes mounts it, and shows what it holds


def translate(
    argv: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The arguments for `shardline`, and the variables to set for it."""
    if list(argv) == ["serve"]:
        variables = {"PORT": SAGEMAKER_PORT}  # SageMaker calls no other, whatever PORT says
        if not any(variable(environment, name) for name in ("HF_MODEL_ID", "MODEL_ID")):
            variables["MODEL_ID"] = SAGEMAKER_MODEL
        for name in ("HF_HOME", "SHARDLINE_CACHE_DIR"):
            folder = Path(environment.get(name, ""))
            if folder.is_relative_to(VOLUME) and not Path(VOLUME).exists():
                variables[name] = str(SAGEMAKER_DISK / folder.relative_to(VOLUME))
        return ["serve"], variables
    has_command = bool(argv) and not argv[0].startswith("-")
    if has_command and argv[0] != "serve":
        return list(argv), {}
    return ["serve", *argv[has_command:]], {"PORT": variable(environment, "PORT") or PORT}


class _TerminationMessage(logging.Handler):
    """Keeps only the last error, which is the cause of a failure."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the log has it too
            TERMINATION_LOG.write_bytes(record.getMessage().encode(errors="replace"))


def main() -> int:
    leave_process_one()
    from shardline import cli  # only now, since it takes a moment

    if TERMINATION_LOG.exists():
        logging.getLogger("shardline").addHandler(_TerminationMessage(logging.ERROR))
    sys.argv[1:], variables = translate(sys.argv[1:], os.environ)
    os.environ.update(variables)
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
