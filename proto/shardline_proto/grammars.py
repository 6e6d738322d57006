"""What a `Grammar` message means, for the router that checks one and the shard that enforces it."""

import subprocess
import sys
from functools import lru_cache
from typing import TYPE_CHECKING

from llguidance import LLMatcher

from shardline_proto import trial
from shardline_proto.shard_pb2 import Grammar

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

MAX_GRAMMAR_BYTES = 2**18
JSON_OPTIONS: "JsonCompileOptions" = {
    # Room for any indentation, but none for a model that would write spaces for ever.
    "whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}",
    # pydantic writes `oneOf`, `uniqueItems` and formats of its own for everyday types.
    "coerce_one_of": True,
    "lenient": True,
}


def compile_source(grammar: Grammar) -> str:
    """In llguidance's own form. Raises ValueError."""
    if (size := grammar.ByteSize()) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"it has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}.")
    match grammar.WhichOneof("kind"):
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(grammar.json_schema, overrides=JSON_OPTIONS)
        case "regex":
            return LLMatcher.grammar_from_regex(grammar.regex)
        case "lark":
            return LLMatcher.grammar_from_lark(grammar.lark)
    raise ValueError("give one of json_schema, regex and lark.")


@lru_cache(maxsize=128)
def try_out(source: str) -> str:
    """Compile it in a process of its own, and return any fault.

    Raises ValueError if it is not safe to compile in this one.
    """
    command = [sys.executable, trial.__file__]
    ended = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if ended.returncode < 0:
        raise ValueError(
            f"it is nested too deeply, or takes over {trial.MAX_CPU_S} s or "
            f"{trial.MAX_MEMORY_BYTES >> 30} GiB to compile. Simplify it."
        )
    if ended.returncode:
        raise RuntimeError(f"A grammar could not be tried out: {ended.stderr.decode()}")
    return first_lines(ended.stdout.decode())


def first_lines(error: str) -> str:
    """llguidance may follow the cause with the whole grammar."""
    return " ".join(error.split())[:400]
