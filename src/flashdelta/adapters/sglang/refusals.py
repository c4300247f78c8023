"""The settings and models that keep SGLang's own kernels, each with its reason."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cuda

from ...spec.fusions import MAX_CONV_WIDTH
from ...spec.problem import MAX_DRAFTS, MAX_KEY_DIM, MAX_VALUE_DIM
from .drafts import draft_width


def backend_refusal(backend: Any, layers: Sequence[Any]) -> str | None:
    settings = get_exec()
    if not is_cuda():
        return "the plugin serves only the CUDA platform"
    if settings.deterministic.enable_deterministic_inference:
        return "--enable-deterministic-inference promises bits that no batch changes, and flashdelta's steps do not"
    if settings.graph.enable_torch_compile or check_cuda_graph_backend(Phase.PREFILL, Backend.TC_PIECEWISE):
        return "torch.compile would trace it"
    if settings.kernel.enable_nvidia_megakernel:
        return "--enable-nvidia-megakernel runs whole steps without it"
    if settings.offload.cpu_offload_gb > 0:
        return "--cpu-offload-gb keeps weights on the host between their uses"
    if backend.accept_count is not None:
        return "FlashInfer's KDA verify keeps the latest states outside the pool"
    if getattr(backend, "_round_beta_to_input_dtype", False):
        return "the model asks for beta to be rounded"
    if any(hasattr(method, "__wrapped__") for method in (backend.forward_extend, backend.forward_decode)):
        return "another plugin hooks it"
    return next(filter(None, map(_layer_refusal, layers)), None)


def _layer_refusal(layer: Any) -> str | None:
    if layer.head_k_dim > MAX_KEY_DIM or layer.head_v_dim > MAX_VALUE_DIM:
        return f"its heads are larger than {MAX_KEY_DIM} x {MAX_VALUE_DIM}"
    if not 2 <= layer.conv_weights.size(-1) <= MAX_CONV_WIDTH:
        return f"its convolution's width is not from 2 to {MAX_CONV_WIDTH}"
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation}, not SiLU"
    return None


def step_refusal(backend: Any) -> str | None:
    """Why only the extend is served."""
    pool = backend.state_pool
    if pool.enable_linear_replayssm or pool.enable_linear_replayssm_spec:
        return "ReplaySSM keeps rings in SGLang's own format"
    if draft_width(backend) > MAX_DRAFTS:
        return f"it verifies more than {MAX_DRAFTS} tokens a request"
    return None
