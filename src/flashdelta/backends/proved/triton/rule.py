"""The gates and norms of the three rules. Every kernel takes them from here."""

import math

import triton
import triton.language as tl

from ....spec import problem

LOG2_E = tl.constexpr(math.log2(math.e))
L2_EPSILON = tl.constexpr(problem.L2_EPSILON)
# 2 ** -160 is zero in fp32, so this floor changes no decay, and it keeps infinities out of sums.
LOG2_DECAY_FLOOR = tl.constexpr(-160.0)


@triton.jit
def at_least(x: tl.tensor, floor: tl.constexpr) -> tl.tensor:
    return tl.maximum(x, floor, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))  # a division would add range checks
    return root * root


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32 relative to its own value, which log(1 + exp(x)) is not for slow decays."""
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    # A minimax fit of log(1 + e) / e on [0, 1], within 2.2e-7.
    series = -0.109022767 + e * (0.0449865309 - e * 0.00877892184)
    series = -0.499981803 + e * (0.332840634 + e * (-0.245368633 + e * (0.178471991 + e * series)))
    return tl.maximum(x, 0.0) + (series * e + 1.0) * e


@triton.jit
def log2_decay(
    g: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    lower_bound: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Activate a decay gate. `channels` indexes its key channels; GDN's gate has none."""
    g = g.to(tl.float32)
    if dt_bias is not None:
        if VARIANT.channel_decay:
            g += tl.load(dt_bias + head * VARIANT.key_dim + channels, channels < VARIANT.key_dim, 0.0).to(tl.float32)
        else:
            g += tl.load(dt_bias + head).to(tl.float32)
    rate = 1.0 if A_log is None else tl.exp2(tl.load(A_log + head).to(tl.float32) * LOG2_E)
    if VARIANT.bounded:
        g = sigmoid(rate * g) * (lower_bound * LOG2_E)
    elif A_log is not None:
        g = softplus(g) * (rate * -LOG2_E)
    else:
        g = g * LOG2_E
    return at_least(g, LOG2_DECAY_FLOOR)


@triton.jit
def write_gate(w: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    w = w.to(tl.float32)
    return sigmoid(w) if VARIANT.raw_beta else w


@triton.jit
def erase_gate(beta: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    beta = write_gate(beta, VARIANT)
    return 2.0 * beta if VARIANT.doubled_beta else beta


@triton.jit
def sum_of_squares(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.sum(x * x, axis=-1)


@triton.jit
def inverse_norm(squares: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares + L2_EPSILON) if VARIANT.l2norm else tl.full(squares.shape, 1.0, tl.float32)


@triton.jit
def decayed(state: tl.tensor, log2_factor: tl.tensor) -> tl.tensor:
    """Scale a state by `2 ** log2_factor`.

    A factor near 1, rounded to fp32, errs the same way on every step. Adding `state * (factor - 1)` does not.
    """
    x = log2_factor / LOG2_E
    slow = tl.abs(x) < 0.0625
    change = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    return tl.fma(state, tl.where(slow, change, tl.exp2(log2_factor)), state * tl.where(slow, 1.0, 0.0))
