"""The core of a call in Triton kernels: a chunked prefill, or the step."""

from ..device import Device
from ..gpu.program import Program
from ..gpu.views import Views
from .prefill import add_prefill
from .recurrence import recurrence_launch
from .unfused import with_unnormed


def add_core(program: Program, views: Views, device: Device) -> None:
    if views.problem.options.phase == "prefill":
        add_prefill(program, views, device)
        return
    if views.pointer["norm_weight"] is not None:
        views = with_unnormed(program, views)
    program.steps.append(recurrence_launch(views, device))
