"""What slots hold, in a form that is the same for every layout of pool and journal."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from ..backends.torch.rounding import dither_unmoved
from .indexing import is_on_host


class Tokens(NamedTuple):
    """Tokens that a state does not include, D a row. Past a row's count, parents are -1 and the rest may be anything.

    A token changes a K x V state to `diag(exp2(log2_decay)) S + key update^T`.
    """

    counts: Tensor  # [N]
    parents: Tensor  # [N, D]: an earlier token, or -1 for the state itself
    keys: Tensor  # [N, D, HV, K]
    updates: Tensor  # [N, D, HV, V]
    log2_decays: Tensor  # [N, D, HV, 1 or K]
    inputs: Tensor | None  # [N, D, C]: what each gave the convolution

    @property
    def width(self) -> int:
        return self.parents.size(1)

    def is_real(self) -> Tensor:
        return torch.arange(self.width, device=self.counts.device) < self.counts[:, None]

    def only(self, kept: Tensor) -> Self:
        """Zeros, which change no state, in place of the tokens that `kept` does not mark."""
        keys, updates, log2_decays = (
            torch.where(kept[..., None, None], term, 0.0) for term in (self.keys, self.updates, self.log2_decays)
        )
        inputs = None if self.inputs is None else torch.where(kept[..., None], self.inputs, 0.0)
        return self._replace(keys=keys, updates=updates, log2_decays=log2_decays, inputs=inputs)

    def paths(self) -> Tensor:
        """`[N, 1 + D, D]` bools: the tokens that each value of `accepted` keeps."""
        node = torch.arange(1 + self.width, device=self.counts.device)
        above = functional.pad(self.parents + 1, (1, 0))
        paths = (node[:, None] == node[1:]).expand(len(above), -1, -1)
        for _ in range(self.width.bit_length()):  # each pass doubles the reach
            paths = paths | paths.gather(1, above[..., None].expand_as(paths))
            above = above.gather(1, above)
        return paths


class Contents(NamedTuple):
    """One slot a row."""

    states: Tensor  # [N, HV, V, K]
    history: Tensor | None  # [N, C, entries]
    drafts: Tokens | None
    stored: Tensor | None = None  # the states before any token was folded in
    key: Tensor | None = None  # [N, HV, K]: that of the last such token
    log2_kept: Tensor | float = 0.0  # [N, HV, 1, 1 or K]: the decay of them all

    def advanced(self, tokens: Tokens, accepted: Tensor) -> Self:
        """After the path that ends in token `accepted - 1`, with unrounded states."""
        row = torch.arange(len(accepted), device=accepted.device)
        path = tokens.paths()[row, accepted]
        history = self.history
        if history is not None and tokens.inputs is not None:
            history = _history_after(history, tokens.inputs, path)
        key = tokens.keys[row, (accepted - 1).clamp_min(0)]
        key = key if self.key is None else torch.where(accepted[:, None, None] > 0, key, self.key)
        stored = self.states if self.stored is None else self.stored
        log2_kept = self.log2_kept + torch.where(path[..., None, None], tokens.log2_decays, 0.0).sum(1)[:, :, None]
        states = _states_after(self.states, tokens, path)
        return self._replace(states=states, history=history, stored=stored, key=key, log2_kept=log2_kept)

    def states_for(self, dtype: torch.dtype) -> Tensor:
        """Rounded as a commit would round them."""
        if self.stored is None or self.key is None or self.stored.dtype != dtype or self.states.dtype == dtype:
            return self.states.to(dtype)
        assert isinstance(self.log2_kept, Tensor)
        return dither_unmoved(self.states.mT, self.stored.mT, self.key, self.log2_kept.mT).mT.to(dtype)


def _states_after(states: Tensor, tokens: Tokens, path: Tensor) -> Tensor:
    in_use = path.any(0).nonzero().flatten().tolist() if is_on_host(path) else range(tokens.width)
    if not in_use:
        return states
    tokens = tokens.only(path)
    # Entry t is the decay from token t to the end. Sums from the end need no differences, which -inf would spoil.
    decays = functional.pad(tokens.log2_decays, (0, 0, 0, 0, 0, 1)).flip(1).cumsum(1).flip(1).exp2()
    keys, advanced = tokens.keys * decays[:, 1:], states * decays[:, 0, :, None]
    for token in in_use:  # a matrix product would be subject to autocast and tf32
        advanced.addcmul_(tokens.updates[:, token, :, :, None], keys[:, token, :, None])
    return torch.where(path.any(1)[:, None, None, None], advanced, states)


def _history_after(history: Tensor, inputs: Tensor, path: Tensor) -> Tensor:
    row = torch.arange(len(path), device=path.device)[:, None]
    path_first = (~path).int().argsort(dim=1, stable=True)
    trail = torch.cat((history.mT.float(), inputs[row, path_first].float()), dim=1)
    latest = path.sum(1, keepdim=True) + torch.arange(history.size(2), device=path.device)
    return trail[row, latest].mT.to(history.dtype)
