"""From the caller's inputs to the fp32 terms of the recurrence, and back. The rules differ only in their shapes."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from ...call import L2_EPSILON, LOG_RATES, Operands, Options, Problem
from .decay import floored

# A state costs about as much memory as this many tokens.
STATE_TOKENS = 32


class Inputs(NamedTuple):
    """The caller's per-token tensors as `[B, T, heads, channels]`. Packed input has B = 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    w: Tensor | None
    norm_gate: Tensor | None

    @classmethod
    def of(cls, x: Operands, problem: Problem) -> Self:
        given = cls(x.q, x.k, x.v, x.g, x.beta, x.w, x.norm_gate)
        return given._map(lambda t: with_two_token_axes(t if t.ndim == x.q.ndim else t[..., None], problem))

    def at(self, rows: slice | Tensor, tokens: slice | Tensor) -> Self:
        return self._map(lambda t: t[rows, tokens])

    def as_batch(self, start: int, count: int, length: int) -> Self:
        return self._map(lambda t: as_batch(t, start, count, length))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)._make(None if t is None else change(t) for t in self)


class Tokens(NamedTuple):
    """Each term is `[rows, HV, T, channels]`, with one channel for a gate that is a scalar.

    A token whose terms are all zero leaves the state as it is.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    log2_decay: Tensor
    erase: Tensor
    write: Tensor

    def masked(self, real: Tensor) -> Self:
        """With the tokens outside `real`, `[rows, T]`, doing nothing."""
        return type(self)._make(torch.where(real[:, None, :, None], term, 0.0) for term in self)


def as_batch(packed: Tensor, start: int, count: int, length: int) -> Tensor:
    """A view of `count` rows of one length that lie back to back."""
    return packed[0, start : start + count * length].unflatten(0, (count, length))


def with_two_token_axes(tensor: Tensor, problem: Problem) -> Tensor:
    if problem.token_axes == 2:
        return tensor
    return tensor[None] if problem.row_tokens is None else tensor[:, None]


def activate(inputs: Inputs, x: Operands, problem: Problem) -> Tokens:
    """Apply the norms and gate activations to a window of tokens."""
    options = problem.options
    q, k, v, g, beta, *w = (_head_major_copy(t) for t in inputs[:-1] if t is not None)
    if options.l2norm:
        for vectors in (q, k):
            vectors.mul_(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square_().add_(L2_EPSILON).rsqrt_())
    if (group := problem.value_heads // problem.key_heads) > 1:
        q, k = (t[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (q, k))
    if options.raw_beta:
        for gate in (beta, *w):
            gate.sigmoid_()
    if options.allow_neg_eigval:
        beta.mul_(2)
    log2_decay = floored(_log_decay(g, x, options).mul_(math.log2(math.e)))
    return Tokens(q, k, v, log2_decay, beta, w[0] if w else beta)


def finish(result: Tensor, inputs: Inputs, x: Operands, problem: Problem) -> Tensor:
    """Scale the recurrence's output, `[rows, T, HV, V]`, and apply any gated norm, in place."""
    options = problem.options
    result.mul_(problem.scale)
    if x.norm_weight is None or inputs.norm_gate is None:
        return result
    result.mul_(result.square().mean(-1, keepdim=True).add_(options.norm_eps).rsqrt_()).mul_(x.norm_weight)
    gate = inputs.norm_gate.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return result.mul_(functional.silu(gate, inplace=True) if options.norm_silu else gate.sigmoid_())


def _head_major_copy(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _log_decay(g: Tensor, x: Operands, options: Options) -> Tensor:
    heads = g.shape[1]
    if x.dt_bias is not None:
        g.add_(x.dt_bias.reshape(heads, 1, -1))
    if x.A_log is None:
        return g if options.lower_bound is None else g.sigmoid_().mul_(options.lower_bound)
    log_rate = x.A_log.reshape(heads, 1, 1).float().contiguous()
    rate = log_rate.clamp(*LOG_RATES).exp_()
    if options.lower_bound is not None:
        return g.mul_(rate).sigmoid_().mul_(options.lower_bound)
    return functional.softplus(g.add_((log_rate - LOG_RATES[1]).clamp_min_(0))).mul_(-rate)
