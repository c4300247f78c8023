"""FLA's six functions, each translated to one `prefill` or `decode`."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from ...api import Result, decode, prefill
from ...runtime.validation.shapes import check_axes
from ...spec.faults import Fault
from ...spec.gates import Gates
from ...spec.pool import Layout
from .chunk_states import Chunking, ChunkStates
from .gates import make_gates, make_kda_gates

# The output and the final states, and then the intermediate states if they are asked for.
_Returned = tuple[Any, ...]
_PER_HEAD = ("B", "T", "HV")
_PER_KEY_CHANNEL = (*_PER_HEAD, "K")


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> _Returned:
    """GDN prefill. Also takes `use_gate_in_kernel`, `A_log`, `dt_bias` and `chunk_size` by keyword."""
    _check_one_device(cp_context)
    chunking = Chunking(_chunk_size(kwargs, (16, 32, 64)), cu_seqlens_cpu, chunk_indices, use_graph)
    check_axes("g", g, _PER_HEAD)
    decay = kwargs.pop("use_gate_in_kernel", False), kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gates = make_gates(*decay, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens
    return _run(prefill, (q, k, v, g, beta), gates, *common, kwargs, chunking if return_intermediate_states else None)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> _Returned:
    """KDA prefill. Also takes `A_log`, `dt_bias` and `chunk_size` by keyword."""
    _check_one_device(cp_context)
    chunking = Chunking(_chunk_size(kwargs, (32, 64)), cu_seqlens_cpu, use_graph=use_graph)
    check_axes("g", g, _PER_KEY_CHANNEL)
    if safe_gate and use_gate_in_kernel:
        _check_safe_bound(lower_bound)
    decay = use_gate_in_kernel, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None), lower_bound
    gates = make_kda_gates(g, *decay, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens
    return _run(prefill, (q, k, v, g, beta), gates, *common, kwargs, chunking if return_intermediate_states else None)


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    **kwargs: Any,
) -> _Returned:
    """GDN-2 prefill; `b` and `w` arrive activated. Also takes `A_log`, `dt_bias` and `chunk_size` by keyword."""
    _check_one_device(cp_context)
    chunking = Chunking(_chunk_size(kwargs, (64,)), cu_seqlens_cpu)
    check_axes("b", b, _PER_KEY_CHANNEL)
    if safe_gate and use_gate_in_kernel:
        _check_safe_bound(lower_bound)
    gates = make_gates(use_gate_in_kernel, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None), lower_bound)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens
    return _run(prefill, (q, k, v, g, b, w), gates, *common, kwargs, chunking if return_intermediate_states else None)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _Returned:
    """GDN, a token at a time. `gk` adds a log decay per key channel; without `g` or `gk` nothing decays."""
    if gv is not None:
        _refuse("gv", "states decay along the key axis only")
    if use_gate_in_kernel and g is None:
        raise ValueError("use_gate_in_kernel=True needs the raw g")
    if g is not None:
        check_axes("g", g, _PER_HEAD)
    if gk is not None:
        check_axes("gk", gk, _PER_KEY_CHANNEL)
        if use_gate_in_kernel:
            _refuse("gk with use_gate_in_kernel", "activate g first")
        g = gk if g is None else gk + g[..., None].float()
    if g is None:
        g = v.new_zeros(v.shape[:-1])
    if beta is None:
        beta = v.new_ones(v.shape[:-1])
    gates = make_gates(use_gate_in_kernel, A_log, dt_bias, None, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens
    return _run(decode, (q, k, v, g, beta), gates, *common, kwargs)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _Returned:
    """KDA, a token at a time."""
    check_axes("g", g, _PER_KEY_CHANNEL)
    decay = use_gate_in_kernel, A_log, dt_bias, lower_bound
    gates = make_kda_gates(g, *decay, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens
    return _run(decode, (q, k, v, g, beta), gates, *common, kwargs)


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> _Returned:
    """GDN-2, a token at a time; `b` and `w` arrive activated."""
    check_axes("b", b, _PER_KEY_CHANNEL)
    gates = make_gates(use_gate_in_kernel, A_log, dt_bias, lower_bound)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, state_v_first, cu_seqlens
    return _run(decode, (q, k, v, g, b, w), gates, *common, kwargs)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule


def _run(
    call: Callable[..., Result],
    inputs: tuple[Tensor, ...],
    gates: Gates,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2norm: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    leftovers: dict[str, Any],
    chunking: Chunking | None = None,
) -> _Returned:
    if "transpose_state_layout" in leftovers:
        if state_v_first:
            raise ValueError("pass state_v_first or its deprecated name transpose_state_layout, not both")
        warnings.warn("transpose_state_layout is deprecated: use state_v_first", DeprecationWarning, stacklevel=3)
        state_v_first = leftovers.pop("transpose_state_layout")
    if leftovers:
        raise TypeError(f"flashdelta does not know the option {', '.join(leftovers)} for this call")
    check_axes("q", inputs[0], ("B", "T", "H", "K"))
    layout: Layout = "vk" if state_v_first else "kv"
    chunk_states = None if chunking is None else ChunkStates(inputs[1], inputs[2], layout, cu_seqlens, chunking)
    out, state = call(
        *inputs,
        gates=gates,
        state=initial_state,
        layout=layout,
        cu_seqlens=cu_seqlens,
        scale=scale,
        l2norm=l2norm,
        tolerate=Fault.POSITIVE_DECAY,  # FLA applies any decay
        **({} if chunk_states is None else {"checkpoints": chunk_states.checkpoints}),
    )
    results = out, state if output_final_state else None
    return results if chunk_states is None else (*results, chunk_states.finish(initial_state))


def _chunk_size(keywords: dict[str, Any], allowed: tuple[int, ...]) -> int:
    size = keywords.pop("chunk_size", 64)
    if size not in allowed:
        raise ValueError(f"chunk_size must be {' or '.join(map(str, allowed))} for this rule, got {size}")
    return size


def _check_one_device(cp_context: object) -> None:
    if cp_context is not None:
        _refuse("cp_context", "a call runs on one device")


def _check_safe_bound(lower_bound: float | None) -> None:
    if lower_bound is None or not -5 <= lower_bound < 0:
        raise ValueError(f"safe_gate=True with use_gate_in_kernel=True needs lower_bound in [-5, 0), got {lower_bound}")


def _refuse(option: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"flashdelta does not serve {option}: {reason}")
