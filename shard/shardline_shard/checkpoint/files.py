"""Read the small files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from shardline_shard.errors import Refusal


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read as JSON: {error}. Export or copy it again.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} must hold a JSON object. Export or copy it again.")
    return content
