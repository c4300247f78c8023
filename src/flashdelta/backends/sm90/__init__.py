"""CUDA kernels for Hopper: a fused prefill and a fused step."""

from ...device import Device
from ..gpu.program import Program
from ..gpu.views import Views
from ..triton.unfused import surround
from .prefill import add_prefill
from .step import add_step


def program(views: Views, device: Device) -> Program:
    return surround(add_prefill if views.problem.options.phase == "prefill" else add_step, views, device)
