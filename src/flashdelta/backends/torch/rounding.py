"""Rounding of 16-bit states that keeps slow decay. The kernels draw the same noise; see docs/numerics.md."""

import torch
from torch import Tensor
from torch.nn import functional

from ...spec.problem import MAX_DRAFTS

_WORD, _GOLDEN = 2**32 - 1, 0x9E3779B9 - 2**32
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
    offset = _mix(_mix(seed + _mix(seed >> 32)) + store)[:, None, None]
    noise = _linear_noise(states, offset, _mix(offset).int(), shared_by=1)
    return torch.where(states.isnan(), states, _dither(states, dtype, noise))


def dither_unmoved(states: Tensor, resumed: Tensor, key: Tensor, log2_kept: Tensor) -> Tensor:
    """The same for each entry that would round as its `resumed` value does after a decay of `log2_kept`.

    The seed is the latest `key`, `[rows, HV, K]`, plus the resumed bits of each 8 value rows. These change the noise
    where a key repeats. Steps of the golden ratio spread the noise evenly, which leaves no gap for all to stay in.
    """
    channel = torch.arange(key.size(2), device=key.device)
    salt = ((key.float().view(torch.int32) >> 16 & 0xFFFF) * (2 * channel + 1)).sum(2)
    bits = resumed.view(torch.int16).int().bitwise_and_(0xFFFF) << (16 * (channel % 2)).int()[:, None]
    by_value = functional.pad(bits.sum(2, dtype=torch.int32), (0, -resumed.size(3) % 8))
    sums = by_value.unflatten(2, (-1, 8)).sum(3).repeat_interleave(8, dim=2)[..., : resumed.size(3)]
    noise = _linear_noise(states, _mix(salt[..., None] + sums)[:, :, None], _GOLDEN, shared_by=2)
    unwritten = (resumed * log2_kept.exp2()).to(resumed.dtype)
    has_moved = states.to(resumed.dtype).view(torch.int16) != unwritten.view(torch.int16)
    return torch.where(has_moved.logical_or_(states.isnan()), states, _dither(states, resumed.dtype, noise))


def _linear_noise(states: Tensor, offset: Tensor, slope: Tensor | int, *, shared_by: int) -> Tensor:
    """In int32, which wraps to the 32 bits that count, and laid out as the states are, so that loops vectorise."""
    keys, values = states.shape[2:]
    key, value = (torch.arange(size, dtype=torch.int32, device=states.device) for size in (keys, values))
    along = slope * (key // shared_by)[:, None]
    first = slope * (value * -(-keys // shared_by)) + offset.int()  # at key 0
    return along.add(first) if states.stride(3) == 1 else along.mT.add(first.mT).mT


def _dither(states: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """This uses `noise` up. A NaN may come out as anything."""
    dropped, scale = _FORMATS[dtype]
    noise.bitwise_right_shift_(32 - dropped).bitwise_and_((1 << dropped) - 1)
    bits = ((states if scale == 1 else states * scale).view(torch.int32) + noise).bitwise_and_(-1 << dropped)
    return bits.view(torch.float32) if scale == 1 else bits.view(torch.float32).mul_(1 / scale)


def _mix(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * 0x85EBCA6B & _WORD
    word = (word ^ (word >> 13)) * 0xC2B2AE35 & _WORD
    return word ^ (word >> 16)
