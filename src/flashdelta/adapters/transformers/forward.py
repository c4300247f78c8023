"""A layer's `forward` as its projections and one call, which updates the cache's own tensors in place."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api import Result, decode, prefill
from ...binding import BoundCall, bind, kept
from ...spec.faults import Fault
from ...spec.fusions import ACTIVATIONS, MAX_CONV_WIDTH, GatedNorm, ShortConv
from ...spec.gates import Gates
from .cache import cache_refusal, pool_of, record_tokens, tensors_of
from .families import Family
from .masks import is_known_to_keep_all, is_readable, once_a_pass
from .packing import run_packed, step_with_null_slots
from .skipping import run_skipping, step_and_restore
from .submodules import Forwards, is_plain
from .tracing import is_ordinary
from .unfused import run_stock, unserved

_Forward = Callable[..., Tensor]
_log = logging.getLogger("flashdelta")


def fused_forward(
    family: Family, forwards: Forwards, is_patched: Callable[[], bool], stock: _Forward, *, is_wrapped: bool = False
) -> _Forward:
    """accelerate's hooks keep the `forward` that they found, so this one may outlive the patch, and must ask."""
    caches = importlib.import_module("transformers.cache_utils")
    stock_cache, stock_entry = caches.Cache, caches.LinearAttentionLayer
    # transformers never calls conv1d. It reads the weights, once accelerate's hook has brought any that are offloaded.
    hooked = importlib.import_module("transformers.integrations.accelerate").force_accelerate_hooks("conv1d")(_fused)

    def forward(
        layer: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        cache = options.pop("cache_params", cache)  # its name in older releases
        if not is_patched():
            return stock(layer, hidden_states, cache, attention_mask, **options)
        entry = None if cache is None else cache.layers[layer.layer_idx]
        mask = None if attention_mask is None or once_a_pass(is_known_to_keep_all, attention_mask) else attention_mask
        conv, offsets = layer.conv1d, options.get("cu_seq_lens_q")

        refusal = unserved(hidden_states, offsets, *family.head_sizes(layer))
        refusal = refusal or _gradient_refusal(layer, entry, hidden_states)
        served_offsets = None if refusal else offsets
        if not refusal and is_wrapped:  # the wrapper may count on the functions that the stock code calls
            refusal = "another library has wrapped it"
        refusal = refusal or _layer_refusal(layer, conv, forwards)
        if not refusal and entry is not None:
            refusal = cache_refusal(cache, entry, layer.conv_kernel_size, stock_cache, stock_entry)
        if not refusal and offsets is None and options.get("seq_idx") is not None:
            refusal = "it has seq_idx and no offsets"
        if not refusal:
            fused = hooked if "_hf_hook" in conv.__dict__ else _fused
            return fused(layer, conv, family, forwards, hidden_states, entry, mask, offsets)
        if not torch.compiler.is_compiling():
            _log_once(family.layer, refusal)
        return run_stock(stock, layer, hidden_states, cache, mask, served_offsets, options)

    return forward


def _fused(
    layer: Any,
    conv: Any,
    family: Family,
    forwards: Forwards,
    hidden: Tensor,
    entry: Any,
    mask: Tensor | None,
    offsets: Tensor | None,
) -> Tensor:
    batch, tokens, _ = hidden.shape
    is_step = tokens == 1 and offsets is None and entry is not None
    if mask is not None:
        mask = mask if mask.size(0) == batch else mask.expand(batch, tokens)
        if not is_step:
            hidden = hidden * mask[:, :, None].to(hidden.dtype)  # what a hook or an adapter sees in the stock code

    x = family.project(layer, hidden, forwards)
    resumes = entry is not None and entry.has_previous_state[0]
    cache = None if entry is None else tensors_of(entry, x, batch if offsets is None else offsets.size(0) - 1, layer)
    norm = getattr(layer, family.norm)
    fuses_norm = is_plain(norm, forwards) and norm.activation in ACTIVATIONS

    def rule(*terms: Tensor, conv: Any = conv, **indices: Any) -> Tensor:
        """`terms` run from `q` to the norm's gate."""
        call = _bound(decode if tokens == 1 else prefill, cache, x.gates, conv, norm if fuses_norm else None, resumes)
        return call(*terms[:5], gate=terms[5] if fuses_norm else None, **indices).out

    if mask is None:
        out = rule(*x[:6], cu_seqlens=offsets)
    elif offsets is not None or not once_a_pass(is_readable, mask):
        out = step_with_null_slots(rule, x, mask) if is_step else run_packed(rule, x, mask, offsets)
    elif is_step and cache is not None:
        out = step_and_restore(rule, x, mask, cache)
    else:
        out = run_skipping(rule, x, mask, conv, None if cache is None else cache[1])
    if entry is not None:
        record_tokens(entry, tokens)
    if not fuses_norm:
        out = family.call_norm(norm, out, x.output_gate).reshape(out.shape)
    return getattr(layer, family.out_proj)(out.flatten(2))


def _bound(
    call: Callable[..., Result], cache: tuple[Tensor, Tensor] | None, gates: Gates, conv: Any, norm: Any, resumes: bool
) -> BoundCall[Result]:
    taps, bias = (None, None) if conv is None else (conv.weight, conv.bias)
    gain, eps, activation = (None, 0, "") if norm is None else (norm.weight, norm.variance_epsilon, norm.activation)

    def make(*cache: Tensor) -> Any:  # torch.compile cannot evaluate a generic annotation
        return bind(
            call,
            state=pool_of(*cache) if cache else None,
            gates=gates,
            conv=None if taps is None else ShortConv(taps, bias),
            norm=None if gain is None else GatedNorm(gain, eps=eps, activation=ACTIVATIONS[activation]),
            tolerate=Fault.POSITIVE_DECAY,  # a hooked gate may give any decay, and the stock code applies it
        )

    if cache is None or not resumes:  # a cache has just one first call
        return make(*cache or ())
    settings = gates.lower_bound, gates.allow_neg_eigval, eps, activation
    return kept(make, (call, conv is None), cache, (gates.A_log, gates.dt_bias, taps, bias, gain), settings)


def _gradient_refusal(layer: Any, entry: Any, hidden: Tensor) -> str | None:
    if not torch.is_grad_enabled():
        return None
    states = () if entry is None else (entry.conv_states[0], entry.recurrent_states[0])
    is_tracked = any(t is not None and t.requires_grad for t in (hidden, *states, *layer.parameters()))
    return "the call needs gradients" if is_tracked else None


def _layer_refusal(layer: Any, conv: Any, forwards: Forwards) -> str | None:
    if torch.is_grad_enabled() and not all(is_plain(part, forwards) for part in layer.modules() if part is not layer):
        return "gradients are on, and a hook or an adapter may bring in a tensor that needs them"
    if not isinstance(conv, torch.nn.Conv1d):
        return "its convolution is wrapped or replaced"
    weight = conv.weight
    if not is_ordinary(weight) and not (weight.is_meta and hasattr(conv, "_hf_hook")):
        return "its convolution's weight is not an ordinary tensor"
    if ACTIVATIONS.get(layer.activation) != "silu":
        return "its convolution has an activation that is not fused"
    width = weight.shape[-1]
    is_fused = width == layer.conv_kernel_size and 2 <= width <= MAX_CONV_WIDTH
    return None if is_fused else "its convolution has a width that is not fused"


@functools.cache
def _log_once(layer: str, reason: str) -> None:
    _log.info("%s runs its stock forward, because %s", layer, reason)
