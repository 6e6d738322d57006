"""Read a compiled TPU program for what it moves to and from HBM.

The compiler's own "bytes accessed" adds up every operand and result of every instruction. That
counts what stays in the chip's VMEM too, and a prefetched weight three times.
"""

import math
import re
from dataclasses import dataclass

INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, (.*))?$")
ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\](\{[^}]*\})?")
MOVES_NOTHING = {"parameter", "get-tuple-element", "bitcast", "tuple", "constant"}


@dataclass(frozen=True)
class Array:
    shape: tuple
    size: int
    in_hbm: bool


def arrays_in(text):
    for _, bits, dimensions, layout in ARRAY.findall(text):
        shape = tuple(int(n) for n in dimensions.split(",") if n)
        yield Array(shape, math.prod(shape) * int(bits or 8) // 8, "S(" not in layout)


def instructions(program):
    """Of the entry computation: the opcode, the results, the operands, and any code it calls."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{$(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def called(text):
        names = re.findall(r"calls=%([\w.-]+)", text)
        return "".join(bodies[name] + called(bodies[name]) for name in names)

    results = {}
    for line in program[program.index("\nENTRY") :].splitlines():
        if match := INSTRUCTION.match(line):
            name, kind, opcode, operands, rest = match.groups("")
            results[name] = list(arrays_in(kind))
            used = [a for operand in re.findall(r"%([\w.-]+)", operands) for a in results[operand]]
            yield opcode, results[name], used, called(rest)


def hbm_bytes(program):
    total = 0
    for opcode, results, operands, body in instructions(program):
        assert opcode != "while", "a loop's body would have to be counted for each turn"
        if opcode in MOVES_NOTHING or opcode.endswith("-done"):
            continue
        if opcode == "slice-start":
            total += results[1].size * (results[0].in_hbm + results[1].in_hbm)
        elif opcode == "copy-start":
            total += sum(array.size for array in results[:2] if array.in_hbm)
        elif " scatter(" in body:  # in place, so it writes only its updates
            total += sum(array.size for array in operands if array.shape != results[0].shape)
        else:
            most = results[0].size if " gather(" in body else math.inf
            total += sum(min(array.size, most) for array in operands if array.in_hbm)
            total += sum(array.size for array in results if array.in_hbm)
    return total


def cache_copies(program, lengths):
    firsts = {(length,) for length in lengths}
    return sum(
        opcode in ("copy", "copy-start", "slice-start") and results[0].shape[:1] in firsts
        for opcode, results, *_ in instructions(program)
    )
