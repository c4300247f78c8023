"""What rows carry from one token to the next, and its loads and stores."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...spec.drafts import DraftMode
from ...spec.operands import Operands
from ...spec.problem import Problem
from .rounding import dither_all, dither_unmoved
from .rows import Rows
from .stores import store, swap_layout


class Carry(NamedTuple):
    """In fp32: `[rows, HV, K, V]` states, and with a convolution its last inputs, `[rows, W - 1, C]`.

    16-bit states are rounded by what they were as they were loaded, by their latest key, `[rows, HV, K]`, and by their
    decay since, `[rows, HV, K, 1]`.
    """

    states: Tensor
    window: Tensor | None
    resumed: Tensor | None
    key: Tensor | None
    log2_kept: Tensor | None

    @classmethod
    def load(cls, x: Operands, problem: Problem, rows: Rows, *, on_host: bool) -> Self:
        """New tensors. The states keep the caller's layout in memory."""
        if x.source is None:
            states = x.v.new_zeros(problem.state_shape(len(rows.loads)), dtype=torch.float32)
        else:
            states = x.source[rows.read_slot].float().contiguous()
            if not (on_host and rows.loads.all()):
                states.masked_fill_(~rows.loads[:, None, None, None], 0.0)
        return cls.of(states, load_window(x, problem, rows) if problem.conv_width else None, x, problem)

    @classmethod
    def of(cls, loaded: Tensor, window: Tensor | None, x: Operands, problem: Problem) -> Self:
        """`loaded` is an fp32 copy of the rows' states, in the caller's layout."""
        states = swap_layout(loaded, problem)
        if x.source is None or x.source.dtype == torch.float32:
            return cls(states, window, None, None, None)
        key = states.new_zeros(states.shape[:3])
        return cls(states, window, states.to(x.source.dtype), key, torch.zeros_like(key)[..., None])

    def note_key(self, key: Tensor, rows: Tensor | None = None) -> None:
        """`key` is `[rows * HV, K]`, or has the two axes apart."""
        if self.key is not None:
            key = key.view_as(self.key)
            self.key.copy_(key if rows is None else torch.where(rows[:, None, None], key, self.key))

    def note_decay(self, log2_decays: Tensor) -> None:
        """These are `[rows * HV, T, K or 1]`."""
        if self.log2_kept is not None:
            self.log2_kept.flatten(0, 1).add_(log2_decays.sum(1)[..., None])

    def write_back(self, x: Operands, problem: Problem, rows: Rows, mask: Tensor, *, on_host: bool) -> None:
        self.rounded(x, x.target, None)._store(x.target, x.history, problem, (rows.write_slot,), mask, on_host)

    def save(
        self, x: Operands, problem: Problem, index: tuple[Tensor, ...], mask: Tensor, *, token: int = 0, on_host: bool
    ) -> None:
        """As a checkpoint, or as the snapshot after a draft token."""
        assert x.snapshots is not None
        self.rounded(x, x.snapshots, token)._store(x.snapshots, x.snapshot_history, problem, index, mask, on_host)

    def rounded(self, x: Operands, destination: Tensor, token: int | None) -> Self:
        if x.rounding_seed is not None:
            return self._replace(states=dither_all(self.states, destination.dtype, x.rounding_seed, token))
        if self.resumed is None or self.resumed.dtype != destination.dtype:
            return self
        assert self.key is not None and self.log2_kept is not None
        return self._replace(states=dither_unmoved(self.states, self.resumed, self.key, self.log2_kept))

    def _store(
        self,
        states: Tensor,
        history: Tensor | None,
        problem: Problem,
        index: tuple[Tensor, ...],
        mask: Tensor,
        on_host: bool,
    ) -> None:
        store(states, index, swap_layout(self.states, problem), mask, on_host=on_host)
        if history is not None and self.window is not None:
            store(history[..., : self.window.size(1)], index, self.window.mT, mask, on_host=on_host)


def load_window(x: Operands, problem: Problem, rows: Rows) -> Tensor:
    size = problem.conv_width - 1
    if x.history is None:
        return x.v.new_zeros(len(rows.loads), size, problem.channels, dtype=torch.float32)
    slot, entries = rows.read_slot, torch.arange(size, device=x.target.device)
    if problem.drafts is DraftMode.ROLLING:
        assert x.slots is not None
        slot = x.slots[rows.number, 0] * rows.loads
        entries = entries + ((rows.accepted(x, 1) - 1) * rows.loads)[:, None]
    return torch.where(rows.loads[:, None, None], x.history.mT[slot[:, None], entries].float(), 0.0)
