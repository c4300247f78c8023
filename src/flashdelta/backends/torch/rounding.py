"""Rounding of 16-bit states that keeps slow decay. The kernels draw the same noise; see docs/numerics.md."""

import torch
from torch import Tensor

from ...call import MAX_DRAFTS

_WORD = 2**32 - 1
# The low bits of an fp32 that each dtype drops, and the factor that lines its subnormals up with fp32's.
_FORMATS = {torch.bfloat16: (16, 1.0), torch.float16: (13, 2.0**-112)}


def dither_all(states: Tensor, dtype: torch.dtype, seed: Tensor, token: int | None) -> Tensor:
    """Move each entry of `[rows, HV, K, V]` fp32 states to one of the two values of `dtype` around it.

    `token` is the draft that a snapshot follows, or `None` for a row's own state.
    """
    if dtype not in _FORMATS:
        return states
    seed, head = seed.reshape(()), torch.arange(states.size(1), device=states.device)
    store = head * (MAX_DRAFTS + 1) + (MAX_DRAFTS if token is None else token) + 1
    return _dither(states, dtype, _mix(seed + _mix(seed >> 32)) + store, _entries(states))


def dither_unmoved(states: Tensor, resumed: Tensor, key: Tensor) -> Tensor:
    """The same for each entry that would round back to its `resumed` value. `key`, `[rows, HV, K]`, is the seed."""
    channel = torch.arange(key.size(2), device=key.device)
    salt = ((key.float().view(torch.int32) >> 16 & 0xFFFF) * (2 * channel + 1)).sum(2)
    dithered = _dither(states, resumed.dtype, salt, _entries(states) + resumed.float().view(torch.int32))
    return torch.where(states.to(resumed.dtype).view(torch.int16) == resumed.view(torch.int16), dithered, states)


def _entries(states: Tensor) -> Tensor:
    key, value = (torch.arange(size, device=states.device) for size in states.shape[2:])
    return value * len(key) + key[:, None]


def _dither(states: Tensor, dtype: torch.dtype, salt: Tensor, entries: Tensor) -> Tensor:
    dropped, scale = _FORMATS[dtype]
    offset = _mix(salt)[..., None, None]
    noise = ((_mix(offset) * entries + offset) & _WORD) >> (32 - dropped)
    bits = ((states * scale).view(torch.int32) + noise.int()) >> dropped << dropped
    return torch.where(states.isnan(), states, bits.view(torch.float32) * (1 / scale))


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & _WORD
    return word ^ (word >> 16)
