"""Decay factors from base-2 logarithms, for any logarithm from 0 to -inf."""

import math

import torch
from torch import Tensor

from .scalars import scalar

# Smaller factors become zero. A product of two survivors is still a normal number, and CPUs crawl on subnormal ones.
_NEGLIGIBLE_LOG2 = -60
_NEGLIGIBLE = 2.0**_NEGLIGIBLE_LOG2
_SLOW_LOG2 = -0.25


def floored(log2_decay: Tensor) -> Tensor:
    """A finite stand-in with the same `factor`, so that masking it by a product cannot make NaN."""
    return log2_decay.clamp_min(_NEGLIGIBLE_LOG2 - 1)


def factor(log2_decay: Tensor) -> Tensor:
    return torch.threshold(log2_decay, _NEGLIGIBLE_LOG2, -math.inf).exp2_()


def flush_(decayed: Tensor) -> Tensor:
    """Zero the negligible entries of a tensor that further decays will multiply."""
    return torch.hardshrink(decayed, _NEGLIGIBLE, out=decayed)


def split_factor(log2_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms that sum to the factor.

    A factor near 1 rounds the same way at every step, and the error piles up. `1 + expm1` keeps its low bits.
    """
    slow = torch.threshold(log2_decay, _SLOW_LOG2, 0.0)
    return factor(log2_decay - slow), slow.mul_(scalar(math.log(2))).expm1_()


def decay_(state: Tensor, whole: Tensor, rest: Tensor, origin: Tensor | None = None) -> None:
    """Multiply a state by the factor that `split_factor` gave, or fill it with that multiple of `origin`.

    Wherever `rest` is not 0, `whole` is 1.
    """
    origin = state if origin is None else origin
    torch.addcmul(origin, origin, rest, out=state).mul_(whole)
