"""Turns the caller's inputs into the fp32 terms of the recurrence. The three rules differ only in their shapes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...call import L2_EPSILON, Operands, Options, Problem
from .decay import floored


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


def token_inputs(x: Operands, problem: Problem) -> list[Tensor]:
    """Views of q, k, v, g, beta and any w as `[B, T, heads, channels]`. Packed input has B = 1."""
    inputs = [t if t.ndim == x.q.ndim else t[..., None] for t in (x.q, x.k, x.v, x.g, x.beta, x.w) if t is not None]
    return [with_two_token_axes(t, problem) for t in inputs]


def with_two_token_axes(tensor: Tensor, problem: Problem) -> Tensor:
    if problem.token_axes == 2:
        return tensor
    return tensor[None] if problem.row_tokens is None else tensor[:, None]


def activate(inputs: list[Tensor], x: Operands, problem: Problem) -> Tokens:
    """Apply the norms and gate activations to a window of `token_inputs`."""
    options = problem.options
    q, k, v, g, beta, *w = (_head_major_copy(t) for t in inputs)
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


def _head_major_copy(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _log_decay(g: Tensor, x: Operands, options: Options) -> Tensor:
    heads = g.shape[1]
    if x.dt_bias is not None:
        g.add_(x.dt_bias.reshape(heads, 1, -1))
    rate = 1.0 if x.A_log is None else x.A_log.reshape(heads, 1, 1).float().contiguous().exp()
    if options.lower_bound is not None:
        return g.mul_(rate).sigmoid_().mul_(options.lower_bound)
    return g if x.A_log is None else functional.softplus(g).mul_(-rate)
