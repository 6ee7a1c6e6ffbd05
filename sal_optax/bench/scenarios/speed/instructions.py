"""Counts the work of a compiled step from its HLO text, which needs no run on the device."""

import collections
import math
import re

from sal_optax.bench.runner import Result

_INSTRUCTION_PATTERN = re.compile(r"(%[\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)")
_ARRAY_PATTERN = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_KERNEL_OPCODES = ("fusion", "dot", "convolution", "custom-call", "copy")


def count_instructions(hlo_text: str) -> Result:
    """Counts the kernels that every step runs, and their operands' and results' bytes.

    The contents of branches and loops are excluded. An operand counts in full, even if a kernel
    reads only a slice of it.
    """
    sizes, opcodes, total_bytes = {}, collections.Counter(), 0
    entry = hlo_text.partition("\nENTRY")[2]
    for name, result_type, opcode, operands in _INSTRUCTION_PATTERN.findall(entry):
        sizes[name] = _count_type_bytes(result_type)
        opcodes[opcode] += 1
        if opcode in _KERNEL_OPCODES:
            total_bytes += sum(sizes[x] for x in (name, *re.findall(r"%[\w.-]+", operands)))
    return {
        "kernels": sum(opcodes[opcode] for opcode in _KERNEL_OPCODES),
        "branches": opcodes["conditional"],
        "loops": opcodes["while"],
        "moved_gb": total_bytes / 1e9,
    }


def _count_type_bytes(hlo_type: str) -> int:
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in _ARRAY_PATTERN.findall(hlo_type)
    )
