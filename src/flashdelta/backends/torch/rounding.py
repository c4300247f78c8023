"""Stochastic rounding of 16-bit states. The Triton and CUDA kernels draw the same noise; see docs/numerics.md."""

import torch
from torch import Tensor

from ...call import MAX_DRAFTS

_WORD = 2**32 - 1
# The low bits of an fp32 that each dtype drops, and the factor that lines its subnormals up with fp32's.
_FORMATS = {torch.bfloat16: (16, 1.0), torch.float16: (13, 2.0**-112)}


def dither(states: Tensor, dtype: torch.dtype, seed: Tensor, token: int | None) -> Tensor:
    """Move each entry of `[rows, HV, K, V]` fp32 states to one of the two values of `dtype` around it.

    `token` is the draft that a snapshot follows, or `None` for a row's own state.
    """
    if dtype not in _FORMATS:
        return states
    dropped, scale = _FORMATS[dtype]
    noise = _noise(seed.reshape(()), MAX_DRAFTS if token is None else token, *states.shape[1:]) >> (32 - dropped)
    bits = ((states * scale).view(torch.int32) + noise.int()) >> dropped << dropped
    return torch.where(states.isnan(), states, bits.view(torch.float32) * (1 / scale))


def _noise(seed: Tensor, store: int, heads: int, key_dim: int, value_dim: int) -> Tensor:
    head, key, value = (torch.arange(size, device=seed.device) for size in (heads, key_dim, value_dim))
    offset = _mix(_mix(seed + _mix(seed >> 32)) + head * (MAX_DRAFTS + 1) + store + 1)[:, None, None]
    return (_mix(offset) * (value * key_dim + key[:, None]) + offset) & _WORD


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & _WORD
    return word ^ (word >> 16)
