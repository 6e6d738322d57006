"""Refuse a bad grammar before its reply begins."""

from shardline_proto import shard_pb2 as pb
from shardline_proto.grammars import compile_source, first_lines, try_out
from shardline_router.errors import Invalid
from shardline_router.generation import Grammar


def check_grammar(grammar: Grammar) -> None:
    """This can wait seconds for another process, without the GIL."""
    try:
        message = pb.Grammar()
        setattr(message, grammar.kind, grammar.text)
        fault = try_out(compile_source(message))
    except ValueError as error:
        fault = first_lines(str(error))
    if fault:
        raise Invalid(f"the grammar or tool schema cannot be used: {fault}")
