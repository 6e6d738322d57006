"""Compile exported graphs for TPU slices, and report their memory and what they move."""

import argparse
import json
import os
import sys
from pathlib import Path

from tests.tpu.traffic import cache_copies, hbm_bytes, instructions

TOPOLOGIES = {"v5e-8": "v5e:2x4", "v6e-8": "v6e:2x4"}
MOST_MOVED = 1.5  # in a full decode step, over the weights plus live state
NO_CLOUD = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "JAX_PLATFORMS": "cpu",
    "JAX_USE_SHARDY_PARTITIONER": "0",  # as in torch-xla
}


def compile_for(topology, text):
    """These are private calls, so the version of JAX is pinned."""
    import numpy as np
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax.experimental import topologies

    chips = tuple(topologies.get_topology_desc(topology, "tpu").devices)
    assignment = np.array([[chip.id for chip in chips]])
    options = compiler.get_compile_options(1, len(chips), device_assignment=assignment)
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    with mlir.make_ir_context():
        module = mlir.module_to_bytecode(mlir.ir.Module.parse(text))
    return chips[0].client.compile(module, xla_client.DeviceList(chips), options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--slices", nargs="+", choices=TOPOLOGIES, default=list(TOPOLOGIES))
    parser.add_argument("--graphs", default="*", help="a pattern for their names")
    args = parser.parse_args()
    os.environ.update(NO_CLOUD)
    facts, faults = json.loads((args.folder / "facts.json").read_text()), []
    least = facts["weight_bytes"] + facts["live_bytes"]

    print(f"Weights plus live state: {least / 1e9:.2f} GB on each chip")
    print("| Slice | Graph | Held | State in place | Scratch | HBM traffic | All accesses |")
    print("|---|---|---|---|---|---|---|")
    for name in args.slices:
        for path in sorted(args.folder.glob(f"{args.graphs}.mlir")):
            compiled = compile_for(TOPOLOGIES[name], path.read_text())
            memory = compiled.get_compiled_memory_stats()
            program = compiled.hlo_modules()[0].to_string()
            path.with_suffix(f".{name}.hlo").write_text(program)
            moved = hbm_bytes(program), compiled.cost_analysis()["bytes accessed"]
            is_decode = path.stem.startswith(f"decode {facts['batch']} ")
            held = memory.argument_size_in_bytes, memory.alias_size_in_bytes
            cells = [f"{n / 1e9:.2f} GB" for n in (*held, memory.temp_size_in_bytes)]
            cells += [f"{n / 1e9:.2f} GB" + f" ({n / least:.2f}x)" * is_decode for n in moved]
            print("|", " | ".join([name, path.stem, *cells]), "|", flush=True)

            gathers = sum("all-gather" in opcode for opcode, *_ in instructions(program))
            for is_wrong, fault in (
                (
                    memory.alias_size_in_bytes < facts["cache_bytes"],
                    "does not update state in place",
                ),
                (cache_copies(program, facts["cache_lengths"]), "copies a whole cache"),
                (gathers > 2, "gathers more than its logits"),
                (is_decode and moved[0] > MOST_MOVED * least, f"moves over {MOST_MOVED}x"),
            ):
                faults += [f"On {name}, {path.stem} {fault}."] * bool(is_wrong)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
