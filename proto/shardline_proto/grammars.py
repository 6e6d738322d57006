"""What a `Grammar` message means, for the router that checks one and the shard that enforces it."""

import asyncio
import hashlib
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

from llguidance import LLMatcher

from shardline_proto import trial
from shardline_proto.shard_pb2 import Grammar
from shardline_proto.turns import Turns

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

MAX_GRAMMAR_BYTES = 2**18
QUICK_CPU_S, MAX_CPU_S = 0.15, 2
QUICK_NICENESS, SLOW_NICENESS = 3, 10  # on a core that the model wants: a third of it, and a tenth
MAX_VERDICTS = 4096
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


class TooCostly(Exception):
    """A quick trial has run out of time."""


class TooManyCostly(Exception):
    """The caller has as many grammars waiting for a slow trial as it may."""


def try_out(source: str, is_patient: bool = False) -> str:
    """Compile and rehearse it in a process of its own, and return any fault."""
    limits = (MAX_CPU_S, SLOW_NICENESS) if is_patient else (QUICK_CPU_S, QUICK_NICENESS)
    command = [sys.executable, trial.__file__, *map(str, limits)]
    ended = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if -ended.returncode == signal.SIGPROF and not is_patient:
        raise TooCostly
    if -ended.returncode in (signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return (
            f"it is nested too deeply, or takes over {MAX_CPU_S} s or "
            f"{trial.MAX_MEMORY_BYTES >> 30} GiB to compile or to follow. Simplify it."
        )
    if ended.returncode:  # no fault of the grammar's, so it must not be remembered as one
        cause = ended.stderr.decode() or f"status {ended.returncode}"
        raise RuntimeError(f"A grammar could not be tried out: {cause}")
    return first_lines(ended.stdout.decode())


class Trials:
    """Tries each grammar once, however many ask and whatever the outcome. For one event loop.

    A new grammar gets a moment at first. The few that need more start again in a line of their own.
    """

    def __init__(self, attempt: Callable[..., str], max_costly: int = sys.maxsize) -> None:
        """`attempt` is `try_out`. A caller may have `max_costly` waiting in the second line."""
        self._attempt = attempt
        self._max_costly = max_costly
        self._quick, self._slow = Turns(2, "trial"), Turns(1, "slow-trial")
        self._verdicts: dict[bytes, tuple[str, bool]] = {}  # the least recently used first
        self._running: dict[bytes, asyncio.Task[tuple[str, bool]]] = {}
        self._num_asking = Counter[bytes]()

    async def check(self, source: str, caller: Hashable) -> bool:
        """Whether it is costly. Raises ValueError with its fault, or TooManyCostly."""
        key = hashlib.sha256(source.encode()).digest()
        known = self._verdicts.pop(key, None)
        fault, is_costly = known or await self._join(key, source, caller)
        self._verdicts[key] = fault, is_costly
        while len(self._verdicts) > MAX_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]
        if fault:
            raise ValueError(fault)
        return is_costly

    async def _join(self, key: bytes, source: str, caller: Hashable) -> tuple[str, bool]:
        if key not in self._running:
            self._running[key] = asyncio.create_task(self._try(key, source, caller))
        self._num_asking[key] += 1
        try:
            return await asyncio.shield(self._running[key])
        finally:
            self._num_asking[key] -= 1
            if not self._num_asking[key]:
                del self._num_asking[key]
                self._running.pop(key).cancel()

    async def _try(self, key: bytes, source: str, caller: Hashable) -> tuple[str, bool]:
        loop = asyncio.get_running_loop()

        def patiently() -> tuple[str, bool]:
            verdict = self._attempt(source, True), True
            # All who asked may have given up, and will then ask again.
            loop.call_soon_threadsafe(self._verdicts.setdefault, key, verdict)
            return verdict

        try:
            return await self._quick.run(partial(self._attempt, source), caller, len(source)), False
        except TooCostly:
            if self._slow.num_waiting(caller) >= self._max_costly:
                raise TooManyCostly from None
        return await self._slow.run(patiently, caller)


def first_lines(error: str) -> str:
    """llguidance may follow the cause with the whole grammar."""
    return " ".join(error.split())[:400]
