"""Compiles at start-up each kernel that serving can need. SGLang's own warm-up meets only some sizes of call."""

from typing import Any

import torch

from ...api import decode
from ...runtime.warmup import warmup
from .drafts import Drafts, draft_width
from .prompts import Prompts, checkpoints_at
from .qwen import taken_norm
from .tokens import tokens_of

_ROWS = 2


def warm_up(backend: Any, layer: Any, dtype: torch.dtype) -> None:
    """One layer stands for all, since they share a pool. The calls are not run, so they leave it as it is."""
    core = backend.core(layer)

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=core.pool.tensor.device)

    heads, takes_norm = layer.num_v_heads, taken_norm(layer) is not None
    sizes = (
        len(layer.conv_weights) + layer.v_dim * takes_norm,
        heads * (layer.head_k_dim if backend.is_kda else 1),
        heads,
    )
    mixed_qkv, a, b = (zeros(_ROWS, size, dtype=dtype) for size in sizes)
    x = tokens_of(layer, mixed_qkv, a, b, None, per_channel=backend.is_kda)
    steps = [x] if takes_norm or core.norm is None else [x, x._replace(output_gate=torch.zeros_like(x.out))]
    # Graphs have int32 tables. Outside them, slots have the dtype that this kind of pool gives.
    eager_slots = backend._translate_mamba_indices(backend.req_to_token_pool.get_mamba_indices(zeros(_ROWS)))
    offsets, has_state = zeros(_ROWS + 1), zeros(_ROWS, dtype=torch.bool)

    def one_of_each() -> None:
        for checkpoints in (None, checkpoints_at(zeros(_ROWS), zeros(_ROWS))):
            Prompts(eager_slots, offsets, has_state, checkpoints).run(core, x)
        if not backend.serves_steps:
            return
        for step in steps:
            for slots, link_dtype in ((zeros(_ROWS), torch.int32), (eager_slots, torch.int64)):
                core.run(decode, step, slots=slots)
                if width := draft_width(backend):
                    parents = zeros(_ROWS, width, dtype=link_dtype) if backend.topk > 1 else None
                    Drafts(slots, offsets, zeros(_ROWS), parents).run(core, step)

    with torch.no_grad():
        warmup(one_of_each)
