"""Keeps masked tokens out of a call on the host, where rows of one length cost far less than packed ones."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.torch.conv import chain_taps, mix, split_like
from .families import Projected
from .masks import once_a_pass


def run_skipping(rule: Callable[..., Tensor], x: Projected, mask: Tensor, conv: Any, inputs: Tensor | None) -> Tensor:
    """The convolution runs here, and masked tokens get terms that do nothing. `inputs` are those in the cache."""
    given = torch.cat([batch.flatten(2) for batch in x[:3]], 2).float()
    (rows, length, channels), size = given.shape, conv.weight.size(2) - 1
    masked, (sources, places) = once_a_pass(_masked_tokens, mask), once_a_pass(_trail_order, mask, size)
    window = given.new_zeros(rows, size, channels) if inputs is None else inputs[:, :, 1:].mT
    trail = _take(torch.cat((window.float(), given), 1), sources)
    window.copy_(trail[:, length:])
    mixed = _take(mix(chain_taps(trail, length), conv.weight, conv.bias), places)
    q, k, v = split_like(_fill(mixed, masked, 0.0), *x[:3])
    g, beta = (gate.clone(memory_format=torch.contiguous_format) for gate in (x.g, x.beta))
    no_decay = 0.0 if x.gates.A_log is None else -math.inf
    out = rule(q, k, v, _fill(g, masked, no_decay), _fill(beta, masked, 0.0), x.output_gate, conv=None)
    return _fill(out, masked, 0.0).to(x.v.dtype)


def step_and_restore(rule: Callable[..., Tensor], x: Projected, mask: Tensor, cache: tuple[Tensor, Tensor]) -> Tensor:
    """Every row takes the step, and the masked ones get back what they had."""
    masked = once_a_pass(_masked_tokens, mask)
    before = [kept.index_select(0, masked) for kept in cache]
    out = rule(*x[:6])
    for kept, rows in zip(cache, before, strict=True):
        kept.index_copy_(0, masked, rows)
    return out.index_fill_(0, masked, 0.0)


def _masked_tokens(mask: Tensor) -> Tensor:
    return mask.logical_not().flatten().nonzero(as_tuple=True)[0]


def _trail_order(mask: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Puts each row's masked tokens before its window of `size` inputs, where no kept token's taps reach.

    Return the sources of the ordered trails, and each token's place among their outputs.
    """
    (rows, length), order = mask.shape, pad(mask.bool(), (size, 0), value=True).argsort(dim=1, stable=True)
    row = torch.arange(rows, device=mask.device)[:, None]
    places = (order.argsort(dim=1, stable=True)[:, size:] - size).relu_().add_(row, alpha=length)
    return order.add_(row, alpha=size + length).flatten(), places.flatten()


def _take(batch: Tensor, tokens: Tensor) -> Tensor:
    return batch.flatten(0, 1).index_select(0, tokens).view_as(batch)


def _fill(batch: Tensor, tokens: Tensor, value: float) -> Tensor:
    """In place."""
    batch.view(-1, *batch.shape[2:]).index_fill_(0, tokens, value)
    return batch
