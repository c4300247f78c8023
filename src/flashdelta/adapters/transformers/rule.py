"""Stands in for transformers' delta-rule functions, inside a layer's stock `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api import Result
from ...pool import FLOAT_DTYPES

_Kernel = Callable[..., tuple[Tensor, Tensor | None]]


def unserved(batch: Tensor, offsets: Tensor | None) -> str | None:
    """Why an input that the stock code takes is not one of ours."""
    if batch.dtype not in FLOAT_DTYPES:
        return f"its dtype is {batch.dtype}"
    return "it has offsets for a batch of several rows" if offsets is not None and batch.size(0) > 1 else None


def rule_only(call: Callable[..., Result], stock: _Kernel) -> _Kernel:
    # Layers forward all of the model's keyword arguments, so unknown ones are expected here and mean nothing to us.
    def kernel(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        inputs, initial_state = (query, key, value, g, beta), options.get("initial_state")
        tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*inputs, initial_state))
        if tracked or unserved(query, options.get("cu_seqlens")):
            return stock(query, key, value, g=g, beta=beta, **options)
        out, state = call(
            *inputs,
            state=initial_state,
            layout="kv",
            cu_seqlens=options.get("cu_seqlens"),
            l2norm=options.get("use_qk_l2norm_in_kernel", False),
        )
        return out, state if options.get("output_final_state") else None

    return kernel
