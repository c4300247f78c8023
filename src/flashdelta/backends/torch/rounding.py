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
    dithered = _dither(states, dtype, _mix(seed + _mix(seed >> 32)) + store, _entries(states))
    return torch.where(states.isnan(), states, dithered)


def dither_unmoved(states: Tensor, resumed: Tensor, key: Tensor) -> Tensor:
    """The same for each entry that would round back to its `resumed` value. `key`, `[rows, HV, K]`, is the seed."""
    channel = torch.arange(key.size(2), device=key.device)
    salt = ((key.float().view(torch.int32) >> 16 & 0xFFFF) * (2 * channel + 1)).sum(2)
    dithered = _dither(states, resumed.dtype, salt, resumed.float().view(torch.int32) + _entries(states))
    has_moved = states.to(resumed.dtype).view(torch.int16) != resumed.view(torch.int16)
    return torch.where(has_moved.logical_or_(states.isnan()), states, dithered)


def _entries(states: Tensor) -> Tensor:
    """Each entry's index, `[K, V]`, laid out as the states are so that the two can be walked together."""
    keys, values = states.shape[2:]
    key, value = (torch.arange(size, dtype=torch.int32, device=states.device) for size in (keys, values))
    return value * keys + key[:, None] if states.stride(3) == 1 else (value[:, None] * keys + key).T


def _dither(states: Tensor, dtype: torch.dtype, salt: Tensor, entries: Tensor) -> Tensor:
    """A NaN may come out as anything."""
    dropped, scale = _FORMATS[dtype]
    offset = _mix(salt)[..., None, None]
    # Only the low 32 bits count, and int32 keeps just those as it wraps.
    noise = (entries * _mix(offset).int()).add_(offset.int()).bitwise_right_shift_(32 - dropped)
    noise.bitwise_and_((1 << dropped) - 1)
    bits = ((states if scale == 1 else states * scale).view(torch.int32) + noise).bitwise_and_(-1 << dropped)
    return bits.view(torch.float32) if scale == 1 else bits.view(torch.float32).mul_(1 / scale)


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & _WORD
    return word ^ (word >> 16)
