"""FlashKDA, as built into vLLM's wheel."""

import importlib
import importlib.util

import torch
from torch import Tensor

from ...checking.cases import LOWER_BOUND
from ..contenders import Call
from ..inputs import Inputs
from .common import is_installed, require, require_usual_heads

_EXTENSION = "vllm._flashkda_C"


def prefill(x: Inputs) -> Call:
    recur = recurrence(x)
    return lambda: recur(x.q, x.k, x.v, x.state)


def recurrence(x: Inputs) -> Call:
    """Takes dense `q`, `k` and `v` and the initial states, and returns the output and the final states."""
    workload = x.workload
    require(workload.rule == "kda" and workload.bounded and not workload.neg_eigval, "it is run for bounded KDA only")
    require(workload.key_heads == workload.value_heads, "it has no grouped heads")
    require_usual_heads(workload)
    require(torch.cuda.get_device_capability(x.q.device) >= (9, 0), "it needs a Hopper card or a later one")
    require(is_installed(_EXTENSION), "this build of vLLM has no FlashKDA")
    importlib.import_module(_EXTENSION)  # registers the operators
    operators = torch.ops._flashkda_C
    size = operators.get_workspace_size(workload.tokens, workload.value_heads, workload.rows)
    out, final = torch.empty_like(x.v), x.state.new_empty(workload.rows, *x.state.shape[1:])
    # By name, because their order differs between vLLM 0.33 and 0.36.
    options = {
        "g": x.g[None],
        "beta": x.beta[None],
        "scale": workload.key_dim**-0.5,
        "out": out[None],
        "workspace": out.new_empty(size, dtype=torch.uint8),
        "A_log": x.A_log,
        "dt_bias": x.dt_bias,
        "lower_bound": LOWER_BOUND,
        "cu_seqlens": x.offsets(),
        "final_state": final,
    }

    def recur(q: Tensor, k: Tensor, v: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        operators.fwd(q[None], k[None], v[None], initial_state=initial, **options)
        return out, final

    return recur
