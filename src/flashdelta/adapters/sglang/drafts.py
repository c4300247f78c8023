"""A verify. It fills SGLang's scratch rows, from which SGLang commits the accepted drafts after sampling."""

from typing import Any, NamedTuple

from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
from sglang.srt.layers.attention.linear.utils import select_verify_intermediate_state_indices
from torch import Tensor
from torch.nn.functional import pad

from ...api import verify
from ...spec.records import Records
from ...spec.snapshots import Snapshots
from ..engine import Tokens
from .core import CachedCore


class Drafts(NamedTuple):
    slots: Tensor
    cu_seqlens: Tensor
    scratch_rows: Tensor
    parents: Tensor | None

    def run(self, core: CachedCore, x: Tokens) -> None:
        """A tree's tokens have been through `convolve`."""
        cache, windows, fused = core.cache, _windows(core), self.parents is None
        saves: dict[str, Any]
        if cache.intermediate_ssm is None:
            tuples = cache.intermediate_ssm_u, cache.intermediate_ssm_k, cache.intermediate_ssm_g
            rings = (part.transpose(1, 2) for part in tuples)
            saves = {"records": Records(*rings, history=windows, rows=self.scratch_rows)}
        else:
            saves = {"snapshots": Snapshots(cache.intermediate_ssm, history=windows, rows=self.scratch_rows)}
        core.run(verify, x, convolve=fused, slots=self.slots, cu_seqlens=self.cu_seqlens, parents=self.parents, **saves)


def draft_width(backend: Any) -> int:
    """The most tokens of a request that there is scratch for, or 0 on a server that does not verify."""
    parts = (getattr(backend.state_pool.mamba_cache, name, None) for name in ("intermediate_ssm", "intermediate_ssm_u"))
    return next((int(part.size(2)) for part in parts if part is not None), 0)


def drafts_of(backend: Any, batch: Any) -> Drafts:
    metadata = backend.forward_metadata
    offsets, parents = metadata.query_start_loc, metadata.retrieve_parent_token
    # Padding for data parallelism adds rows to the batch, and none to its trees.
    rows = len(offsets) - 1 if parents is None else min(len(offsets) - 1, len(parents))
    slots = metadata.mamba_cache_indices[:rows]
    scratch_rows = select_verify_intermediate_state_indices(
        backend.verify_intermediate_state_indices,
        batch.req_pool_indices,
        lambda: slots >= 0,
        backend.req_to_token_pool.size,
        metadata.verify_scratch_rows,
    )
    return Drafts(slots, offsets[: rows + 1], scratch_rows[:rows], None if parents is None else parents[:rows])


def convolve(core: CachedCore, x: Tokens, drafts: Drafts, metadata: Any, width: int) -> Tokens:
    """SGLang's own convolution, over trees of `width` tokens, since it is also what fills `drafts.parents`."""
    rows, channels = len(drafts.slots), x.mixed_qkv.size(1)
    convolved = causal_conv1d_update(
        x.mixed_qkv[: rows * width].view(rows, width, channels).mT,
        core.pool.history,
        core.conv.weight,
        core.conv.bias,
        activation="silu",
        conv_state_indices=drafts.slots,
        intermediate_conv_window=_windows(core),
        intermediate_state_indices=drafts.scratch_rows,
        retrieve_next_token=metadata.retrieve_next_token,
        retrieve_next_sibling=metadata.retrieve_next_sibling,
        retrieve_parent_token=drafts.parents,
    ).mT.reshape(rows * width, channels)
    padding = len(x.out) - rows * width
    return x._replace(mixed_qkv=pad(convolved, (0, 0, 0, padding)) if padding else convolved)


def _windows(core: CachedCore) -> Tensor:
    windows: Tensor = core.cache.intermediate_conv_window[0]
    return windows if core.channels_first else windows.mT
