"""Decode: the recurrence as it is defined, a token at a time."""

import torch
from torch import Tensor

from .decay import decay_, split_factor
from .tokens import Tokens


def advance(tokens: Tokens, state: Tensor) -> Tensor:
    """Update `state`, `[rows * HV, K, V]`, in place, and return the unscaled output, `[rows * HV, T, V]`."""
    q, k, v, log2_decay, erase, write = (term.flatten(0, 1) for term in tokens)
    terms = (q, k, erase * k, write * v, *split_factor(log2_decay))
    outputs = []
    for query, key, erased, written, whole, rest in zip(*(term.split(1, dim=1) for term in terms), strict=True):
        decay_(state, whole.mT, rest.mT)
        state.addcmul_(key.mT, written - erased @ state)
        outputs.append(query @ state)
    return torch.cat(outputs, dim=1)
