"""AITER's GDN prefill call, with its arguments, defaults and results. AITER need not be installed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..api import prefill
from ..runtime.validation.shapes import check_axes, expect_shape
from ..spec.faults import Fault
from ..spec.pool import StatePool

__all__ = ["chunk_gated_delta_rule_opt_vk"]


def chunk_gated_delta_rule_opt_vk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    use_chunk_hip: bool = False,
    use_chunk_flydsl: bool = False,
    use_prepare_flydsl: bool = False,
    state_dtype: torch.dtype | None = None,
    use_exp2: bool = True,
    num_decodes: int = 0,
    num_decode_tokens: int = 0,
    seq_lens_cpu: Sequence[int] | None = None,
    prefill_metadata: object = None,
    initial_state_indices: Tensor | None = None,
    inplace_final_state: bool | None = None,
    snapshot_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """GDN prefill over `[N, HV, V, K]` states. Returns the output, and the final states if they are asked for.

    `use_chunk_hip`, `use_chunk_flydsl`, `use_prepare_flydsl`, `use_exp2`, `snapshot_dtype`, `seq_lens_cpu` and
    `prefill_metadata` steer AITER's own kernels. They are accepted, and flashdelta's kernels serve every choice.

    Args:
        q: `[B, T, H, K]`.
        k: Like `q`.
        v: `[B, T, HV, V]`.
        o: Receives the output. It may be `v` itself.
        g: `[B, T, HV]`, the natural log of the decay, whatever `use_exp2` says. Required.
        beta: `[B, T, HV]`, activated. Required.
        output_final_state: Store and return the final states. `initial_state_indices` needs it.
        state_dtype: That of new final states: fp32, the default, or bf16. If given, `initial_state` must have it.
        num_decodes: How many rows at the front of `cu_seqlens` to skip. Only `cu_seqlens` has those rows: the
            inputs, `o`, plain states and indices all start at the first prompt.
        num_decode_tokens: How many tokens those rows have.
        initial_state_indices: `[N]`: each row's slot in `initial_state`, which is then a pool.
        inplace_final_state: Store the final states in `initial_state`, and return that. Indices imply it.
    """
    if g is None or beta is None:
        raise TypeError(f"{'g' if g is None else 'beta'} must be given; note that the fourth argument is o")
    check_axes("q", q, ("B", "T", "H", "K"))
    check_axes("v", v, ("B", "T", "HV", "V"))
    check_axes("g", g, ("B", "T", "HV"))
    if o is not None:
        check_axes("o", o, ("B", "T", "HV", "V"))
        expect_shape("o", o, v.shape, "the shape of v")
    for name, dtype in (("state_dtype", state_dtype), ("snapshot_dtype", snapshot_dtype)):
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"{name} must be torch.float32 or torch.bfloat16, got {dtype}")
    offsets = _prompt_offsets(cu_seqlens, num_decodes, num_decode_tokens)
    rows = q.size(0) if offsets is None else offsets.size(0) - 1
    matrices = v.size(2), v.size(3), q.size(3)
    _check_states(initial_state, initial_state_indices, inplace_final_state, state_dtype, rows, matrices)
    if initial_state_indices is not None and not output_final_state:
        raise ValueError("initial_state_indices needs output_final_state=True, which is what updates the pool")

    state: StatePool | Tensor | None = initial_state
    if initial_state is not None and output_final_state and (inplace_final_state or initial_state_indices is not None):
        state = StatePool(initial_state)
    elif initial_state is not None and output_final_state and initial_state.dtype == state_dtype == torch.bfloat16:
        state = StatePool(initial_state.clone(memory_format=torch.contiguous_format))  # a pool keeps slow decay
    # Our kernels still read v after the first outputs are written. A traced call has no addresses to compare.
    overwrites_v = o is v or (o is not None and not torch.compiler.is_compiling() and o.data_ptr() == v.data_ptr())
    out, final = prefill(
        *(q, k, v, g, beta),
        state=state,
        slots=initial_state_indices,
        cu_seqlens=offsets,
        scale=scale,
        l2norm=use_qk_l2norm_in_kernel,
        out=None if overwrites_v else o,
        tolerate=Fault.POSITIVE_DECAY,  # AITER applies any decay
    )
    if o is not None and overwrites_v:
        out = o.copy_(out)
    if not output_final_state:
        return out, None
    return out, final if isinstance(state, StatePool) else final.to(state_dtype or torch.float32)


def _prompt_offsets(cu_seqlens: Tensor | None, decodes: int, decode_tokens: int) -> Tensor | None:
    """The offsets of the rows after the decodes, counted from the first of them."""
    if cu_seqlens is None:
        if decodes or decode_tokens:
            raise ValueError("num_decodes and num_decode_tokens need cu_seqlens")
        return None
    check_axes("cu_seqlens", cu_seqlens, ("N + 1",))
    if not 0 <= decodes < cu_seqlens.size(0):
        raise ValueError(f"num_decodes must be from 0 to cu_seqlens' {cu_seqlens.size(0) - 1} rows, got {decodes}")
    if decode_tokens < 0:
        raise ValueError(f"num_decode_tokens must not be negative, got {decode_tokens}")
    return cu_seqlens[decodes:] - decode_tokens if decodes or decode_tokens else cu_seqlens


def _check_states(
    states: Tensor | None,
    indices: Tensor | None,
    in_place: bool | None,
    dtype: torch.dtype | None,
    rows: int,
    matrices: tuple[int, int, int],
) -> None:
    if states is None:
        if in_place or indices is not None:
            raise ValueError(f"{'inplace_final_state' if in_place else 'initial_state_indices'} needs initial_state")
        return
    check_axes("initial_state", states, ("N", "HV", "V", "K"))
    if dtype not in (None, states.dtype):
        raise ValueError(f"state_dtype is {dtype}, but initial_state is {states.dtype}")
    if indices is None:
        expect_shape("initial_state", states, [rows, *matrices], "[N, HV, V, K], with no state for a decode")
        return
    if in_place is not None and not in_place:
        raise ValueError("inplace_final_state must be True or None with initial_state_indices")
    expect_shape("initial_state", states, [states.size(0), *matrices], "[slots, HV, V, K]")
    check_axes("initial_state_indices", indices, ("N",))
    expect_shape("initial_state_indices", indices, [rows], "one per sequence, and none for a decode")
