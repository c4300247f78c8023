"""Flash Linear Attention's Triton kernels."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...checking.cases import LOWER_BOUND
from ..contenders import Call
from ..inputs import Inputs
from .common import is_installed, load, require, require_bare_step


def _load_fla(module: str, name: str) -> Any:
    # FLA hands calls to other libraries when they are installed; this column is for its own kernels.
    for switch in ("FLA_FLASH_KDA", "FLA_FLASH_QLA", "FLA_TILELANG"):
        os.environ.setdefault(switch, "0")
    return load(f"fla.ops.{module}", name)


def _options(x: Inputs) -> dict[str, Any]:
    options: dict[str, Any] = {
        "A_log": x.A_log,
        "dt_bias": x.dt_bias.flatten(),
        "initial_state": x.state,
        "output_final_state": True,
        "state_v_first": True,
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
    }
    if x.workload.rule != "gdn2":
        options.update(use_beta_sigmoid_in_kernel=True, allow_neg_eigval=x.workload.neg_eigval)
    if x.workload.bounded:
        options.update(lower_bound=LOWER_BOUND)
    return options


def prefill(x: Inputs) -> Call:
    workload = x.workload
    require(workload.rule != "gdn2" or workload.key_heads == workload.value_heads, "its GDN-2 has no grouped heads")
    family = "gated_delta_rule" if workload.rule == "gdn" else workload.rule
    kernel, inputs, options = _load_fla(family, f"chunk_{family}"), x.batched, _options(x)
    if workload.packed:
        options.update(cu_seqlens=x.offsets(torch.int64))
    if workload.bounded:
        options.update(safe_gate=True)
    return lambda: kernel(*inputs, **options)


def decode(x: Inputs) -> Call:
    rule = x.workload.rule
    require(rule != "gdn", "its GDN step has no state pool")
    require_bare_step(x.workload)
    kernel = _load_fla(f"{rule}.fused_recurrent", f"fused_recurrent_{rule}_fwd")
    inputs, options = [t[None] for t in x.activations], _options(x)
    options.update(inplace_final_state=True, cu_seqlens=x.offsets(torch.int64), out=torch.empty_like(x.v)[None])
    return lambda slots: kernel(*inputs, ssm_state_indices=slots, **options)


def gated_norm(x: Inputs) -> Callable[[Tensor], Tensor]:
    norm = x.norm
    if norm is None:
        return lambda out: out
    require(is_installed("fla"), "its gated norm is FLA's, which is not installed")
    kernel = load("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
    return lambda out: kernel(out, norm.gate, norm.weight, None, norm.activation, eps=norm.eps)
