"""vLLM's kernels, chained as its GDN and KDA layers chain them."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..contenders import Call
from ..inputs import Inputs
from . import fla, flashkda
from .common import is_installed, load, load_if_present, require, require_gdn_step, require_usual_heads

FLA_OPS = "vllm.third_party.flash_linear_attention.ops"
MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"
_CUDA_OPS = "vllm._custom_ops"
_KDA_DECODE_HEADS = (12, 24, 48, 96)
_MTP_GROUP_SIZES, _MTP_MOST_DRAFTS = (1, 2, 3, 4, 8), 16
# With fewer tokens than this, vLLM keeps FlashInfer from splitting a row across the card.
_MIN_SPLIT_TOKENS = 8192


def layer_prefill(x: Inputs) -> Call:
    workload = x.workload
    require(not workload.spare_tokens and not workload.spare_rows, "it is run without padding only")
    require(min(workload.lengths) > 1, "it gives the decodes of a mixed batch to other kernels")
    return _gdn_layer_prefill(x) if workload.rule == "gdn" else _kda_layer_prefill(x)


def decode(x: Inputs) -> Call:
    if x.workload.layer and x.workload.rule == "kda":
        return _kda_layer_decode(x)
    require_gdn_step(x.workload)
    normalise = _gated_norm(x) if x.workload.layer else fla.gated_norm(x)
    kernel = load(f"{FLA_OPS}.fused_recurrent", "fused_recurrent_gated_delta_rule_packed_decode")
    convolve, out, scale = conv_update(x), torch.empty_like(x.v), x.workload.key_dim**-0.5
    one_token_out = out[:, None]

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(convolve(slots), x.g, x.beta, x.A_log, x.dt_bias, scale, x.state, one_token_out, slots, True)
        return normalise(out), x.state

    return step


def mtp(x: Inputs) -> Call:
    """The CUDA kernel that vLLM keeps for drafts, which takes in the norm and starts early. It can decode too."""
    workload = x.workload
    require(workload.layer or workload.kind == "verify", "its decode is run for whole layers only")
    require(workload.value_heads // workload.key_heads in _MTP_GROUP_SIZES, "it has no kernel for these heads")
    require(workload.width <= _MTP_MOST_DRAFTS, f"it takes at most {_MTP_MOST_DRAFTS} drafts")
    _require_drafts_step(x)
    kernel = load_if_present(_CUDA_OPS, "fused_gdn_decode_post_conv_mtp")
    # vLLM 0.33 has no early start.
    early = {"enable_pdl": True} if "enable_pdl" in inspect.signature(kernel).parameters else {}
    return _drafts_step(x, kernel, early)


def verify(x: Inputs) -> Call:
    _require_drafts_step(x)
    return _drafts_step(
        x, load(f"{FLA_OPS}.fused_gdn_decode_post_conv_mtp", "fused_gdn_decode_post_conv_mtp_triton"), {}
    )


def _require_drafts_step(x: Inputs) -> None:
    require_gdn_step(x.workload)
    require_usual_heads(x.workload)
    require(not (x.conv and x.workload.journal), "its convolution needs a rolling history")
    require(x.norm is not None, "its verify always ends with the gated norm")


def _drafts_step(x: Inputs, kernel: Callable[..., Any], early: dict[str, bool]) -> Call:
    workload, norm, offsets, accepted, out = x.workload, x.norm, x.offsets(), x.accepted(), torch.empty_like(x.v)
    assert norm is not None
    drafts = {"num_accepted_tokens": accepted, "query_start_loc": offsets, "max_query_len": workload.width}
    convolve = conv_update(x, **(drafts if workload.kind == "verify" else {}), **early)
    gates = x.g, x.beta, x.A_log, x.dt_bias
    ending = norm.gate, norm.weight, out, workload.key_dim**-0.5, norm.eps, norm.activation

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        table = slots.view(len(slots), -1)
        kernel(convolve(table[:, 0]), *gates, table, offsets, accepted, x.state, *ending, **early)
        return out, x.state

    return step


def _gdn_layer_prefill(x: Inputs) -> Call:
    workload = x.workload
    require_usual_heads(workload)
    require(is_installed("flashinfer"), "its GDN prefill is FlashInfer's, which is not installed")
    assert x.conv is not None
    convolve = load_if_present(f"{MAMBA_OPS}.gdn_prefill_conv", "gdn_prefill_conv")
    recur, normalise = load("flashinfer.gdn_prefill", "chunk_gated_delta_rule"), _gated_norm(x)
    slots, offsets, out = x.rotation[0], x.offsets(), torch.empty_like(x.v)
    inputs = x.mixed_qkv(), x.conv.weight, x.history, offsets, slots, torch.ones_like(slots, dtype=torch.bool)
    gates = x.g, x.beta, x.A_log, x.dt_bias
    heads, beta_scale = (workload.key_heads, workload.key_dim), 2.0 if workload.neg_eigval else 1.0
    options = {
        "initial_state": x.state,
        "output_state": x.state,
        "state_indices": slots,
        "output_final_state": True,
        "cu_seqlens": x.offsets(torch.int64),
        "max_seqlen": max(workload.lengths),
        "use_cp": "auto" if workload.tokens >= _MIN_SPLIT_TOKENS else False,
        "output": out,
    }

    def call() -> tuple[Tensor, Tensor]:
        recur(*convolve(*inputs, *gates, *heads, output_g_exp=True, beta_scale=beta_scale), **options)
        return normalise(out), x.state

    return call


def _kda_layer_prefill(x: Inputs) -> Call:
    recur, normalise = flashkda.recurrence(x), _gated_norm(x)
    assert x.conv is not None and x.history is not None
    convolve = load(f"{MAMBA_OPS}.causal_conv1d", "causal_conv1d_fn")
    gather = load(f"{MAMBA_OPS}.gather_initial_states", "gather_initial_states")
    slots, offsets = x.rotation[0], x.offsets()
    resumes = torch.ones_like(slots, dtype=torch.bool)

    # Without this plan the convolution would read the offsets on the host, which a graph cannot hold.
    make_plan = load("vllm.v1.attention.backends.utils", "compute_causal_conv1d_metadata")
    counts, rows, chunks = make_plan(offsets.cpu(), device=offsets.device)
    plan = SimpleNamespace(nums_dict=counts, batch_ptr=rows, token_chunk_offset_ptr=chunks)
    options = {"query_start_loc": offsets, "cache_indices": slots, "has_initial_state": resumes, "metadata": plan}
    # A convolution each leaves q, k and v dense, as FlashKDA needs them.
    thirds = list(zip(x.mixed_qkv().T.chunk(3), x.conv.weight.chunk(3), x.history.chunk(3, dim=1), strict=True))

    def call() -> tuple[Tensor, Tensor]:
        qkv = [convolve(raw, weight, None, history, **options).T.view(x.v.shape) for raw, weight, history in thirds]
        out, final = recur(*qkv, gather(x.state, slots, resumes))
        x.state[slots] = final
        return normalise(out), x.state

    return call


def _kda_layer_decode(x: Inputs) -> Call:
    workload, norm = x.workload, x.norm
    require_usual_heads(workload)
    has_kernel = workload.key_heads == workload.value_heads in _KDA_DECODE_HEADS
    require(has_kernel, f"its fused KDA step is built for {_KDA_DECODE_HEADS} heads only")
    require(x.state.dtype == torch.float32 and not workload.neg_eigval, "it needs fp32 states and beta up to 1")
    assert x.conv is not None and norm is not None
    kernel = load_if_present(_CUDA_OPS, "fused_kda_decode")
    taps = torch.stack([weight.T for weight in x.conv.weight.float().chunk(3)])
    inputs = x.mixed_qkv(), taps, None, x.history, x.g[None], x.beta[None], x.A_log, x.dt_bias.flatten()
    out = torch.empty_like(x.v)
    ending = out[None], x.gates.lower_bound, norm.gate, norm.weight, norm.eps

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(*inputs, slots, x.state, *ending)
        return out, x.state

    return step


def conv_update(x: Inputs, **options: Any) -> Callable[[Tensor], Tensor]:
    """Takes each row's history slot, and returns the packed input of the recurrence."""
    mixed_qkv = x.mixed_qkv()
    if x.conv is None:
        return lambda _: mixed_qkv
    kernel = load(f"{MAMBA_OPS}.causal_conv1d", "causal_conv1d_update")
    weight, convolved = x.conv.weight, torch.empty_like(mixed_qkv)

    def convolve(slots: Tensor) -> Tensor:
        kernel(mixed_qkv, x.history, weight, activation="silu", conv_state_indices=slots, out=convolved, **options)
        return convolved

    return convolve


def _gated_norm(x: Inputs) -> Callable[[Tensor], Tensor]:
    norm, kernel = x.norm, load(f"{FLA_OPS}.layernorm_guard", "rmsnorm_fn")
    assert norm is not None
    return lambda out: kernel(out, norm.weight, None, norm.gate, norm.eps, activation=norm.activation)
