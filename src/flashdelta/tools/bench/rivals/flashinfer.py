"""FlashInfer's GDN kernels."""

import torch
from torch import Tensor

from ..contenders import Call
from ..inputs import Inputs
from .common import load, require, require_bare_step, require_gdn_step, require_usual_heads


def prefill(x: Inputs) -> Call:
    require(x.workload.rule == "gdn", "it is run for GDN only")
    require_usual_heads(x.workload)
    kernel = load("flashinfer.gdn_prefill", "chunk_gated_delta_rule")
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


def decode(x: Inputs) -> Call:
    require_gdn_step(x.workload)
    require_bare_step(x.workload)
    require_usual_heads(x.workload)
    kernel = load("flashinfer.gdn_decode", "gated_delta_rule_decode_pretranspose")
    q, k, v, g, beta = (t.unflatten(0, (-1, 1)) for t in x.activations)
    out = torch.empty_like(v)

    def step(slots: Tensor) -> tuple[Tensor, Tensor]:
        kernel(
            q, k, v, None, x.A_log, g, x.dt_bias, beta, output=out, initial_state=x.state, initial_state_indices=slots
        )
        return out, x.state

    return step


def verify(x: Inputs) -> Call:
    require_gdn_step(x.workload)
    require_usual_heads(x.workload)
    require(x.conv is None and x.state.dtype == torch.float32, "it is run with fp32 states and no convolution only")
    kernel = load("flashinfer.gdn_decode", "gated_delta_rule_mtp")
    q, k, v, g, beta = (t.unflatten(0, (x.workload.rows, -1)) for t in x.activations)
    out = torch.empty_like(v)
    sources = {id(table): table[:, -1].clone(memory_format=torch.contiguous_format) for table in x.rotation}

    def step(table: Tensor) -> tuple[Tensor, Tensor]:
        options = {"output": out, "ssm_state_indices": table, "disable_state_update": False}
        kernel(q, k, v, x.state, sources[id(table)], x.A_log, g, x.dt_bias, beta, **options)
        return out, x.state

    return step
