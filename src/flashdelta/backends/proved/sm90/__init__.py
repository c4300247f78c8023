"""CUDA kernels for Hopper: a fused prefill and a fused step."""

from ...device import Device
from ...gpu.program import Program
from ...gpu.views import Views
from ...interface import BackendError
from .. import form
from .step import add_step


def program(views: Views, device: Device) -> Program:
    """A fused step is one CUDA kernel, and imports no Triton. Every other call has Triton kernels around its core."""
    views, options = form.Views.of(views), views.problem.options
    if options.phase != "prefill" and options.fuse_conv and options.fuse_norm and options.fuse_snapshots:
        add_step(step := Program(), views, device)
        return step
    if not device.triton:
        raise BackendError("fusions that are switched off run as Triton kernels, and Triton is not installed")
    from ..triton.unfused import surround
    from .prefill import add_prefill

    return surround(add_prefill if options.phase == "prefill" else add_step, views, device)
