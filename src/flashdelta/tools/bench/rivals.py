"""Other libraries' kernels as contenders. Each is imported only when it is given a case.

Whatever a rival cannot do in its kernel (activating a gate, reordering a state) is done for it, outside the timing.
"""

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checking.cases import LOWER_BOUND
from .contenders import Call, Contender, Unsupported
from .inputs import Inputs
from .workloads import Workload

_VLLM_OPS = "vllm.third_party.flash_linear_attention.ops"


def _require(supported: bool, limit: str) -> None:
    if not supported:
        raise Unsupported(limit)


def _require_usual_heads(workload: Workload) -> None:
    usual = (workload.key_dim, workload.value_dim, workload.dtype) == (128, 128, "bfloat16")
    _require(usual, "it is run with bf16 heads of size 128 only")


def _require_gdn_step(workload: Workload) -> None:
    _require(workload.rule == "gdn" and not workload.neg_eigval, "it is run for GDN with beta up to 1 only")


def _require_bare_step(workload: Workload) -> None:
    _require(not workload.conv and not workload.norm, "it is run without convolution and norm only")


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _load_fla(module: str, name: str) -> Any:
    # FLA hands calls to other libraries when they are installed; this column is for its own kernels.
    for switch in ("FLA_FLASH_KDA", "FLA_FLASH_QLA", "FLA_TILELANG"):
        os.environ.setdefault(switch, "0")
    return _load(f"fla.ops.{module}", name)


def _fla_options(x: Inputs) -> dict[str, Any]:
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


def _fla_prefill(x: Inputs) -> Call:
    workload = x.workload
    _require(workload.rule != "gdn2" or workload.key_heads == workload.value_heads, "its GDN-2 has no grouped heads")
    family = "gated_delta_rule" if workload.rule == "gdn" else workload.rule
    kernel, inputs, options = _load_fla(family, f"chunk_{family}"), x.batched, _fla_options(x)
    if workload.packed:
        options.update(cu_seqlens=x.offsets(torch.int64))
    if workload.bounded:
        options.update(safe_gate=True)
    return lambda: kernel(*inputs, **options)


def _fla_decode(x: Inputs) -> Call:
    rule = x.workload.rule
    _require(rule != "gdn", "its GDN step has no state pool")
    _require_bare_step(x.workload)
    kernel = _load_fla(f"{rule}.fused_recurrent", f"fused_recurrent_{rule}_fwd")
    inputs, options = [t[None] for t in x.activations], _fla_options(x)
    options.update(inplace_final_state=True, cu_seqlens=x.offsets(torch.int64), out=torch.empty_like(x.v)[None])
    return lambda slots: kernel(*inputs, ssm_state_indices=slots, **options)


def _fla_norm(x: Inputs) -> Callable[[Tensor], Tensor]:
    norm = x.norm
    if norm is None:
        return lambda out: out
    _require(_is_installed("fla"), "its gated norm is FLA's, which is not installed")
    kernel = _load("fla.modules.norm.fused_norm_gate", "rms_norm_gated")
    return lambda out: kernel(out, norm.gate, norm.weight, None, norm.activation, eps=norm.eps)


def _flashinfer_prefill(x: Inputs) -> Call:
    _require(x.workload.rule == "gdn", "it is run for GDN only")
    _require_usual_heads(x.workload)
    kernel = _load("flashinfer.gdn_prefill", "chunk_gated_delta_rule")
    decay, beta, out, final = x.log_decay().exp(), x.strength(), torch.empty_like(x.v), torch.empty_like(x.state)
    options = {
        "initial_state": x.state,
        "output_final_state": True,
        "cu_seqlens": x.offsets(torch.int64),
        "max_seqlen": max(x.workload.lengths),
        "use_qk_l2norm_in_kernel": True,
        "output": out,
        "output_state": final,
    }
    return lambda: kernel(x.q, x.k, x.v, decay, beta, **options)


def _flashinfer_decode(x: Inputs) -> Call:
    _require_gdn_step(x.workload)
    _require_bare_step(x.workload)
    _require_usual_heads(x.workload)
    kernel = _load("flashinfer.gdn_decode", "gated_delta_rule_decode_pretranspose")
    q, k, v, g, beta = (t.unflatten(0, (-1, 1)) for t in x.activations)
    out = torch.empty_like(v)

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(
            q, k, v, None, x.A_log, g, x.dt_bias, beta, output=out, initial_state=x.state, initial_state_indices=slots
        )
        return out, x.state

    return step


def _flashinfer_verify(x: Inputs) -> Call:
    _require_gdn_step(x.workload)
    _require_usual_heads(x.workload)
    _require(x.conv is None and x.state.dtype == torch.float32, "it is run with fp32 states and no convolution only")
    kernel = _load("flashinfer.gdn_decode", "gated_delta_rule_mtp")
    q, k, v, g, beta = (t.unflatten(0, (x.workload.rows, -1)) for t in x.activations)
    out = torch.empty_like(v)
    sources = {id(table): table[:, -1].clone(memory_format=torch.contiguous_format) for table in x.rotation}

    def step(table: Tensor) -> tuple[Tensor, Tensor]:
        options = {"output": out, "ssm_state_indices": table, "disable_state_update": False}
        kernel(q, k, v, x.state, sources[id(table)], x.A_log, g, x.dt_bias, beta, **options)
        return out, x.state

    return step


def _cudnn_prefill(x: Inputs) -> Call:
    """The Hopper kernel beneath cuDNN's graph layer. It takes bare pointers, so every limit is checked here."""
    workload, gdn = x.workload, x.workload.rule == "gdn"
    bounded_kda = workload.rule == "kda" and workload.bounded and workload.key_heads == workload.value_heads
    _require((gdn or bounded_kda) and not workload.neg_eigval, "it is run for GDN and bounded KDA only")
    _require_usual_heads(workload)
    _require(torch.cuda.get_device_capability(x.q.device) == (9, 0), "it needs a Hopper card")
    host = importlib.import_module("cudnn.linear_attention.hopper.cuda_host")
    out, final = torch.empty_like(x.v), torch.empty_like(x.state)
    buffers = x.q, x.k, x.v, x.log_decay() if gdn else x.g.float(), x.beta.float(), x.offsets(), x.state, out, final
    sizes = workload.tokens, workload.rows, workload.value_heads
    flags = host.FLAG_L2NORM | host.FLAG_BETA_SIGMOID | (0 if gdn else host.FLAG_SAFE_GATE)
    options = {"flags": flags, "n_qk_heads": workload.key_heads, "scalar_gate": gdn, "pieces": int(gdn)}

    def call() -> tuple[Tensor, Tensor]:
        stream, pointers = torch.cuda.current_stream().cuda_stream, [t.data_ptr() for t in buffers]
        host.launch(x.q.device.index, stream, *pointers, *sizes, x.A_log.data_ptr(), x.dt_bias.data_ptr(), **options)
        return out, final

    return call


def _vllm_conv(x: Inputs, **drafts: Any) -> Callable[[Tensor], Tensor]:
    """Takes each row's history slot, and returns the packed input of the recurrence."""
    mixed_qkv = x.mixed_qkv()
    if x.conv is None:
        return lambda _: mixed_qkv
    kernel = _load("vllm.model_executor.layers.mamba.ops.causal_conv1d", "causal_conv1d_update")
    weight, convolved = x.conv.weight, torch.empty_like(mixed_qkv)

    def convolve(slots: Tensor) -> Tensor:
        kernel(mixed_qkv, x.history, weight, activation="silu", conv_state_indices=slots, out=convolved, **drafts)
        return convolved

    return convolve


def _vllm_decode(x: Inputs) -> Call:
    _require_gdn_step(x.workload)
    normalise = _fla_norm(x)
    kernel = _load(f"{_VLLM_OPS}.fused_recurrent", "fused_recurrent_gated_delta_rule_packed_decode")
    convolve, out, scale = _vllm_conv(x), torch.empty_like(x.v), x.workload.key_dim**-0.5
    one_token_out = out[:, None]

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(convolve(slots), x.g, x.beta, x.A_log, x.dt_bias, scale, x.state, one_token_out, slots, True)
        return normalise(out), x.state

    return step


def _vllm_verify(x: Inputs) -> Call:
    workload, norm = x.workload, x.norm
    _require_gdn_step(workload)
    _require_usual_heads(workload)
    _require(not (workload.conv and workload.journal), "its convolution needs a rolling history")
    if norm is None:
        raise Unsupported("its verify always ends with the gated norm")
    kernel = _load(f"{_VLLM_OPS}.fused_gdn_decode_post_conv_mtp", "fused_gdn_decode_post_conv_mtp_triton")
    offsets, accepted, out = x.offsets(), x.accepted(), torch.empty_like(x.v)
    convolve = _vllm_conv(x, num_accepted_tokens=accepted, query_start_loc=offsets, max_query_len=workload.width)
    gates = x.g, x.beta, x.A_log, x.dt_bias
    ending = norm.gate, norm.weight, out, workload.key_dim**-0.5, norm.eps, norm.activation

    def step(table: Tensor) -> tuple[Tensor, Tensor]:
        kernel(convolve(table[:, 0]), *gates, table, offsets, accepted, x.state, *ending)
        return out, x.state

    return step


def _transformers_prefill(x: Inputs) -> Call:
    workload = x.workload
    _require(workload.rule != "gdn2" and not workload.ragged, "it has GDN and KDA for equal lengths only")
    if workload.rule == "gdn":
        wrapper = _load("transformers.models.qwen3_5.modeling_qwen3_5", "torch_chunk_gated_delta_rule")
    else:
        wrapper = _load("transformers.models.kimi_linear.modeling_kimi_linear", "chunk_kimi_delta_attention")
    kernel = inspect.unwrap(wrapper)  # the wrapper would call FLA where that is installed
    q, k = (t.repeat_interleave(workload.value_heads // workload.key_heads, dim=1) for t in (x.q, x.k))
    inputs = [t.unflatten(0, (workload.rows, -1)) for t in (q, k, x.v, x.log_decay(), x.strength())]
    initial = x.state.mT.contiguous()

    def call() -> tuple[Tensor, Tensor]:
        out, final = kernel(*inputs, initial_state=initial, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return out, final.mT

    return call


# By device type. Each rival is named after the module that it needs.
RIVALS = {
    "cuda": [
        Contender("fla", _fla_prefill, _fla_decode),
        Contender("flashinfer", _flashinfer_prefill, _flashinfer_decode, _flashinfer_verify, omits_norm=True),
        Contender("cudnn", _cudnn_prefill),
        Contender("vllm", decode=_vllm_decode, verify=_vllm_verify),
    ],
    "cpu": [Contender("transformers", _transformers_prefill)],
}


def installed_rivals(device: torch.device) -> list[Contender]:
    return [rival for rival in RIVALS[device.type] if _is_installed(rival.name)]


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
