"""What a compiled kernel uses, and how to read that from each maker's tools."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

_MATRIX = re.compile(r"(?:@\S+ )?((?:v_mfma_|v_wmma_|mma\.sync|wgmma\.mma_async|tcgen05\.mma|HG?MMA\.)[\w.:]*)")
_NVIDIA_COMMENT, _AMD_COMMENT = re.compile(r"//.*|/\*.*?\*/"), re.compile(r";.*")
# An indented line that is no directive, or a label that a branch can name. Debug information has labels of its own.
_CODE_LINE = re.compile(r"\s+[@A-Za-z]|\.LBB|\$L__BB|\.L_x_")
_RESERVED_SHARED_BYTES = 1024  # by the driver, outside a block's limit


class Code(NamedTuple):
    registers: int  # of one thread
    spills: int  # 32-bit registers of one thread
    stack_bytes: int  # of one thread
    matrix_instructions: dict[str, int]
    fingerprint: str  # of the instructions alone


@dataclass(frozen=True, slots=True)
class Usage:
    """One compiled variant."""

    backend: str
    kernel: str
    warps: int
    stages: int | None  # of Triton's pipeliner
    shared_bytes: int
    code: Code


def read_amd(assembly: str) -> Code:
    names = "vgpr_count", "vgpr_spill_count", "private_segment_fixed_size"
    registers, spills, stack = (_figure(f".{name}:", assembly) for name in names)
    return Code(registers, spills, stack, *_read_instructions(_AMD_COMMENT.sub("", assembly)))


def read_nvidia(assembly: str, resource_usage: str) -> Code:
    """From PTX or SASS, and what `cuobjdump -res-usage` prints. These kernels' stacks hold only their spills."""
    registers, stack = _figure("REG:", resource_usage), _figure("STACK:", resource_usage)
    return Code(registers, stack // 4, stack, *_read_instructions(_NVIDIA_COMMENT.sub("", assembly)))


def static_shared_bytes(resource_usage: str, *, is_reserved: bool) -> int:
    """From sm_90 on, the report includes what the driver reserves."""
    return max(0, _figure("SHARED:", resource_usage) - _RESERVED_SHARED_BYTES * is_reserved)


def _read_instructions(assembly: str) -> tuple[dict[str, int], str]:
    lines = [" ".join(line.split()) for line in assembly.splitlines() if _CODE_LINE.match(line)]
    matrix = Counter(match[1] for match in map(_MATRIX.match, lines) if match)
    return dict(matrix), hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def _figure(label: str, report: str) -> int:
    if not (match := re.search(re.escape(label) + r"\s*(\d+)", report)):
        raise ValueError(f"the compiler's report has no {label!r}")
    return int(match[1])
