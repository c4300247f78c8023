"""CUDA kernels for Hopper: a fused prefill and a fused step. NVRTC is imported when the first program is built."""

import torch

from ...spec.problem import Phase
from ..device import Device
from ..gpu.backend import PARTS, GpuBackend, Part
from ..gpu.program import Program
from ..gpu.views import Views
from ..interface import BackendError, Request

LARGEST_CLUSTER = 8  # blocks that Hopper can make work together
_FEW_TOKENS_EACH = 16


class Sm90Backend(GpuBackend):
    name = "sm90"

    def refusal(self, request: Request) -> str | None:
        device = request.device
        if device.arch != "sm_90":
            return f"it needs an H100 or H200 (sm_90), and the device is {device.arch}"
        if device.interpreted:
            return "it cannot run in Triton's interpreter"
        return _shape_refusal(request) or _nvrtc_fault(device)

    def slowdown(self, refusal: str, device: Device) -> str | None:
        is_curable = refusal == _nvrtc_fault(device)
        return f"flashdelta is using Triton in place of its faster CUDA kernels: {refusal}" if is_curable else None

    def fuses(self, phase: Phase) -> frozenset[Part]:
        return PARTS

    def prefers_step(self, views: Views) -> bool:
        """The step runs after the prefill. Where tokens are the main work, fp32 states move faster in its gaps."""
        problem = views.problem
        if views.key_major or problem.value_heads > LARGEST_CLUSTER * problem.key_heads:
            return False
        if views.pointer["is_draft"] is not None or views.dtype("target") != torch.float32:
            return True
        return problem.tokens < _FEW_TOKENS_EACH * problem.rows

    def add_call(self, program: Program, views: Views, device: Device) -> None:
        """A call with its fusions on imports no Triton."""
        from .prefill import add_prefill
        from .step import add_step

        add_core = add_prefill if views.problem.options.phase == "prefill" else add_step
        if not (unfused := self.unfused_parts(views)):
            add_core(program, views, device)
            return
        if not device.triton:
            raise BackendError("fusions that are switched off run as Triton kernels, and Triton is not installed")
        from ..triton.unfused import surround

        surround(program, add_core, unfused, views, device)


def _shape_refusal(request: Request) -> str | None:
    if request.key_dim != 128 or request.value_dim != 128:
        return f"it needs K = V = 128, and the call has K = {request.key_dim}, V = {request.value_dim}"
    if request.phase == "prefill":
        if request.dtype == torch.float32:
            return "its prefill needs bf16 or fp16 activations"
        if not request.has_drafts:
            return None
    if request.layout != "vk":
        return "its step needs states in the [V, K] layout"
    if request.group > LARGEST_CLUSTER:
        return f"its step needs at most {LARGEST_CLUSTER} value heads per key head"
    return None


def _nvrtc_fault(device: Device) -> str | None:
    return (device.nvrtc_fault or None) if device.nvrtc else "cuda-bindings is not installed"
