"""What a compiled kernel uses, and how to read that from each maker's tools."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

_AMD_MATRIX = re.compile(r"^\s*(v_(?:mfma|wmma)_\w+)", re.MULTILINE)
_NVIDIA_MATRIX = re.compile(r"^\s*(?:@\S+\s+)?((?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)[\w.:]*)", re.MULTILINE)


class Code(NamedTuple):
    registers: int  # of one thread
    spills: int  # 32-bit registers of one thread
    stack_bytes: int  # of one thread
    matrix_instructions: dict[str, int]


@dataclass(frozen=True, slots=True)
class Usage:
    """One compiled variant. `binary` tells variants apart."""

    kernel: str
    binary: str
    warps: int
    stages: int
    shared_bytes: int
    code: Code


def read_amd(assembly: str) -> Code:
    names = "vgpr_count", "vgpr_spill_count", "private_segment_fixed_size"
    registers, spills, stack = (_figure(f".{name}:", assembly) for name in names)
    return Code(registers, spills, stack, dict(Counter(_AMD_MATRIX.findall(assembly))))


def read_nvidia(ptx: str, resource_usage: str) -> Code:
    """`resource_usage` is what `cuobjdump -res-usage` prints. A Triton kernel's stack holds only its spills."""
    stack = _figure("STACK:", resource_usage)
    return Code(_figure("REG:", resource_usage), stack // 4, stack, dict(Counter(_NVIDIA_MATRIX.findall(ptx))))


def _figure(label: str, report: str) -> int:
    if not (match := re.search(re.escape(label) + r"\s*(\d+)", report)):
        raise ValueError(f"the compiler's report has no {label!r}")
    return int(match[1])
