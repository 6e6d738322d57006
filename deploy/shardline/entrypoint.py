"""`shardline-entrypoint`: what a container runs. It takes the forms that TGI's images take."""

import os
import sys
from collections.abc import Mapping, Sequence

from shardline import cli
from shardline.sources import variable

PORT = "80"
SAGEMAKER_PORT = "8080"
SAGEMAKER_MODEL = "/opt/ml/model"


def translate(
    argv: Sequence[str], environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The arguments for `shardline`, and the variables to set for it."""
    if list(argv) == ["serve"]:
        # SageMaker calls no other port, whatever PORT says.
        variables = {"PORT": SAGEMAKER_PORT}
        if not any(variable(environment, name) for name in ("HF_MODEL_ID", "MODEL_ID")):
            variables["MODEL_ID"] = SAGEMAKER_MODEL
        return ["serve"], variables
    has_command = bool(argv) and not argv[0].startswith("-")
    if has_command and argv[0] != "serve":
        return list(argv), {}
    return ["serve", *argv[has_command:]], {"PORT": variable(environment, "PORT") or PORT}


def main() -> int:
    sys.argv[1:], variables = translate(sys.argv[1:], os.environ)
    os.environ.update(variables)
    return cli.main()  # in this process, so that it is the one to get the container's signals


if __name__ == "__main__":
    sys.exit(main())
