"""A layer's `forward` as its projections and one call, which updates the cache's own tensors in place."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from ...api import decode, prefill
from ...fusions import MAX_CONV_WIDTH, GatedNorm, ShortConv
from ...pool import StatePool
from .families import Family, Projected
from .rule import unserved

_Forward = Callable[..., Tensor]
_ACTIVATIONS: dict[str, Literal["silu", "sigmoid"]] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}
_log = logging.getLogger("flashdelta")


def fused_forward(family: Family, is_patched: Callable[[], bool], stock: _Forward) -> _Forward:
    """accelerate's hooks keep the `forward` that they found, so this one may outlive the patch, and must ask."""

    def forward(
        layer: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        cache = options.pop("cache_params", cache)  # its name in older releases
        entry = None if cache is None else cache.layers[layer.layer_idx]
        conv, norm = layer.conv1d, getattr(layer, family.norm)
        offsets = options.get("cu_seq_lens_q")
        refusal = unserved(hidden_states, offsets) or _refusal(layer, conv, norm, entry, hidden_states)
        refusal = refusal if is_patched() else "it has been unpatched"
        if refusal:
            if not torch.compiler.is_compiling():
                _log_once(family.layer, refusal)
            return stock(layer, hidden_states, cache, attention_mask, **options)

        if attention_mask is not None:
            # The projections have no bias, so padding gives zero keys and values, which leave a zero state alone.
            hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
        x = family.project(layer, hidden_states)
        rows = x.q.size(0) if offsets is None else offsets.size(0) - 1
        out, _ = (decode if x.q.size(1) == 1 else prefill)(
            x.q,
            x.k,
            x.v,
            x.g,
            x.beta,
            gates=x.gates,
            state=None if entry is None else _pool(entry, x, rows, layer),
            cu_seqlens=offsets,
            conv=ShortConv(conv.weight, conv.bias),
            norm=GatedNorm(
                norm.weight, x.output_gate, eps=norm.variance_epsilon, activation=_ACTIVATIONS[norm.activation]
            ),
        )
        if entry is not None:
            entry.has_previous_state[0] = True
            if hasattr(entry, "cumulative_length_linear"):  # newer releases count the tokens
                entry.cumulative_length_linear += x.q.size(1)
        return getattr(layer, family.out_proj)(out.flatten(2))

    return forward


def _refusal(layer: Any, conv: Any, norm: Any, entry: Any, hidden: Tensor) -> str | None:
    if torch.is_grad_enabled():
        states = () if entry is None else (entry.conv_states[0], entry.recurrent_states[0])
        if any(t is not None and t.requires_grad for t in (hidden, *states, *layer.parameters())):
            return "the call needs gradients"
    if entry is not None and entry.record_past:
        return "the cache records past inputs"
    if conv.weight.is_meta:
        return "its weights are offloaded"
    if _ACTIVATIONS.get(layer.activation) != "silu" or norm.activation not in _ACTIVATIONS:
        return "it has an activation that is not fused"
    return None if 2 <= layer.conv_kernel_size <= MAX_CONV_WIDTH else "its convolution has a width that is not fused"


@functools.cache
def _log_once(layer: str, reason: str) -> None:
    _log.info("%s runs its stock forward, because %s", layer, reason)


def _pool(entry: Any, x: Projected, rows: int, layer: Any) -> StatePool:
    """A view of a layer's cache, which is allocated on first use. Its `reset` zeroes what it keeps."""
    if not entry.is_conv_states_initialized[0]:
        entry.lazy_initialization(conv_states=x.q.new_empty(rows, layer.conv_dim, layer.conv_kernel_size))
    if not entry.is_recurrent_states_initialized[0]:
        # The cache copies these strides: transformers sees [K, V], and the fastest step finds [V, K] in memory.
        like = x.q.new_empty(rows, *x.v.shape[2:], x.q.size(3), dtype=torch.float32).mT
        entry.lazy_initialization(recurrent_states=like)
    states = entry.recurrent_states[0]
    if states.size(0) != rows:
        raise ValueError(f"past_key_values holds {states.size(0)} sequences, but the input has {rows}")
    # transformers keeps W inputs, of which no convolution reads the oldest.
    return StatePool(states.mT, history=entry.conv_states[0][:, :, 1:])
