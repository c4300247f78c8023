"""The portable GPU back end. Triton is imported when the first program is built."""

from ...spec.problem import Phase
from ..device import Device
from ..gpu.backend import PARTS, GpuBackend, Part
from ..gpu.program import Program
from ..gpu.views import Views
from ..interface import Request


class TritonBackend(GpuBackend):
    name = "triton"

    def refusal(self, request: Request) -> str | None:
        device = request.device
        if not device.triton:
            return "Triton is not installed"
        if not device.is_gpu and not (device.interpreted and device.arch == "cpu"):
            return f"it needs a GPU (or TRITON_INTERPRET=1), and the device is {device.arch}"
        if device.arch.startswith("sm_") and int(device.arch[3:]) < 80:
            return f"it needs sm_80 or newer, and the device is {device.arch}"
        return device.triton_fault or None

    def slowdown(self, refusal: str, device: Device) -> str | None:
        return f"flashdelta is using its slow torch back end on a GPU: {refusal}" if device.is_gpu else None

    def fuses(self, phase: Phase) -> frozenset[Part]:
        return frozenset({"snapshots"}) if phase == "prefill" else PARTS

    def add_call(self, program: Program, views: Views, device: Device) -> None:
        from .core import add_core
        from .unfused import surround

        surround(program, add_core, self.unfused_parts(views), views, device)
