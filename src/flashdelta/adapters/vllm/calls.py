"""vLLM's GDN decode and speculative-decode calls, with its arguments and results. vLLM need not be installed.

`mixed_qkv` is `[T, 2 * H * K + HV * V]`: all of q, then k, then v, after the convolution. `a` and `b` are the raw decay
and write strength, `[T, HV]`. States are `[slots, HV, V, K]`, and slots up to 0 are null. Nothing is copied.
"""

from typing import Literal

from torch import Tensor

from ...api import decode, verify
from ...runtime.validation.shapes import check_axes
from ...spec.faults import Fault
from ...spec.fusions import GatedNorm
from ...spec.gates import Gates
from ...spec.pool import StatePool
from ..packed import split_qkv

_STATES = ("slots", "HV", "V", "K")


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """One token a row. Fills `out`, `[N, 1, HV, V]`, updates `initial_state` in place, and returns both."""
    check_axes("initial_state", initial_state, _STATES)
    check_axes("ssm_state_indices", ssm_state_indices, ("N",))
    check_axes("out", out, ("N", "1", "HV", "V"))
    decode(
        *_unpack(mixed_qkv, a, b, initial_state),
        gates=Gates(A_log=A_log, dt_bias=dt_bias),
        state=StatePool(initial_state, null_zero=True),
        slots=ssm_state_indices,
        scale=scale,
        l2norm=use_qk_l2norm_in_kernel,
        out=out.squeeze(1),
    )
    return out, initial_state


def fused_gdn_decode_post_conv_mtp(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor,
    cu_seqlens: Tensor,
    num_accepted_tokens: Tensor,
    state: Tensor,
    output_gate: Tensor,
    norm_weight: Tensor,
    out: Tensor | None = None,
    scale: float = 128**-0.5,
    norm_eps: float = 1e-5,
    output_gate_activation: Literal["silu", "sigmoid"] = "silu",
    enable_pdl: bool = False,
) -> Tensor:
    """Verify packed drafts, and return their output after the gated norm, `[T, HV, V]`.

    Row n resumes from slot `state_indices[n, num_accepted_tokens[n] - 1]`, and its state after token t goes to slot
    `state_indices[n, t]`.

    `enable_pdl` lets vLLM's kernel read states before the kernel ahead of it has ended. Either value is served alike:
    from Hopper on this call always starts early, and uses nothing until that kernel has ended.
    """
    check_axes("state", state, _STATES)
    check_axes("state_indices", state_indices, ("N", "width"))
    check_axes("cu_seqlens", cu_seqlens, ("N + 1",))
    check_axes("output_gate", output_gate, ("T", "HV", "V"))
    if output_gate_activation not in ("silu", "sigmoid"):
        raise ValueError(f"output_gate_activation must be 'silu' or 'sigmoid', got {output_gate_activation!r}")
    return verify(
        *_unpack(mixed_qkv, a, b, state),
        gates=Gates(A_log=A_log, dt_bias=dt_bias),
        state=StatePool(state, null_zero=True),
        slots=state_indices,
        accepted=num_accepted_tokens,
        cu_seqlens=cu_seqlens,
        scale=scale,
        out=out,
        norm=GatedNorm(norm_weight, output_gate, eps=norm_eps, activation=output_gate_activation),
        tolerate=Fault.ACCEPTED,  # in vLLM such a row outputs zeros
    )


def _unpack(mixed_qkv: Tensor, a: Tensor, b: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Views of q, k and v, and then `a` and `b`."""
    check_axes("mixed_qkv", mixed_qkv, ("T", "channels"))
    check_axes("a", a, ("T", "HV"))
    check_axes("b", b, ("T", "HV"))
    return *split_qkv(mixed_qkv, states), a, b
