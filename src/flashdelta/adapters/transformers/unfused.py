"""A layer's stock `forward`, with stand-ins for the convolution and the delta rule that it looks up.

The layer hands its keywords on to both, so one more keyword tells them where the padding and the sequences are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...api import Result
from ...spec.faults import Fault
from ...spec.pool import FLOAT_DTYPES
from ...spec.problem import MAX_KEY_DIM, MAX_VALUE_DIM
from .recording import masked_so_far, note_masked
from .tracing import needs_pytorch_operations

_Kernel = Callable[..., tuple[Tensor, Tensor | None]]


@dataclass
class _Tokens:
    """Which of one forward's tokens count, and how far its stand-ins have come."""

    length: int
    keep: Tensor | None
    offsets: Tensor | None
    entry: Any
    is_convolved: bool = False
    done: int = 0  # a layer whose cache records its past runs the rule on one piece after another


def unserved(batch: Tensor, offsets: Tensor | None, key_dim: int, value_dim: int) -> str | None:
    """Why an input that the stock code takes is not one of ours."""
    if needs_pytorch_operations(batch):
        return "it is being traced, exported or transformed"
    if batch.dtype not in FLOAT_DTYPES:
        return f"its dtype is {batch.dtype}"
    if key_dim > MAX_KEY_DIM or value_dim > MAX_VALUE_DIM:
        return f"its heads are larger than {MAX_KEY_DIM} x {MAX_VALUE_DIM}"
    return "it has offsets for a batch of several rows" if offsets is not None and batch.size(0) > 1 else None


def run_stock(
    stock: Callable[..., Tensor],
    layer: Any,
    hidden: Tensor,
    cache: Any,
    mask: Tensor | None,
    offsets: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """Pass `offsets` only if the rule will be ours: the convolution must restart where the state does."""
    entry = None if cache is None else cache.layers[layer.layer_idx]
    earlier = masked_so_far(entry)
    if mask is None and offsets is None and earlier is None:
        return stock(layer, hidden, cache, mask, **options)
    keep = None if mask is None else mask.bool().expand(hidden.shape[:2])
    tokens = _Tokens(hidden.size(1), keep, offsets, entry)
    is_step = entry is not None and entry.has_previous_state[0] and hidden.size(1) == 1
    window = tokens.entry.conv_states[0].clone() if is_step else None
    out = stock(layer, hidden, cache, mask, flashdelta_tokens=tokens, **options)
    if window is not None and keep is not None and not tokens.is_convolved:
        # A step has a convolution of its own, which gets no keywords and shifts the window in place.
        shifted = tokens.entry.conv_states[0]
        shifted.copy_(torch.where(keep[:, :, None], shifted, window))
    note_masked(entry, earlier, keep if tokens.is_convolved else None, tokens.length)
    return out


def convolution_of_kept_tokens(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolve(hidden_states: Tensor, weight: Tensor, *rest: Any, **options: Any) -> Tensor:
        tokens = options.pop("flashdelta_tokens", None)
        if tokens is None or (tokens.offsets is None and options.get("seq_idx") is not None):
            return stock(hidden_states, weight, *rest, **options)
        inputs, tokens.is_convolved = hidden_states, True
        places = torch.arange(inputs.size(2), device=inputs.device)[None, None]
        if tokens.keep is not None:
            # Inputs from the cache come first. Masked ones become zeros before those, where they change nothing.
            keep = pad(tokens.keep.long(), (inputs.size(2) - tokens.length, 0), value=1)[:, None]
            skipped = (1 - keep).cumsum(2)
            places = torch.where(keep.bool(), places + skipped[:, :, -1:] - skipped, skipped - 1)
            inputs = torch.where(keep.bool(), inputs, 0)
            if tokens.entry is not None:
                _store_window(tokens.entry, _place(inputs, places, inputs.size(2)))
        length = inputs.size(2)
        if tokens.offsets is not None:
            # Zeros between the sequences keep each one's inputs out of the next one's window.
            starts, gap = tokens.offsets[1:-1], weight.size(-1) - 1
            indices = torch.arange(length, device=inputs.device) - (length - tokens.length)
            gaps = gap * torch.searchsorted(starts.long(), indices, right=True)
            places = places + (gaps if tokens.keep is None else gaps * keep)
            length = length + gap * starts.size(0)
            options.pop("seq_idx", None)
        return stock(_place(inputs, places, length), weight, *rest, **options).gather(2, places.expand_as(inputs))

    return convolve


def _place(inputs: Tensor, places: Tensor, length: int) -> Tensor:
    return inputs.new_zeros(inputs.size(0), inputs.size(1), length).scatter(2, places.expand_as(inputs), inputs)


def _store_window(entry: Any, inputs: Tensor) -> None:
    window = entry.conv_states[0]
    latest = inputs[:, :, -window.size(2) :]
    if entry.record_past:
        entry.conv_states[0] = latest  # the recorded tensor is the layer's own, which autograd may have saved
    else:
        window.copy_(latest)


def rule_only(call: Callable[..., Result], stock: _Kernel) -> _Kernel:
    # Layers forward all of the model's keyword arguments, so unknown ones are expected here and mean nothing to us.
    def kernel(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        tokens, offsets, keep = options.pop("flashdelta_tokens", None), options.get("cu_seqlens"), None
        if tokens is not None and tokens.offsets is not None:
            offsets = tokens.offsets  # the KDA layers do not hand them on
        if tokens is not None and tokens.keep is not None:
            keep = tokens.keep[:, tokens.done : tokens.done + query.size(1)]
            tokens.done = tokens.done + query.size(1)
            g, beta = _zero_masked(g, keep), _zero_masked(beta, keep)  # no decay and no write

        inputs, initial_state = (query, key, value, g, beta), options.get("initial_state")
        tracked = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (*inputs, initial_state))
        if tracked or unserved(query, offsets, query.size(3), value.size(3)):
            out, state = stock(query, key, value, g=g, beta=beta, **options)
        else:
            l2norm = options.get("use_qk_l2norm_in_kernel", False)
            settings = {"layout": "kv", "cu_seqlens": offsets, "l2norm": l2norm, "tolerate": Fault.POSITIVE_DECAY}
            out, state = call(*inputs, state=initial_state, **settings)
            state = state if options.get("output_final_state") else None
        return out if keep is None else _zero_masked(out, keep), state

    return kernel


def _zero_masked(values: Tensor, keep: Tensor) -> Tensor:
    return torch.where(keep[:, :, None] if values.ndim == 3 else keep[:, :, None, None], values, 0)
