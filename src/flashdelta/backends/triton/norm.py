"""The gated RMS norm, from `unnormed` to `out`: a helper for the fused step, and a kernel of its own."""

from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl

from ..gpu.counts import cdiv
from ..gpu.form import Sizes
from ..gpu.views import Views
from .addressing import at, within
from .arithmetic import store
from .launch import Launch, follow_previous_kernel
from .rule import sigmoid
from .tiling.setting import padded

NORM_TOKENS = tl.constexpr(16)


@dataclass(frozen=True, slots=True)
class Norm:
    value_dim: int
    values: int
    silu: bool

    @classmethod
    def of(cls, views: Views) -> Self:
        return cls(views.problem.value_dim, padded(views.problem.value_dim), views.problem.options.norm_silu)


@triton.jit
def normalise(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    shift: tl.tensor,
    NORM: tl.constexpr,
) -> None:
    """Up to `NORM_TOKENS` tokens of one head. In `unnormed` they lie `shift` tokens later."""
    tokens, values = first + tl.arange(0, NORM_TOKENS)[:, None], tl.arange(0, NORM.values)[None, :]
    is_value = within(values, NORM.value_dim, NORM.values)
    mask = (tokens < end) & is_value
    raw = tl.load(at(x.unnormed, s.unnormed, tokens + shift, head) + values, mask, 0.0).to(tl.float32)
    gate = tl.load(at(x.norm_gate, s.norm_gate, tokens, head) + values, mask, 0.0).to(tl.float32)
    weight = tl.load(x.norm_weight + values, is_value, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(raw * raw, axis=1, keep_dims=True) / NORM.value_dim + n.norm_eps)
    result = raw * scale * weight * (gate * sigmoid(gate) if NORM.silu else sigmoid(gate))
    # Padding stays zero even where its gate holds NaN.
    store(at(x.out, s.out, tokens, head) + values, tl.where(raw == 0, 0.0, result), mask)


def norm_launch(views: Views) -> Launch:
    problem = views.problem
    pointers, strides = views.bundle("unnormed out norm_weight norm_gate")
    grid = cdiv(problem.tokens, NORM_TOKENS.value) * problem.value_heads, 1
    return Launch(norm_kernel, grid, pointers, (strides, Sizes.of(views), Norm.of(views)), warps=4)


@triton.jit
def norm_kernel(x: tl.tuple, s: tl.tuple, n: tl.tuple, NORM: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    follow_previous_kernel(OVERLAP)
    normalise(x, s, n, tl.program_id(0) // n.heads * NORM_TOKENS, n.tokens, tl.program_id(0) % n.heads, 0, NORM)
