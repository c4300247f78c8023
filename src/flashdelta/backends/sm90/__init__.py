"""CUDA kernels for Hopper: a fused prefill and a fused step."""

from ...device import Device
from ..triton.program import Program
from ..triton.unfused import surround
from ..triton.views import Views
from .prefill import add_prefill
from .step import add_step


def program(views: Views, device: Device) -> Program:
    return surround(add_prefill if views.problem.options.phase == "prefill" else add_step, views, device)
