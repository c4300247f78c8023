"""A layer's entry in transformers' cache, as a pool that a call updates in place."""

from typing import Any

import torch
from torch import Tensor

from ...spec.pool import StatePool
from .families import Projected


def cache_refusal(cache: Any, entry: Any, width: int, stock_cache: Any, stock_entry: Any) -> str | None:
    """Why only the cache's own methods can update it. The last two arguments are transformers' classes."""
    if not (_stores_as(cache, stock_cache) and _stores_as(entry, stock_entry)):
        return "the cache has its own way to store states"
    window = entry.conv_states[0]
    if entry.record_past or (window is not None and window.shape[2] != width):
        return "the cache records past inputs"
    return None


def _stores_as(owner: Any, stock: Any) -> bool:
    kind, own = type(owner), owner.__dict__
    return (
        kind.update_conv_state is stock.update_conv_state
        and kind.update_recurrent_state is stock.update_recurrent_state
        and "update_conv_state" not in own
        and "update_recurrent_state" not in own
    )


def tensors_of(entry: Any, x: Projected, rows: int, layer: Any) -> tuple[Tensor, Tensor]:
    """The states and the convolution's inputs, allocated on first use with the stock code's shapes and strides."""
    if not entry.has_previous_state[0]:
        for kept in (entry.conv_states[0], entry.recurrent_states[0]):
            if kept is not None:
                kept.zero_()
    if not entry.is_conv_states_initialized[0]:
        entry.lazy_initialization(conv_states=x.q.new_empty(rows, layer.conv_dim, layer.conv_kernel_size))
    if not entry.is_recurrent_states_initialized[0]:
        like = x.q.new_empty(rows, x.v.size(2), x.q.size(3), x.v.size(3), dtype=torch.float32)
        entry.lazy_initialization(recurrent_states=like)
    states = entry.recurrent_states[0]
    if states.size(0) != rows:
        raise ValueError(f"past_key_values holds {states.size(0)} sequences, but the input has {rows}")
    return states, entry.conv_states[0]


def pool_of(states: Tensor, inputs: Tensor) -> StatePool:
    """transformers keeps W inputs, of which no convolution reads the oldest."""
    return StatePool(states, layout="kv", history=inputs[:, :, 1:])


def record_tokens(entry: Any, tokens: int) -> None:
    entry.has_previous_state[0] = True
    if hasattr(entry, "cumulative_length_linear"):  # newer releases count the tokens
        entry.cumulative_length_linear += tokens
