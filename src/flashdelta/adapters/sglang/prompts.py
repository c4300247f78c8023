"""The rows of an extend, worked out once for all layers. Nothing is read from the device.

For the radix cache SGLang *tracks* some rows: it wants the state and the window after a chosen token in another slot.
That is a checkpoint.
"""

from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.mamba.gdn_prefill_track import TRACK_NONE
from torch import Tensor

from ...api import prefill
from ...spec.snapshots import Checkpoints
from ..engine import Core, Tokens


class Prompts(NamedTuple):
    slots: Tensor
    cu_seqlens: Tensor
    has_state: Tensor
    checkpoints: Checkpoints | None

    def run(self, core: Core, x: Tokens) -> None:
        core.run(prefill, x, **self._asdict())


def checkpoints_at(slots: Tensor, positions: Tensor) -> Checkpoints:
    """One for each row whose position is not 0. Fixed dtypes let one kernel serve inside graphs and outside."""
    return Checkpoints(slots.long()[:, None], positions=positions.int()[:, None])


def eager_prompts(metadata: Any, batch: Any) -> Prompts:
    checkpoints = None
    if metadata.has_mamba_track_mask:
        positions = batch.mamba_track_aligned_lens() * batch.mamba_track_mask
        checkpoints = checkpoints_at(metadata.mamba_track_indices, positions)
    return Prompts(metadata.mamba_cache_indices, metadata.query_start_loc, batch.extend_prefix_lens > 0, checkpoints)


def graph_prompts(tables: Any) -> Prompts:
    """Over the static tables of one size of graph. Only the checkpoints' positions are ours to refresh."""
    checkpoints = checkpoints_at(tables.track_dst, torch.zeros_like(tables.track_mode)) if tables.track else None
    return Prompts(tables.cache_indices, tables.cu_seqlens, tables.has_initial_state, checkpoints)


def refresh_positions(prompts: Prompts, tables: Any, window: int) -> None:
    """The tables say where in the batch each tracked window starts. Its checkpoint is where that ends."""
    if prompts.checkpoints is not None:
        ends = tables.track_conv_start - tables.cu_seqlens[:-1] + window
        torch.mul(ends[:, None], (tables.track_mode != TRACK_NONE)[:, None], out=prompts.checkpoints.positions)
