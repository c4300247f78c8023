"""A layer's weights and its part of vLLM's cache, as a `Core`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...binding import kept
from ...spec.faults import Fault
from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.pool import StatePool
from ..engine import Core

# vLLM's own kernels skip a row whose count is out of range. And its dummy runs share slots, which may hold any cursor.
_TOLERATED = Fault.ACCEPTED | Fault.SHARED_SLOT | Fault.CURSOR


class Parts(NamedTuple):
    """What a layer computes with, whatever it calls them."""

    convs: Sequence[Any]  # one module for all the channels, or one each for q, k and v
    norm: Any
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None = None
    doubles_beta: bool = False


def core_of(parts: Parts, cache: Sequence[Tensor], *, channels_first: bool, batch_invariant: bool) -> Core:
    """Asked for on each call, because vLLM may give a layer another cache or other weights at any time."""
    convs, norm, A_log, dt_bias, lower_bound, doubles_beta = parts
    taps, biases, norm_weight = [conv.weight for conv in convs], [conv.bias for conv in convs], norm.weight

    def make(history: Tensor, states: Tensor) -> Core:
        rates = A_log if A_log.ndim == 1 else A_log.view(-1)
        return Core(
            StatePool(states, null_zero=True, history=history if channels_first else history.mT, rolling=True),
            ShortConv(_joined(taps), None if biases[0] is None else _joined(biases)),
            Gates(A_log=rates, dt_bias=dt_bias, lower_bound=lower_bound, allow_neg_eigval=doubles_beta),
            GatedNorm(norm_weight, eps=norm.eps, activation="silu" if norm.activation == "swish" else norm.activation),
            batch_invariant=batch_invariant,
            tolerate=_TOLERATED,
        )

    settings = lower_bound, doubles_beta, norm.eps, norm.activation, channels_first, batch_invariant
    return kept(make, Core, (cache[0], cache[1]), (*taps, *biases, A_log, dt_bias, norm_weight), settings)


def _joined(weights: list[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat(weights)
