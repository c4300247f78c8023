"""From the caller's inputs to the fp32 terms of the recurrence, and back. The rules differ only in their shapes."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from ...spec.operands import Operands
from ...spec.problem import L2_EPSILON, LOG_RATES, Options, Problem
from .scalars import scalar, scalar_beside

# A state costs about as much memory as this many tokens.
STATE_TOKENS = 32


class Inputs(NamedTuple):
    """The caller's per-token tensors as `[B, T, heads, channels]`, or `[B, T, heads]`. Packed input has B = 1."""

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
        return given if problem.token_axes == 2 else given._map(lambda t: with_two_token_axes(t, problem))

    def at(self, rows: int | slice | Tensor, tokens: slice | Tensor) -> Self:
        return self._map(lambda t: t[rows, tokens])

    def as_batch(self, start: int, count: int, length: int) -> Self:
        return self._map(lambda t: as_batch(t, start, count, length))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)._make([None if t is None else change(t) for t in self])


class Tokens(NamedTuple):
    """Each term is `[rows * HV, T, channels]`, with one channel for a gate that is a scalar.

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
        by_head = real[:, None, :, None].expand(-1, self.q.size(0) // real.size(0), -1, -1).flatten(0, 1)
        return type(self)._make(torch.where(by_head, term, 0.0) for term in self)


def as_batch(packed: Tensor, start: int, count: int, length: int) -> Tensor:
    """A view of `count` rows of one length that lie back to back."""
    _, tokens, *sizes = packed.shape
    return (packed if count * length == tokens else packed[:, start : start + count * length]).view(
        count, length, *sizes
    )


def with_two_token_axes(tensor: Tensor, problem: Problem) -> Tensor:
    if problem.token_axes == 2:
        return tensor
    return tensor.unsqueeze(0 if problem.row_tokens is None else 1)


def activate(inputs: Inputs, x: Operands, problem: Problem) -> Tokens:
    """Apply the norms and gate activations to a window of tokens. Terms may be views of the inputs."""
    options = problem.options
    qk = _head_major(inputs.q, inputs.k)
    if options.l2norm:
        qk.div_(_soft_norm(qk, L2_EPSILON))
    if (group := problem.value_heads // problem.key_heads) > 1:
        qk = torch.cat([qk] * group, dim=1).view(-1, *qk.shape[1:])
    q, k = qk.split_with_sizes((qk.size(0) // 2,) * 2)
    erase = _strength(inputs.beta, options)
    if options.allow_neg_eigval:
        erase = erase + erase
    write = erase if inputs.w is None else _strength(inputs.w, options)
    log2_decay = _head_major(_log2_decay(inputs.g, x, options))
    return Tokens(q, k, _head_major(inputs.v), log2_decay, erase, write)


def token_major(result: Tensor, heads: int) -> Tensor:
    """A view of `[rows * HV, T, V]` as `[rows, T, HV, V]`."""
    _, length, channels = result.shape
    if length == 1:
        return result.view(-1, 1, heads, channels)
    return result.view(-1, heads, length, channels).transpose(1, 2)


def finish(result: Tensor, inputs: Inputs, x: Operands, problem: Problem, out: Tensor | None = None) -> Tensor:
    """Scale the recurrence's output, `[rows, T, HV, V]`, and apply any gated norm, in place or else into `out`."""
    options, last = problem.options, scalar(problem.scale)
    if x.norm_weight is not None and inputs.norm_gate is not None:
        norms = _soft_norm(result.mul_(last), options.norm_eps * problem.value_dim)
        result.div_(norms.mul_(scalar(problem.value_dim**-0.5))).mul_(x.norm_weight.float())
        gate = inputs.norm_gate.float().contiguous()
        last = functional.silu(gate) if options.norm_silu else gate.sigmoid()
    return torch.mul(result, last, out=result if out is None else out)


def _soft_norm(vectors: Tensor, epsilon: float) -> Tensor:
    """`sqrt(sum(x * x) + epsilon)` over the last axis."""
    return torch.linalg.vector_norm(vectors, 2, -1, True).hypot_(scalar_beside(vectors, epsilon**0.5))


def _head_major(*tensors: Tensor) -> Tensor:
    """`[rows, T, heads, ...]` as contiguous fp32 `[rows * heads, T, channels]`. Several are joined, in new memory."""
    shape = tensors[0].shape
    if shape[1] > 1:
        tensors = tuple(tensor.transpose(1, 2) for tensor in tensors)
    joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
    if joined.dtype != torch.float32:
        joined = joined.to(torch.float32, memory_format=torch.contiguous_format)
    return joined.contiguous().view(len(tensors) * shape[0] * shape[2], shape[1], -1)


def _strength(gate: Tensor, options: Options) -> Tensor:
    return _head_major(gate).sigmoid() if options.raw_beta else _head_major(gate)


def _log2_decay(given: Tensor, x: Operands, options: Options) -> Tensor:
    """Shaped like `given`, which has a channel axis or none."""
    g, to_base_2 = given.float().contiguous(), math.log2(math.e)
    if x.dt_bias is not None:
        g = g + (x.dt_bias if x.dt_bias.shape == g.shape[2:] else x.dt_bias.reshape(g.shape[2:]))
    if x.A_log is not None:
        log_rate = x.A_log.float().contiguous()
        if not log_rate.ndim == g.ndim - 2 == 1:
            log_rate = log_rate.view(-1, *[1] * (g.ndim - 3))
        if options.lower_bound is None:
            g, to_base_2 = functional.softplus(g + (log_rate - scalar(LOG_RATES[1])).relu_()), -to_base_2
        g = g * log_rate.clamp(*LOG_RATES).exp_()
    if options.lower_bound is not None:
        g = g.sigmoid().mul_(scalar(options.lower_bound))
    return g * scalar(to_base_2)
