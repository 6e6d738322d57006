"""Refuse a bad grammar before its reply begins."""

from shardline_proto import shard_pb2 as pb
from shardline_proto.grammars import TooManyCostly, Trials, compile_source, first_lines, try_out
from shardline_router.errors import Invalid, Overloaded
from shardline_router.generation import Grammar

MAX_COSTLY = 4  # for each client, since each holds one of the places that all requests share

_trials = Trials(try_out, MAX_COSTLY)


async def check_grammar(grammar: Grammar, client: str = "") -> None:
    """Only a grammar that is new waits, for another process."""
    try:
        message = pb.Grammar()
        setattr(message, grammar.kind, grammar.text)
        await _trials.check(compile_source(message), client)
    except ValueError as error:
        fault = first_lines(str(error))
        raise Invalid(f"the grammar or tool schema cannot be used: {fault}") from None
    except TooManyCostly:
        raise Overloaded(
            f"this grammar is slow to compile, and {MAX_COSTLY} more such are waiting. Try again "
            "shortly, or simplify it."
        ) from None
