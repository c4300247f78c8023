"""FLA's intermediate states: the one that enters each chunk, ordered by sequence and then by chunk.

A sequence's first is its initial state. The rest are checkpoints, which the prefill writes straight into the result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.validation.shapes import check_axes
from ...spec.pool import Layout, StatePool, matrix_shape
from ...spec.snapshots import Checkpoints


class Chunking(NamedTuple):
    """The options of FLA that say how many chunks a call has."""

    size: int
    cu_seqlens_cpu: Tensor | None
    chunk_indices: Tensor | None = None
    use_graph: bool = False


class ChunkStates:
    """Room for one call's states. Pass `checkpoints` to its prefill, then call `finish`."""

    def __init__(self, k: Tensor, v: Tensor, layout: Layout, cu_seqlens: Tensor | None, chunking: Chunking) -> None:
        check_axes("k", k, ("B", "T", "H", "K"))
        check_axes("v", v, ("B", "T", "HV", "V"))
        batch, most_per_row = k.size(0), _chunks_of(k.size(1), chunking.size)
        if cu_seqlens is None:
            counts = torch.full((batch,), most_per_row, device=k.device)
            self._leading = batch, most_per_row
        else:
            check_axes("cu_seqlens", cu_seqlens, ("N + 1",))
            counts = _chunks_per_row(cu_seqlens, chunking.size)
            self._leading = 1, _packed_chunks(counts, most_per_row, chunking)
        total = self._leading[0] * self._leading[1]
        # One entry past the result takes the initial states of empty rows, so that no mask is read on the host.
        allocate = k.new_zeros if chunking.use_graph else k.new_empty
        self._states = allocate((total + 1, v.size(2), *matrix_shape(layout, k.size(3), v.size(3))))
        self._firsts = torch.where(counts > 0, counts.cumsum(0) - counts, total).clamp_max(total)

        self.checkpoints: Checkpoints | None = None
        if most_per_row > 1:
            chunk = torch.arange(1, most_per_row, device=counts.device)
            slots = torch.where(chunk < counts[:, None], self._firsts[:, None] + chunk, -1)
            self.checkpoints = Checkpoints(slots, every=chunking.size, pool=StatePool(self._states, layout=layout))

    def finish(self, initial_state: Tensor | None) -> Tensor:
        """Add each sequence's first state, and return them all: `[B, chunks, HV, ...]` in k's dtype."""
        if initial_state is None:
            self._states.index_fill_(0, self._firsts, 0)
        else:
            self._states.index_copy_(0, self._firsts, initial_state.to(self._states.dtype))
        return self._states[:-1].view(*self._leading, *self._states.shape[1:])


def _chunks_of(tokens: int, size: int) -> int:
    return (tokens + size - 1) // size


def _chunks_per_row(cu_seqlens: Tensor, size: int) -> Tensor:
    return (cu_seqlens.long().diff().clamp_min(0) + size - 1) // size


def _packed_chunks(counts: Tensor, most_per_row: int, chunking: Chunking) -> int:
    """The length of the result. As in FLA, it is read from the device only where no option gives it."""
    if chunking.use_graph:  # room for any offsets: each row after the first can add one partial chunk
        return max(most_per_row + counts.size(0) - 1, 0)
    if chunking.cu_seqlens_cpu is not None:
        counts = _chunks_per_row(chunking.cu_seqlens_cpu, chunking.size)
    elif chunking.chunk_indices is not None:
        return chunking.chunk_indices.size(0)
    return int(counts.sum())
