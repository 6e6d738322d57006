"""A program that compiles the grammar on its standard input, and prints any fault.

llguidance recurses once for each link in a chain of references, and has steps that no fuel bounds,
so a few kilobytes can overflow a stack or take minutes. Here that ends only this process.
"""

import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_CPU_S = 2
MAX_MEMORY_BYTES = 2**30
STACK_BYTES = 2**21  # a quarter of a thread's usual stack, so what passes here is safe elsewhere


def find_fault(source: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    if fault := LLMatcher.validate_grammar(source, limits=limits):
        return fault
    tokenizer = LLTokenizer("byte")
    source = re.sub(r"<\[\d+\]>", "<[256]>", source)  # it lacks the model's special tokens
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=limits)
    matcher.compute_bitmask()
    fault = matcher.get_error()
    return "no text can satisfy it." if fault.startswith("NoExtension") else fault


if __name__ == "__main__":
    for kind, limit in (
        (resource.RLIMIT_CPU, MAX_CPU_S),
        (resource.RLIMIT_DATA, MAX_MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(STACK_BYTES)
    outcome = ThreadPoolExecutor(1).submit(find_fault, sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(str(outcome.exception() or outcome.result()).encode())
