"""A layer's entry in transformers' cache, as a pool that a call updates in place."""

from typing import Any

import torch

from ...pool import StatePool
from .families import Projected

_UPDATES = "update_conv_state", "update_recurrent_state"


def cache_refusal(cache: Any, entry: Any, width: int, stock_types: tuple[type, type]) -> str | None:
    """Why only the cache's own methods can update it. `stock_types` are transformers' cache and its entry."""
    for owner, stock in zip((cache, entry), stock_types, strict=True):
        kind = type(owner)
        for name in _UPDATES:
            if getattr(kind, name, None) is not getattr(stock, name) or name in owner.__dict__:
                return "the cache has its own way to store states"
    if entry.record_past or (entry.conv_states[0] is not None and entry.conv_states[0].size(2) != width):
        return "the cache records past inputs"
    return None


def pool_of(entry: Any, x: Projected, rows: int, layer: Any) -> StatePool:
    """The entry is allocated on first use, with the stock code's shapes and strides."""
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
    # transformers keeps W inputs, of which no convolution reads the oldest.
    return StatePool(states, layout="kv", history=entry.conv_states[0][:, :, 1:])


def record_tokens(entry: Any, tokens: int) -> None:
    entry.has_previous_state[0] = True
    if hasattr(entry, "cumulative_length_linear"):  # newer releases count the tokens
        entry.cumulative_length_linear += tokens
