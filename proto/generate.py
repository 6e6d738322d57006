"""Write the Python stubs for shard.proto: into this folder, or into the one given."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent


def generate(target: Path) -> None:
    outputs = [f"--{kind}_out={target}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
    # Mapping the folder to the package's name makes the stubs import each other absolutely.
    source = [f"-Ishardline_proto={HERE}", str(HERE / "shard.proto")]
    plugins = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *outputs, *source],
        env=os.environ | {"PATH": plugins},
        check=True,
    )


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
