"""Rounding and matrix products that give the same answers on a GPU and in Triton's interpreter.

The interpreter truncates when it converts to bf16, and multiplies bf16 values as if they were integers.
"""

import triton
import triton.language as tl

from . import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest."""
    if INTERPRETED and DTYPE.is_bf16():
        x = x.to(tl.float32)
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor = None) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def operand(x: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """Convert to the dtype of matrix products. It is never fp16, whose range a state can exceed."""
    return narrow(x, tl.float32 if VARIANT.wide else tl.bfloat16)


@triton.jit
def remainder(x: tl.tensor) -> tl.tensor:
    """What rounding to bf16 drops, as a second bf16."""
    return narrow(x - narrow(x, tl.bfloat16).to(tl.float32), tl.bfloat16)


@triton.jit
def unbiased(x: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """Make a tf32 product round this operand to nearest. Left alone it truncates."""
    if VARIANT.precision == "tf32":
        x = (x.to(tl.uint32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def scaled(x: tl.tensor, factor: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """`x * factor` as an operand. A bf16 `x` is multiplied in bf16, two elements an instruction."""
    if x.dtype.is_bf16():
        factor = narrow(factor, tl.bfloat16)
    if INTERPRETED:
        x, factor = x.to(tl.float32), factor.to(tl.float32)
    return operand(x * factor, VARIANT)


@triton.jit
def _parts(x: tl.tensor, DROPPED: tl.constexpr) -> tl.tuple:
    """`x` rounded to so many bits fewer, and the rest. Triton's own split converts and tests each entry singly."""
    high = ((x.to(tl.uint32, bitcast=True) + (1 << (DROPPED - 1))) >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, VARIANT: tl.constexpr, accumulator: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator, input_precision="ieee")
    elif VARIANT.precision == "tf32x3" and a.dtype.is_fp32():
        a_high, a_low = _parts(a, 13)
        b_high, b_low = _parts(b, 13)
        small = tl.dot(a_low, b_high, tl.dot(a_high, b_low, input_precision="tf32"), input_precision="tf32")
        total = tl.dot(a_high, b_high, small, input_precision="tf32")
        return total if accumulator is None else accumulator + total
    else:
        return tl.dot(a, b, accumulator, input_precision=VARIANT.precision)


@triton.jit
def state_dot(a: tl.tensor, b: tl.tensor, VARIANT: tl.constexpr, accumulator: tl.tensor = None) -> tl.tensor:
    """A product that reads or writes a state. Those between tokens cancel on near-equal keys, and need more bits."""
    if not VARIANT.coarse_states:
        return dot(a, b, VARIANT, accumulator)
    else:
        a_high, a_low = [narrow(part, tl.bfloat16) for part in _parts(a, 16)]
        b_high, b_low = [narrow(part, tl.bfloat16) for part in _parts(b, 16)]
        return dot(a_high, b_high, VARIANT, dot(a_low, b_high, VARIANT, dot(a_high, b_low, VARIANT, accumulator)))
