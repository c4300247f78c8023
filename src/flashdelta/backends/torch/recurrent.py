"""The recurrence as it is defined, a token at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .decay import decay_, split_factor
from .tokens import Tokens


class Step(NamedTuple):
    """One token of every row and head. Each term is `[rows * HV, 1, channels]`."""

    query: Tensor
    key: Tensor
    erased: Tensor
    written: Tensor
    whole: Tensor
    rest: Tensor

    def apply(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Update `state`, `[rows * HV, K, V]`, in place. Return the unscaled output, and the update under the key."""
        decay_(state, self.whole.mT, self.rest.mT)
        update = self.written - self.erased @ state
        state.addcmul_(self.key.mT, update)
        return self.query @ state, update


def steps(tokens: Tokens) -> Iterator[Step]:
    q, k, v, log2_decay, erase, write = (term.flatten(0, 1) for term in tokens)
    terms = (q, k, erase * k, write * v, *split_factor(log2_decay))
    return map(Step, *(term.split(1, dim=1) for term in terms))


def advance(tokens: Tokens, state: Tensor) -> Tensor:
    """Update `state`, `[rows * HV, K, V]`, in place, and return the unscaled output, `[rows * HV, T, V]`."""
    return torch.cat([step.apply(state)[0] for step in steps(tokens)], dim=1)
