"""The cuDNN frontend's prefill."""

import importlib
import importlib.util

import torch
from torch import Tensor

from ..contenders import Call
from ..inputs import Inputs
from .common import require, require_usual_heads


def prefill(x: Inputs) -> Call:
    """The Hopper kernel beneath cuDNN's graph layer. It takes bare pointers, so every limit is checked here."""
    workload, gdn = x.workload, x.workload.rule == "gdn"
    bounded_kda = workload.rule == "kda" and workload.bounded and workload.key_heads == workload.value_heads
    require((gdn or bounded_kda) and not workload.neg_eigval, "it is run for GDN and bounded KDA only")
    require_usual_heads(workload)
    require(torch.cuda.get_device_capability(x.q.device) == (9, 0), "it needs a Hopper card")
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
