"""The shardline command, and `LLM` for generating from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardline.callers.llm import LLM, Result
    from shardline.callers.servers import RequestFailed
    from shardline.sources import UsageError
    from shardline_shard.base.errors import Refusal

__all__ = ["LLM", "Refusal", "RequestFailed", "Result", "UsageError"]
_HOMES = {"UsageError": "shardline.sources", "Refusal": "shardline_shard.base.errors"}


def __getattr__(name: str) -> object:
    """Late, since every process imports this package and most need no HTTP client."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "shardline.callers.llm")), name)
