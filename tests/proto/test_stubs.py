import subprocess
import sys

from tests.support.tools import ROOT


def test_committed_stubs_are_what_the_proto_files_generate(tmp_path):
    subprocess.run([sys.executable, ROOT / "proto/generate.py", tmp_path], check=True)
    fresh = {path.name: path.read_bytes() for path in (tmp_path / "shardline_proto").iterdir()}
    folder = ROOT / "proto/shardline_proto"
    committed = {
        p.name: p.read_bytes() for kind in ("*_pb2*", "*.binpb") for p in folder.glob(kind)
    }
    assert committed == fresh, "run `make proto`"


BESIDE_TGIS_STUBS = """
import importlib, pkgutil, grpc, shardline_proto
from google.protobuf import descriptor_pb2, descriptor_pool
from shardline_shard.service import server

for module in pkgutil.iter_modules(shardline_proto.__path__):
    importlib.import_module(f"shardline_proto.{module.name}")
server._enable_reflection(grpc.server(None))
for version in ("v2", "v3"):
    file = descriptor_pb2.FileDescriptorProto(name=version, package=f"generate.{version}")
    file.message_type.add(name="Request")
    file.service.add(name="TextGenerationService")
    descriptor_pool.Default().Add(file)
"""


def test_a_program_can_load_its_own_tgi_stubs_beside_ours():
    subprocess.run([sys.executable, "-c", BESIDE_TGIS_STUBS], check=True)
