"""`shardline check`: will this checkpoint start with these settings, and on that hardware?"""

import gc
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace

from shardline.hardware.instances import find_instance
from shardline.hardware.splitting import split
from shardline.roles import require_shard_libraries
from shardline_shard.base.config import ShardConfig
from shardline_shard.base.errors import Refusal
from shardline_shard.checkpoint.record import Record


def check(
    config: ShardConfig, instance: str | None, environment: Mapping[str, str], *, as_json: bool
) -> int:
    """Print what the loader would decide, or its refusal. Returns the exit status."""
    record, refusal, weight_bytes, found = Record(), None, None, None
    gc.disable()  # collecting only slows the imports of so short a process
    try:
        require_shard_libraries()
        from shardline.hardware.fitting import fit
        from shardline_router.prompt.conversation import describe
        from shardline_router.prompt.encoder import Encoder
        from shardline_router.prompt.template import ChatTemplate
        from shardline_shard.checkpoint.inspection import inspect

        if instance is None:
            split(replace(config, sharded=None), None)  # for what is wrong on any host
            checkpoint = inspect(config, record, download=False)
            weight_bytes, text = checkpoint.weight_bytes, checkpoint.text
            template = ChatTemplate(text.chat_template, text.special_tokens)
            for note in describe(template, Encoder(text.tokenizer, eos_ids=text.eos_ids)):
                record.note(**note)
        elif (found := fit(config, find_instance(instance), environment, record)).footprint:
            weight_bytes = found.footprint.weight_bytes
        else:
            way_out = "; or with ".join(found.would_fit)
            way_out = f"It would fit with {way_out}." if way_out else "No one change is enough."
            refusal = f"It does not fit {found.instance}. {found.shortfall} {way_out}"
    except Refusal as error:
        refusal = str(error)

    if as_json:
        report = {
            "model_id": config.model_id,
            "ok": refusal is None,
            "refusal": refusal,
            "weight_bytes": weight_bytes,
            "fit": found and asdict(found),
            "decisions": [asdict(decision) for decision in record],
        }
        print(json.dumps(report, indent=2))
    else:
        for decision in record:
            print(f"{decision.topic:<15} {decision.value}  [{decision.source}]", flush=True)
        if refusal:
            print(f"Refused: {refusal}", file=sys.stderr)
        elif found:
            print(f"OK: it fits {found.instance}. To check its other files, leave out --instance.")
        else:
            print(f"OK: {config.model_id} can be served.")
    return int(refusal is not None)
