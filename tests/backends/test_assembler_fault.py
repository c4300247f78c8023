"""No kernel has the pattern that NVIDIA's assembler inverts, from CUDA 12.8 to 13.0 at least. See `csrc/faults.cuh`."""

import re

import compiling
import pytest
from cases import LAYER, short_id
from variants import prefill, step

import flashdelta as fd
from flashdelta.tools.inspection.calls import launches

pytestmark = pytest.mark.slow

_INSTRUCTION = re.compile(r"^\s*([a-z][\w.]*)\s+(%\w+), ([^;]*);", re.MULTILINE)
INVERTED = """
    selp.u16 %rs1, 1, 0, %p1;
    mul.wide.u16 %r1, %rs1, 2;
    selp.b32 %r2, 64, 0, %p2;
    or.b32 %r3, %r2, %r1;
    setp.eq.s32 %p3, %r3, 0;
"""


def joined_flags(ptx):
    """The comparisons with zero of two or more joined values, each of which is a constant or zero."""
    instructions = [(name, result, rest.split(", ")) for name, result, rest in _INSTRUCTION.findall(ptx)]
    flags = {}
    for name, result, operands in instructions:
        if name.startswith("selp") and "0" in operands[:2] and not any("%" in value for value in operands[:2]):
            flags[result] = 1
        elif name.startswith(("mul", "shl", "cvt")) and operands[0] in flags:
            flags[result] = flags[operands[0]]
        elif name.startswith(("or.b", "add.s")) and all(operand in flags for operand in operands):
            flags[result] = sum(flags[operand] for operand in operands)
    comparisons = (operands for name, _, operands in instructions if name.startswith(("setp.eq", "setp.ne")))
    return [operands[0] for operands in comparisons if operands[1] == "0" and flags.get(operands[0], 0) > 1]


def routed(is_prefill=False, **options):
    phase, case = (prefill if is_prefill else step)(**options)
    return phase, case | {"write_slots": case["slots"].clone(), "has_state": case["slots"] > 0}


def scan_every_kernel(backend, make, options):
    from triton.backends.compiler import GPUTarget

    from flashdelta.backends.cuda import driver, nvrtc

    return [
        joined_flags(
            nvrtc.compile_source(launch.source, launch.macros).ptx
            if isinstance(launch, driver.Launch)
            else launch.compile(GPUTarget("cuda", 90, 32)).asm["ptx"]
        )
        for launch in launches(*compiling.operands_of(make, options), backend, fd.Device.named("sm_90"))
    ]


@pytest.fixture(scope="module")
def compiler():
    with compiling.compiler() as process:
        yield process


def test_the_pattern_is_found():
    assert joined_flags(INVERTED) == ["%r3"]


@pytest.mark.parametrize("name", ["sm90", "triton"])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (routed, {"form": "decode"}),
        (routed, {"is_prefill": True, "checkpoint_every": 64, **LAYER}),
        *((step, {"form": form}) for form in ("table", "rolling", "side", "deferred", "replay", "commit")),
    ],
    ids=lambda value: getattr(value, "__name__", None) or short_id(value),
)
def test_no_kernel_has_it(compiler, name, make, options):
    found = compiler.call(scan_every_kernel, name, make, options)
    assert found and not any(found)
