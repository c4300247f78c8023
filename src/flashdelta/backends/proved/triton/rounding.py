"""Stochastic rounding of 16-bit states."""

import triton
import triton.language as tl

from ....spec.problem import MAX_DRAFTS

OWN_STATE = tl.constexpr(MAX_DRAFTS)  # numbers the store of a row's own state, after those of its snapshots


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32)
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def dither(
    state: tl.tensor,
    states: tl.tensor,
    seed: tl.tensor,
    store: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Given a seed, move each entry of some rows to one of the two values around it that `states` can hold."""
    DTYPE: tl.constexpr = states.dtype.element_ty
    if seed is not None and not DTYPE.is_fp32():
        DROPPED: tl.constexpr = 16 if DTYPE.is_bf16() else 13
        SCALE: tl.constexpr = 1.0 if DTYPE.is_bf16() else 2.0**-112  # lines fp16's subnormals up with fp32's
        word = tl.load(seed)
        offset = _mix(_mix(word + _mix(word >> 32)) + (head * (OWN_STATE + 1) + store + 1).to(tl.uint32))
        entries = values[:, None] * VARIANT.key_dim + tl.arange(0, VARIANT.keys)[None, :]
        noise = (_mix(offset) * entries.to(tl.uint32) + offset) >> (32 - DROPPED)
        bits = ((state * SCALE).to(tl.uint32, bitcast=True) + noise) >> DROPPED << DROPPED
        state = tl.where(state == state, bits.to(tl.float32, bitcast=True) * (1 / SCALE), state)
    return state
