"""What a step should output and leave in SGLang's pool, from the float64 reference. It works a request at a time."""

from typing import NamedTuple

import torch

import flashdelta as fd
from flashdelta.tools.checking.compare import (
    DECODE_TOLERANCE,
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    assert_close,
    same_bits,
    same_values,
)


class Inputs(NamedTuple):
    """One layer's, with one row a token."""

    mixed_qkv: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    output_gate: torch.Tensor


class Oracle:
    """Made before a step. Each slot that it is not told of must keep its bits."""

    def __init__(self, model, cache, *, is_exact_step):
        self.model, self.cache = model, cache
        self.states, self.windows = cache.temporal.clone(), self._windows().clone()
        self.written = {}
        exact = DECODE_TOLERANCE if is_exact_step else FP32_TOLERANCE
        self.tolerance = exact if model.dtype == torch.float32 else HALF_TOLERANCE

    def _windows(self):
        return self.cache.conv[0] if self.model.rule == "gdn" else self.cache.conv[0].mT

    def run(self, index, layer, x, tokens, *, slot, resumes=True, normed=False, write=None):
        """The output of these tokens in layer `index`. The state and window after them are due in slot `write`."""
        model, (mixed_qkv, a, b, gate) = self.model, (part[list(tokens)] for part in x)
        state, window = (part[index, slot] for part in (self.states, self.windows))
        if not resumes:
            state, window = torch.zeros_like(state), torch.zeros_like(window)
        heads = mixed_qkv.unflatten(1, (-1, model.head_dim)).split([model.key_heads, model.key_heads, model.heads], 1)
        norm = None
        if model.qwen_gate:
            activation = "silu" if model.qwen_gate == "swish" else model.qwen_gate
            norm, layer = fd.GatedNorm(layer.norm.weight, gate[None], eps=1e-3, activation=activation), layer.attn
        elif normed:
            weight, eps = layer._k3_fused_decode_args[5:]
            norm = fd.GatedNorm(weight, gate[None], eps=eps, activation="sigmoid")
        out, final = fd.reference(
            *(part[None] for part in (*heads, a, b)),
            gates=fd.Gates(A_log=layer.A_log, dt_bias=layer.dt_bias, lower_bound=layer.lower_bound),
            conv=fd.ShortConv(layer.conv_weights, layer.bias),
            norm=norm,
            state=fd.StatePool(state[None], history=window[None]),
        )
        if write is not None:
            self.written[index, write] = final[0], torch.cat([window, mixed_qkv.T], dim=1)[:, -window.size(1) :]
        return out[0]

    def check_output(self, actual, expected, *, has_zero_padding):
        """`expected` covers the requests' tokens, which come first."""
        assert actual.shape[0] == 1 and actual.dtype == self.model.dtype
        assert_close(actual[0, : len(expected)], expected, self.tolerance, "output")
        assert not (has_zero_padding and actual[0, len(expected) :].any()), "padding has an output"

    def check_pool(self, *, first_slot=0):
        states, windows = self.cache.temporal, self._windows()
        for index in range(len(states)):
            for slot in range(first_slot, states.size(1)):
                place, name = (index, slot), f"slot {slot} of layer {index}"
                if place in self.written:
                    state, window = self.written[place]
                    assert_close(states[place], state, self.tolerance, name)
                    assert same_values(windows[place], window), f"{name} has the wrong window"
                else:
                    assert same_bits(states[place], self.states[place]), f"{name} has changed"
                    assert same_bits(windows[place], self.windows[place]), f"the window in {name} has changed"
