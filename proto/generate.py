"""Write the Python stubs for the proto files: into this folder, or into the one given."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
# protoc makes each stub refuse any runtime older than itself, whatever the stub needs. Ours need
# only the floors in pyproject.toml, and `make test-floors` runs them there.
VERSION_CHECKS = (
    r"^from google.protobuf import runtime_version .*?\n",
    r"^_runtime_version.ValidateProtobufRuntimeVersion\(.*?^\)\n",
    r"^import warnings\n",
    r"^_version_not_supported = False.*?^    \)\n",
)


def generate(target: Path) -> None:
    def outputs(*kinds: str) -> list[str]:
        return [f"--{kind}_out={target}" for kind in kinds]

    _protoc(outputs("python", "mypy", "grpc_python", "mypy_grpc"), "shard")
    _protoc(outputs("python", "mypy"), "tgi")
    # A `_pb2` module would claim TGI's service names in protobuf's global pool, where a user's own
    # TGI stubs need them. Only reflection wants these descriptors, and it reads them from a file.
    descriptors = f"--descriptor_set_out={target}/shardline_proto/tgi_services.binpb"
    _protoc([*outputs("grpc_python", "mypy_grpc"), descriptors], "tgi_v2", "tgi_v3")
    for stub in target.glob("shardline_proto/*_pb2*.py"):
        stub.write_text(re.sub("(?ms)" + "|".join(VERSION_CHECKS), "", stub.read_text()))


def _protoc(flags: list[str], *names: str) -> None:
    # Mapping the folder to the package's name makes the stubs import each other absolutely.
    sources = [f"-Ishardline_proto={HERE}", *(str(HERE / f"{name}.proto") for name in names)]
    plugins = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *flags, *sources],
        env=os.environ | {"PATH": plugins},
        check=True,
    )


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
