"""Refuse a bad grammar before its reply begins."""

from llguidance import LLMatcher

from shardline_proto import shard_pb2 as pb
from shardline_proto.grammars import compile_source, first_lines
from shardline_router.errors import Invalid
from shardline_router.generation import Grammar


def check_grammar(grammar: Grammar) -> None:
    """This can take a second, but releases the GIL."""
    try:
        message = pb.Grammar()
        setattr(message, grammar.kind, grammar.text)
        fault = LLMatcher.validate_grammar(compile_source(message))
    except ValueError as error:
        fault = str(error)
    if fault:
        raise Invalid(f"the grammar cannot be used: {first_lines(fault)}")
