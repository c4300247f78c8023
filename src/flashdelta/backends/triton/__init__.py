"""The portable GPU back end. Triton is imported when the first program is built."""

from ..device import Device
from ..gpu.backend import PARTS, GpuBackend, Part
from ..gpu.program import Program
from ..gpu.views import Views
from ..interface import Request
from .tiling.rule import is_busy


class TritonBackend(GpuBackend):
    name = "triton"

    def refusal(self, request: Request) -> str | None:
        device = request.device
        if not device.triton:
            return "Triton is not installed"
        if not device.is_gpu and not (device.interpreted and device.arch == "cpu"):
            return f"it needs a GPU (or TRITON_INTERPRET=1), and the device is {device.arch}"
        if 0 < device.capability < 80:
            return f"it needs sm_80 or newer, and the device is {device.arch}"
        return device.triton_fault or None

    def slowdown(self, refusal: str, device: Device) -> str | None:
        return f"flashdelta is using its slow torch back end on a GPU: {refusal}" if device.is_gpu else None

    def fuses(self, views: Views) -> frozenset[Part]:
        return frozenset({"snapshots"}) if views.problem.options.phase == "prefill" else PARTS

    def prefers_apart(self, views: Views, device: Device) -> frozenset[Part]:
        """With a norm one program takes a whole head, and with a convolution a whole group. A small batch has too few.

        Over records a program takes a whole head in any case.
        """
        problem, has_records = views.problem, views.pointer["record_keys"] is not None
        if problem.options.phase == "prefill" or is_busy(problem.rows * problem.value_heads, device):
            return frozenset()
        if has_records:
            return frozenset({"conv"} if problem.value_heads > problem.key_heads else ())
        return frozenset({"conv", "norm"})

    def add_call(self, program: Program, views: Views, device: Device) -> None:
        from .core import add_core
        from .unfused import surround

        surround(program, add_core, self.unfused_parts(views, device), views, device)
