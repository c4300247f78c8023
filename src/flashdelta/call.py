"""A call as the back ends see it: its tensors, its options and the shape that they describe."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from .pool import Layout

Phase = Literal["prefill", "decode"]
Rule = Literal["gdn", "kda", "gdn2"]

MAX_HEAD_DIM = 256
L2_EPSILON = 1e-6


class Operands(NamedTuple):
    """Every tensor of a call, as the caller gave it.

    With a pool, `source` and `target` are both its tensor. Without one, `source` holds the initial states, if
    any, and `target` is a fresh fp32 tensor. Only validation sees `target` and `out` before they are allocated.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    w: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    cu_seqlens: Tensor | None
    slots: Tensor | None
    write_slots: Tensor | None
    has_state: Tensor | None
    source: Tensor | None
    target: Tensor
    out: Tensor


class Options(NamedTuple):
    """Every argument of a call that is not a tensor."""

    phase: Phase
    scale: float | None
    l2norm: bool
    lower_bound: float | None
    raw_beta: bool
    allow_neg_eigval: bool
    layout: Layout
    pooled: bool
    null_zero: bool
    allow_tf32: bool
    batch_invariant: bool


@dataclass(frozen=True, slots=True)
class Problem:
    """What validation learned about a call. Back ends see its tokens as one packed run."""

    options: Options
    rule: Rule
    rows: int
    tokens: int
    row_tokens: int | None  # None where cu_seqlens gives the lengths
    token_axes: int  # leading axes of q that count tokens: 1 or 2
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    scale: float


# A back end turns a problem into a runner, which serves every later call with the same shapes, strides and dtypes.
Runner = Callable[[Operands], None]
