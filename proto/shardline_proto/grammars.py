"""What a `Grammar` message means, for the router that checks one and the shard that enforces it."""

from llguidance import LLMatcher

from shardline_proto.shard_pb2 import Grammar

MAX_GRAMMAR_BYTES = 2**18
# Room for any indentation, but none for a model that would write spaces for ever.
JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


def compile_source(grammar: Grammar) -> str:
    """In llguidance's own form. Raises ValueError."""
    if (size := grammar.ByteSize()) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"it has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}.")
    match grammar.WhichOneof("kind"):
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(
                grammar.json_schema, {"whitespace_pattern": JSON_WHITESPACE}
            )
        case "regex":
            return LLMatcher.grammar_from_regex(grammar.regex)
        case "lark":
            return LLMatcher.grammar_from_lark(grammar.lark)
    raise ValueError("give one of json_schema, regex and lark.")


def first_lines(error: str) -> str:
    """llguidance may follow the cause with the whole grammar."""
    return " ".join(error.split())[:400]
