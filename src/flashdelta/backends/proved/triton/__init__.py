"""The portable GPU back end."""

from ...device import Device
from ...gpu.program import Program
from ...gpu.views import Views
from ...triton.chain import chain_kernel
from ...triton.launch import settle_cache_keys
from .. import form
from .conv import conv_kernel
from .norm import norm_kernel
from .prefill import add_prefill
from .prepare import prepare_kernel
from .recurrence import recurrence_kernel, recurrence_launch
from .scan import scan_kernel
from .scatter import scatter_kernel
from .schedule import schedule_kernel
from .split import split_kernel
from .unfused import surround, with_unnormed
from .window import window_kernel

settle_cache_keys(
    *(schedule_kernel, split_kernel, prepare_kernel, scan_kernel, chain_kernel),
    *(recurrence_kernel, conv_kernel, norm_kernel, scatter_kernel, window_kernel),
)


def program(views: Views, device: Device) -> Program:
    views = form.Views.of(views)
    return surround(add_prefill if views.problem.options.phase == "prefill" else _add_recurrence, views, device)


def _add_recurrence(program: Program, views: Views, device: Device) -> None:
    if views.pointer["norm_weight"] is not None:
        views = with_unnormed(program, views)
    program.steps.append(recurrence_launch(views, device))
