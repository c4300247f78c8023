"""The recurrence as it is defined, a token at a time."""

from collections.abc import Iterable, Sequence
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

    def apply(self, state: Tensor, origin: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Update `state`, `[rows * HV, K, V]`, in place. Return the unscaled output, and the update under the key."""
        query, key, erased, written, whole, rest = self
        key = key.mT
        if whole.size(2) > 1:
            whole, rest = whole.mT, rest.mT
        decay_(state, whole, rest, origin)
        update = written - torch.bmm(erased, state)
        return torch.bmm(query, state.addcmul_(key, update)), update


def terms_of(tokens: Tokens) -> Step:
    """Those of all the steps, side by side."""
    q, k, v, log2_decay, erase, write = tokens
    return Step(q, k, erase * k, write * v, *split_factor(log2_decay))


def steps(tokens: Tokens) -> Iterable[Step]:
    return _split(terms_of(tokens), 1, dim=1)


def advance(tokens: Tokens, *blocks: Tensor, origins: Sequence[Tensor] = ()) -> Tensor:
    """Update the states in place, and return the unscaled output, `[rows * HV, T, V]`.

    The states, `[rows * HV, K, V]`, may come in blocks of one size, each of which takes all its tokens in turn. Given
    `origins`, one a block, the first token reads those instead, which saves copying them into the blocks.
    """
    outputs = []
    for index, terms in enumerate(_split(terms_of(tokens), blocks[0].size(0), dim=0)):
        first, *later = _split(terms, 1, dim=1)
        results = [first.apply(blocks[index], origins[index] if origins else None)[0]]
        results += [step.apply(blocks[index])[0] for step in later]
        outputs.append(_join(results, dim=1))
    return _join(outputs, dim=0)


def _split(terms: Step, size: int, dim: int) -> Iterable[Step]:
    return (terms,) if terms.query.size(dim) == size else map(Step, *(term.split(size, dim) for term in terms))


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
