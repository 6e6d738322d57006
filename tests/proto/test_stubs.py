import subprocess
import sys

from tests.support.tools import ROOT


def test_committed_stubs_are_what_the_proto_file_generates(tmp_path):
    subprocess.run([sys.executable, ROOT / "proto/generate.py", tmp_path], check=True)
    fresh = {path.name: path.read_text() for path in (tmp_path / "shardline_proto").iterdir()}
    committed = {p.name: p.read_text() for p in (ROOT / "proto/shardline_proto").glob("*_pb2*")}
    assert committed == fresh, "run `make proto`"
