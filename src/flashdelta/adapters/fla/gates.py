"""FLA's gate options, as `Gates`."""

import torch
from torch import Tensor

from ...spec.gates import Gates


def make_gates(
    raw_decay: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    raw_beta: bool = False,
    allow_neg_eigval: bool = False,
) -> Gates:
    if allow_neg_eigval and not raw_beta:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    if not raw_decay:  # as in FLA, the decay's parameters then have no effect
        return Gates(raw_beta=raw_beta, allow_neg_eigval=allow_neg_eigval)
    if A_log is None and lower_bound is None:
        raise ValueError("use_gate_in_kernel=True needs A_log (or, for GDN-2, lower_bound)")
    return Gates(
        A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound, raw_beta=raw_beta, allow_neg_eigval=allow_neg_eigval
    )


def make_kda_gates(
    g: Tensor,
    raw_decay: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    raw_beta: bool,
    allow_neg_eigval: bool,
) -> Gates:
    """KDA alone may omit `A_log` from the softplus gate too, for a rate of 1."""
    if raw_decay and A_log is None and lower_bound is None:
        A_log = g.new_zeros(g.shape[-2:-1], dtype=torch.float32)
    return make_gates(raw_decay, A_log, dt_bias, lower_bound, raw_beta, allow_neg_eigval)
