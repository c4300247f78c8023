"""How raw gate projections become a log decay and a write strength."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Gates:
    """The activations that a kernel applies to `g`, `beta` and `w`.

    The log decay is

    - `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` when `lower_bound` is given,
    - `-exp(A_log) * softplus(g + dt_bias)` when only `A_log` is,
    - `g` itself when neither is.

    Attributes:
        A_log: One log rate per value head. Optional in the bounded form.
        dt_bias: One bias per value head (GDN), or per value head and key channel (KDA, GDN-2).
        lower_bound: The most negative log decay of one token.
        raw_beta: `beta` and `w` are logits and get a sigmoid.
        allow_neg_eigval: Double `beta` after its sigmoid. GDN-2's `w` is not doubled.
    """

    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None
    raw_beta: bool = True
    allow_neg_eigval: bool = False

    def __post_init__(self) -> None:
        if self.lower_bound is not None and not -math.inf < self.lower_bound < 0:
            raise ValueError(f"lower_bound must be negative and finite, got {self.lower_bound}")
        if self.dt_bias is not None and self.A_log is None and self.lower_bound is None:
            raise ValueError("dt_bias needs A_log or lower_bound: without either, g is already a log decay")
        if self.allow_neg_eigval and not self.raw_beta:
            raise ValueError("allow_neg_eigval needs raw_beta=True: double an activated beta yourself")


ACTIVATED = Gates(raw_beta=False)
