"""`shardline check`: will this checkpoint start with these settings?"""

import gc
import json
import sys
from dataclasses import asdict

from shardline.roles import require_shard_libraries
from shardline_shard.checkpoint.record import Record
from shardline_shard.config import ShardConfig
from shardline_shard.errors import Refusal


def check(config: ShardConfig, *, as_json: bool) -> int:
    """Print what the loader would decide, or its refusal. Returns the exit status."""
    record, refusal, weight_bytes = Record(), None, None
    gc.disable()  # collecting only slows the imports of so short a process
    try:
        require_shard_libraries()
        from shardline_shard.checkpoint.inspection import inspect

        weight_bytes = inspect(config, record, download=False).weight_bytes
    except Refusal as error:
        refusal = str(error)

    if as_json:
        report = {
            "model_id": config.model_id,
            "ok": refusal is None,
            "refusal": refusal,
            "weight_bytes": weight_bytes,
            "decisions": [asdict(decision) for decision in record],
        }
        print(json.dumps(report, indent=2))
    else:
        for decision in record:
            print(f"{decision.topic:<15} {decision.value}  [{decision.source}]", flush=True)
        if refusal:
            print(f"Refused: {refusal}", file=sys.stderr)
        else:
            print(f"OK: {config.model_id} can be served.")
    return int(refusal is not None)
