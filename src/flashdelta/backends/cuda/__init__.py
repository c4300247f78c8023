"""The CUDA kernels: a fused step for NVIDIA cards from sm_80 on, and a fused prefill for Hopper.

NVRTC is imported when the first program is built.
"""

import functools
from abc import abstractmethod
from typing import ClassVar

import torch

from ..device import Device
from ..gpu.backend import PARTS, GpuBackend, Part
from ..gpu.program import Program
from ..gpu.views import Views
from ..interface import BackendError, Request
from ..triton import TritonBackend
from .target import HOPPER, Target

BAND_ROWS = 128  # of a state, in one job of the prefill
_SIZES = (64, 96, 128, 192, 256)
_FEW_TOKENS_EACH = 16
_TRITON = TritonBackend()


class CudaBackend(GpuBackend):
    """Where the CUDA prefill cannot be compiled, Triton's runs the prompts, and hands other rows to the CUDA step."""

    oldest: ClassVar[int]  # compute capability
    spill_free: ClassVar[tuple[str, ...]]  # the architectures on which `auto` picks it

    @abstractmethod
    def target(self, device: Device) -> Target: ...

    def refusal(self, request: Request) -> str | None:
        device = request.device
        if device.capability < self.oldest:
            return f"it needs an NVIDIA card from sm_{self.oldest} on, and the device is {device.arch}"
        if device.interpreted:
            return "it cannot run in Triton's interpreter"
        if request.key_dim not in _SIZES or request.value_dim not in _SIZES:
            sizes = f"K = {request.key_dim}, V = {request.value_dim}"
            return f"it needs K and V of {', '.join(map(str, _SIZES[:-1]))} or {_SIZES[-1]}, and the call has {sizes}"
        return (self._prefill_refusal(request) if request.phase == "prefill" else None) or _nvrtc_fault(device)

    def is_automatic(self, request: Request) -> bool:
        return request.device.arch in self.spill_free

    def slowdown(self, refusal: str, device: Device) -> str | None:
        is_curable = refusal == _nvrtc_fault(device)
        return f"flashdelta is using Triton in place of its faster CUDA kernels: {refusal}" if is_curable else None

    def fuses(self, views: Views) -> frozenset[Part]:
        is_banded = views.problem.options.phase == "prefill" and views.problem.value_dim > BAND_ROWS
        return PARTS - {"norm"} if is_banded else PARTS

    def prefers_step(self, views: Views, device: Device) -> bool:
        """The step runs after the prefill. Where tokens are the main work, fp32 states move faster in Hopper's gaps."""
        if self.target(device) != HOPPER or views.pointer["is_draft"] or views.dtype("target") != torch.float32:
            return True
        return views.problem.tokens < _FEW_TOKENS_EACH * views.problem.rows

    def add_call(self, program: Program, views: Views, device: Device) -> None:
        """A call that the CUDA kernels run whole imports no Triton."""
        from .prefill import add_prefill
        from .step import add_step

        target, is_prefill = self.target(device), views.problem.options.phase == "prefill"
        add_core = add_prefill if is_prefill else functools.partial(add_step, target=target)
        if is_prefill and target != HOPPER:
            _TRITON.add_call(program, views, device)
        elif not (unfused := self.unfused_parts(views, device)):
            add_core(program, views, device)
        elif not device.triton:
            raise BackendError("fusions that are switched off run as Triton kernels, and Triton is not installed")
        else:
            from ..triton.unfused import surround

            surround(program, add_core, unfused, views, device)

    def _prefill_refusal(self, request: Request) -> str | None:
        lacks_triton = _TRITON.refusal(request)
        if self.target(request.device) != HOPPER:
            return lacks_triton and f"its prefill is Triton's: {lacks_triton}"
        if request.dtype == torch.float32:
            return "its prefill needs bf16 or fp16 activations"
        if request.key_dim > BAND_ROWS:
            return f"its prefill needs K of at most {BAND_ROWS}, and the call has {request.key_dim}"
        if request.value_dim > BAND_ROWS and lacks_triton:
            return f"above V = {BAND_ROWS} its prefill takes its norm from Triton: {lacks_triton}"
        return None


class Sm90Backend(CudaBackend):
    name, oldest = "sm90", 90
    spill_free = ("sm_90", "sm_100", "sm_103", "sm_120", "sm_121")

    def target(self, device: Device) -> Target:
        return HOPPER if device.arch == "sm_90" else Target(device.arch, device.arch)


class Sm80Backend(CudaBackend):
    name, oldest = "sm80", 80
    spill_free = ("sm_80", "sm_86", "sm_89")

    def target(self, device: Device) -> Target:
        return Target(device.arch if device.capability < 90 else "sm_80", device.arch)


def _nvrtc_fault(device: Device) -> str | None:
    return (device.nvrtc_fault or None) if device.nvrtc else "cuda-bindings is not installed"
