"""Other libraries' kernels as contenders. Each is imported only when it is given a case.

Whatever a rival cannot do in its kernel (activating a gate, reordering a state) is done for it, outside the timing.
"""

import importlib
import importlib.util
import inspect
import os
from typing import Any

import torch
from torch import Tensor

from .cases import LOWER_BOUND, Case
from .contenders import Call, Contender, Unsupported
from .inputs import Inputs


def _require(supported: bool, limit: str) -> None:
    if not supported:
        raise Unsupported(limit)


def _require_usual_heads(case: Case) -> None:
    usual = (case.key_dim, case.value_dim, case.dtype) == (128, 128, "bfloat16")
    _require(usual, "it is run with bf16 heads of size 128 only")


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
    if x.case.rule != "gdn2":
        options.update(use_beta_sigmoid_in_kernel=True, allow_neg_eigval=x.case.neg_eigval)
    if x.case.bounded:
        options.update(lower_bound=LOWER_BOUND)
    return options


def _fla_prefill(x: Inputs) -> Call:
    case = x.case
    _require(case.rule != "gdn2" or case.key_heads == case.value_heads, "its GDN-2 has no grouped heads")
    family = "gated_delta_rule" if case.rule == "gdn" else case.rule
    kernel, inputs, options = _load_fla(family, f"chunk_{family}"), x.batched, _fla_options(x)
    if case.packed:
        options.update(cu_seqlens=x.offsets(torch.int64))
    if case.bounded:
        options.update(safe_gate=True)
    return lambda: kernel(*inputs, **options)


def _fla_decode(x: Inputs) -> Call:
    rule = x.case.rule
    _require(rule != "gdn", "its GDN step has no state pool")
    kernel = _load_fla(f"{rule}.fused_recurrent", f"fused_recurrent_{rule}_fwd")
    inputs, options = [t[None] for t in x.activations], _fla_options(x)
    options.update(inplace_final_state=True, cu_seqlens=x.offsets(torch.int64), out=torch.empty_like(x.v)[None])
    return lambda slots: kernel(*inputs, ssm_state_indices=slots, **options)


def _flashinfer_prefill(x: Inputs) -> Call:
    _require(x.case.rule == "gdn", "it is run for GDN only")
    _require_usual_heads(x.case)
    kernel = _load("flashinfer.gdn_prefill", "chunk_gated_delta_rule")
    decay, beta, out, final = x.log_decay().exp(), x.strength(), torch.empty_like(x.v), torch.empty_like(x.state)
    options = {
        "initial_state": x.state,
        "output_final_state": True,
        "cu_seqlens": x.offsets(torch.int64),
        "max_seqlen": max(x.case.lengths),
        "use_qk_l2norm_in_kernel": True,
        "output": out,
        "output_state": final,
    }
    return lambda: kernel(x.q, x.k, x.v, decay, beta, **options)


def _flashinfer_decode(x: Inputs) -> Call:
    _require(x.case.rule == "gdn" and not x.case.neg_eigval, "it is run for GDN with beta up to 1 only")
    _require_usual_heads(x.case)
    kernel = _load("flashinfer.gdn_decode", "gated_delta_rule_decode_pretranspose")
    q, k, v, g, beta = (t.unflatten(0, (-1, 1)) for t in x.activations)
    out = torch.empty_like(v)

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(
            q, k, v, None, x.A_log, g, x.dt_bias, beta, output=out, initial_state=x.state, initial_state_indices=slots
        )
        return out, x.state

    return step


def _cudnn_prefill(x: Inputs) -> Call:
    """The Hopper kernel beneath cuDNN's graph layer. It takes bare pointers, so every limit is checked here."""
    case, gdn = x.case, x.case.rule == "gdn"
    bounded_kda = case.rule == "kda" and case.bounded and case.key_heads == case.value_heads
    _require((gdn or bounded_kda) and not case.neg_eigval, "it is run for GDN and bounded KDA only")
    _require_usual_heads(case)
    _require(torch.cuda.get_device_capability(x.q.device) == (9, 0), "it needs a Hopper card")
    host = importlib.import_module("cudnn.linear_attention.hopper.cuda_host")
    out, final = torch.empty_like(x.v), torch.empty_like(x.state)
    buffers = x.q, x.k, x.v, x.log_decay() if gdn else x.g.float(), x.beta.float(), x.offsets(), x.state, out, final
    sizes = case.tokens, case.rows, case.value_heads
    flags = host.FLAG_L2NORM | host.FLAG_BETA_SIGMOID | (0 if gdn else host.FLAG_SAFE_GATE)
    options = {"flags": flags, "n_qk_heads": case.key_heads, "scalar_gate": gdn, "pieces": int(gdn)}

    def call() -> tuple[Tensor, Tensor]:
        stream, pointers = torch.cuda.current_stream().cuda_stream, [t.data_ptr() for t in buffers]
        host.launch(x.q.device.index, stream, *pointers, *sizes, x.A_log.data_ptr(), x.dt_bias.data_ptr(), **options)
        return out, final

    return call


def _vllm_decode(x: Inputs) -> Call:
    _require(x.case.rule == "gdn" and not x.case.neg_eigval, "it is run for GDN with beta up to 1 only")
    kernel = _load(
        "vllm.third_party.flash_linear_attention.ops.fused_recurrent", "fused_recurrent_gated_delta_rule_packed_decode"
    )
    mixed_qkv = torch.cat([x.q.flatten(1), x.k.flatten(1), x.v.flatten(1)], dim=1)
    out, scale = torch.empty_like(x.v)[:, None], x.case.key_dim**-0.5

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(mixed_qkv, x.g, x.beta, x.A_log, x.dt_bias, scale, x.state, out, slots, True)
        return out, x.state

    return step


def _transformers_prefill(x: Inputs) -> Call:
    case = x.case
    _require(case.rule != "gdn2" and not case.ragged, "it has GDN and KDA for equal lengths only")
    if case.rule == "gdn":
        wrapper = _load("transformers.models.qwen3_5.modeling_qwen3_5", "torch_chunk_gated_delta_rule")
    else:
        wrapper = _load("transformers.models.kimi_linear.modeling_kimi_linear", "chunk_kimi_delta_attention")
    kernel = inspect.unwrap(wrapper)  # the wrapper would call FLA where that is installed
    q, k = (t.repeat_interleave(case.value_heads // case.key_heads, dim=1) for t in (x.q, x.k))
    inputs = [t.unflatten(0, (case.rows, -1)) for t in (q, k, x.v, x.log_decay(), x.strength())]
    initial = x.state.mT.contiguous()

    def call() -> tuple[Tensor, Tensor]:
        out, final = kernel(*inputs, initial_state=initial, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return out, final.mT

    return call


# By device type. Each rival is named after the module that it needs.
RIVALS = {
    "cuda": [
        Contender("fla", _fla_prefill, _fla_decode),
        Contender("flashinfer", _flashinfer_prefill, _flashinfer_decode),
        Contender("cudnn", _cudnn_prefill),
        Contender("vllm", decode=_vllm_decode),
    ],
    "cpu": [Contender("transformers", _transformers_prefill)],
}


def installed_rivals(device: torch.device) -> list[Contender]:
    return [rival for rival in RIVALS[device.type] if importlib.util.find_spec(rival.name) is not None]
