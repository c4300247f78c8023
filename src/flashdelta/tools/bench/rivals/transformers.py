"""The PyTorch code that transformers falls back on."""

import inspect

from torch import Tensor

from ..contenders import Call
from ..inputs import Inputs
from .common import load, require


def prefill(x: Inputs) -> Call:
    workload = x.workload
    require(workload.rule != "gdn2" and not workload.ragged, "it has GDN and KDA for equal lengths only")
    if workload.rule == "gdn":
        wrapper = load("transformers.models.qwen3_5.modeling_qwen3_5", "torch_chunk_gated_delta_rule")
    else:
        wrapper = load("transformers.models.kimi_linear.modeling_kimi_linear", "chunk_kimi_delta_attention")
    kernel = inspect.unwrap(wrapper)  # the wrapper would call FLA where that is installed
    q, k = (t.repeat_interleave(workload.value_heads // workload.key_heads, dim=1) for t in (x.q, x.k))
    inputs = [t.unflatten(0, (workload.rows, -1)) for t in (q, k, x.v, x.log_decay(), x.strength())]
    initial = x.state.mT.contiguous()

    def call() -> tuple[Tensor, Tensor]:
        out, final = kernel(*inputs, initial_state=initial, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return out, final.mT

    return call
