"""Rounding of 16-bit states that keeps slow decay. See docs/numerics.md."""

import math

import triton
import triton.language as tl

from ...spec.problem import MAX_DRAFTS
from .arithmetic import narrow

_FAST_DECAY = tl.constexpr(math.log2(1 - 2**-6))
OWN_STATE = tl.constexpr(MAX_DRAFTS)  # numbers the store of a row's own state, after those of its snapshots


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = word.to(tl.uint32)
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def _linear_noise(offset: tl.tensor, slope: tl.tensor, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return slope * keys[None, :] + (slope * rows + offset)  # a tile of indices would be held between tokens


@triton.jit
def _dither(state: tl.tensor, noise: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Move each entry to one of the two values around it that `DTYPE` can hold."""
    DROPPED: tl.constexpr = 16 if DTYPE.is_bf16() else 13
    SCALE: tl.constexpr = 1.0 if DTYPE.is_bf16() else 2.0**-112  # lines fp16's subnormals up with fp32's
    bits = ((state * SCALE).to(tl.uint32, bitcast=True) + (noise >> (32 - DROPPED))) >> DROPPED << DROPPED
    return bits.to(tl.float32, bitcast=True) * (1 / SCALE)


@triton.jit
def may_dither(log2_decay: tl.tensor, seed: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """Rounding to nearest keeps a decay of the whole head by several units in the last place."""
    return True if seed is not None or VARIANT.channel_decay else log2_decay >= _FAST_DECAY


@triton.jit
def rounded(
    state: tl.tensor,
    states: tl.tensor,
    resumed: tl.tensor,
    kept: tl.tensor,
    key: tl.tensor,
    seed: tl.tensor,
    store: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    VARIANT: tl.constexpr,
    is_known: tl.tensor = None,
) -> tl.tensor:
    """Ready some rows for a store to `states`, which rounds to nearest.

    A seed dithers every entry. Otherwise those that no write has moved are dithered, by the latest key and the resumed
    bits of each 8 rows. These change the noise where a key repeats. `kept` is what decay has left of the resumed state.
    Unless that `is_known` it is 1, and any entry that has stayed close counts as unmoved.
    """
    DTYPE: tl.constexpr = states.dtype.element_ty
    if not DTYPE.is_fp32():
        keys, rows = tl.arange(0, VARIANT.keys).to(tl.uint32), values[:, None].to(tl.uint32)
        if seed is not None:
            word = tl.load(seed)
            offset = _mix(_mix(word + _mix(word >> 32)) + (head * (OWN_STATE + 1) + store + 1).to(tl.uint32))
            noise = _linear_noise(offset, _mix(offset), rows * VARIANT.key_dim, keys)
            state = tl.where(state == state, _dither(state, noise, DTYPE), state)
        elif resumed.dtype == DTYPE:
            salt = tl.sum((key.to(tl.float32).to(tl.uint32, bitcast=True) >> 16) * (2 * keys + 1))
            halves = resumed.to(tl.uint16, bitcast=True).to(tl.uint32) << (keys % 2 * 16)[None, :]
            sums = tl.sum(halves, axis=1).reshape(values.shape[0] // 8, 8)
            salt += (tl.zeros_like(sums) + tl.sum(sums, axis=1, keep_dims=True)).reshape(values.shape[0], 1)
            golden, pairs = tl.full([], 0x9E3779B9, tl.uint32), rows * ((VARIANT.key_dim + 1) // 2)
            dithered = _dither(state, _linear_noise(_mix(salt), golden, pairs, keys // 2), DTYPE)
            nearest, unwritten = narrow(state, DTYPE), narrow(resumed.to(tl.float32) * kept, DTYPE).to(tl.float32)
            if is_known is None:
                is_unmoved = nearest.to(tl.float32) == unwritten
            else:
                slack = tl.where(is_known, 0.0, 2.0**-4 if DTYPE.is_bf16() else 2.0**-7)
                is_unmoved = tl.abs(nearest.to(tl.float32) - unwritten) <= slack * tl.abs(unwritten)
            state = tl.where(is_unmoved, dithered, state)
    return state
