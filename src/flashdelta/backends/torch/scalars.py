"""Numbers as operands. A Python number is wrapped and converted anew by each operation, which doubles a small one."""

import functools

import torch
from torch import Tensor


@functools.lru_cache(maxsize=256)
def scalar(value: float) -> Tensor:
    """On the CPU, where any device's `add` and `mul` take it as a number. Never write to it."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def scalar_beside(tensor: Tensor, value: float) -> Tensor:
    """For operations that take no plain number, and so may want both operands on one device."""
    return scalar(value) if tensor.is_cpu else tensor.new_full((), value)
