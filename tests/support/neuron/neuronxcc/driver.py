"""A stand-in for the neuronx-cc command.

Like it, this refuses a flag that it does not know, writes a log wherever it is started, and leaves
the work to a program of its own. Each run adds a line of its flags to the file STAND_IN_COMPILES.
With STAND_IN_GATE, it waits for that file, and then fails if the file says "fail".
"""

import argparse
import os
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["compile"])
parser.add_argument("graph", type=Path)
parser.add_argument("--framework", choices=["XLA"], required=True)
parser.add_argument("--target", choices=["inf2", "trn1"], required=True)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("-O", "--optlevel", choices="123", default="2")
parser.add_argument("--model-type", choices=["transformer"], required=True)
parser.add_argument("--auto-cast", choices=["none"], required=True)
parser.add_argument("--enable-fast-loading-neuron-binaries", action="store_true")
args = parser.parse_args()

Path("log-neuron-cc.txt").write_text("compiling")
if os.fork():
    sys.exit(70 if os.wait()[1] else 0)

args.output.write_bytes(b"NEFF")
if record := os.environ.get("STAND_IN_COMPILES"):
    with Path(record).open("a") as file:
        print(*sys.argv[sys.argv.index("--output") + 2 :], file=file)
if gate := os.environ.get("STAND_IN_GATE"):
    for _ in range(6000):
        if Path(gate).exists():
            break
        time.sleep(0.05)
    if Path(gate).read_text() == "fail":
        sys.exit("[ERROR] The graph has too many instructions")
args.output.write_bytes(b"NEFF" + args.graph.read_bytes())
