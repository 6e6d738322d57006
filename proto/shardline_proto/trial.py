"""A program that compiles the grammar on its standard input, rehearses it, and prints any fault.

llguidance recurses once for each link in a chain of references, and has steps that no fuel bounds,
so a few kilobytes can overflow a stack or take minutes. Here that ends only this process.
"""

import os
import random
import re
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_MEMORY_BYTES = 2**30
STACK_BYTES = 2**21  # a quarter of a thread's usual stack, so what passes here is safe elsewhere
REHEARSED_BYTES, REHEARSAL_CPU_S = 512, 1  # whichever comes first
RUN_BYTES, BREAK_BYTES = 112, 16


def find_fault(source: str, cpu_s: float) -> str:
    """SIGPROF ends the process if compiling, or rehearsing, takes over `cpu_s`."""
    tokenizer = LLTokenizer("byte")
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    # How wide a grammar is costs nothing by itself. What it costs is counted as items for a mask.
    limits = LLParserLimits(max_items_in_row=2**31, verbose_errors=False)
    if fault := LLMatcher.validate_grammar(source, limits=limits):
        return fault
    source = re.sub(r"<\[[\d,-]+\]>", "<[256]>", source)  # it lacks the model's special tokens
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if fault := matcher.get_error():
        return "no text can satisfy it." if fault.startswith("NoExtension") else fault

    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    if (fault := rehearse(matcher)).startswith("NoExtension"):
        return "some text that it allows can be neither continued nor ended."
    return fault and f"it grows too ambiguous as a reply goes on. Simplify it. ({fault})"


def rehearse(start: LLMatcher) -> str:
    """Write text within the grammar, and return the fault that this meets, if any.

    Long runs of one byte are what multiply the ways to read a text, and the breaks between them
    move on through a schema. If a mask over single bytes meets llguidance's usual limits, one over
    a model's tokens may meet even those that a shard lifts them to.
    """
    rng, matcher = random.Random(0), start.deep_copy()
    deadline_s = time.thread_time() + REHEARSAL_CPU_S
    for position in range(REHEARSED_BYTES):
        if time.thread_time() > deadline_s:
            break
        allowed = matcher.compute_logit_bias()[:257]
        if matcher.is_error():
            return matcher.get_error()
        is_run = position % (RUN_BYTES + BREAK_BYTES) < RUN_BYTES
        liked = [byte for byte in (b"a1" if is_run else b'",}] .') if allowed[byte]]
        if liked:
            matcher.consume_token(liked[0] if is_run else rng.choice(liked))
        elif any(allowed):
            matcher.consume_token(rng.choice([byte for byte, is_in in enumerate(allowed) if is_in]))
        else:
            matcher = start.deep_copy()
    return ""


if __name__ == "__main__":
    os.nice(int(sys.argv[2]))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for kind, limit in ((resource.RLIMIT_DATA, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    text = sys.stdin.buffer.read().decode()
    outcome = ThreadPoolExecutor(1).submit(find_fault, text, float(sys.argv[1]))
    sys.stdout.buffer.write(str(outcome.exception() or outcome.result()).encode())
