"""The PyTorch back end, for CPUs and any other device. Off the CPU it never reads a value back from the device."""

import functools

import torch

from ...spec.faults import mailbox
from ...spec.operands import Operands
from ...spec.problem import Problem, Runner, Sizer
from ..device import Device
from ..interface import Backend, Request
from . import chunked, recurrent
from .commit import Commit
from .drafts import Drafts
from .faults import find_faults
from .host_schedule import HostSchedule
from .host_step import HostStep, is_one_view
from .mixed import Mixed
from .schedule import Schedule

# Token-heads in flight at once. It bounds the scratch: a CPU wants it in cache, other devices want few launches.
_CPU_WINDOW = 2**11
_DEVICE_WINDOW = 2**16


class TorchBackend(Backend):
    name = "torch"
    has_kernels = False

    def refusal(self, request: Request) -> str | None:
        return None

    def build(self, x: Operands, problem: Problem, device: Device) -> Sizer:
        return functools.partial(_runner, on_host=device.arch == "cpu")


def _runner(x: Operands, problem: Problem, *, on_host: bool) -> Runner:
    schedule = _schedule(x, problem, on_host=on_host)
    device_type = x.target.device.type
    has_autocast = torch.amp.is_autocast_available(device_type)
    has_no_work = problem.rows == 0 or len(x.target) == 0

    def run(x: Operands, _: list[int]) -> None:
        if has_no_work:
            if x.out is not None:
                x.out.zero_()
            return
        if not on_host:
            mailbox(x.target.device).post(find_faults(x, problem))
        if has_autocast and torch.is_autocast_enabled(device_type):
            with torch.autocast(device_type, enabled=False):
                run_schedule(x)
        else:
            run_schedule(x)

    def run_schedule(x: Operands) -> None:
        # Views and in-place operations are cheaper in this mode, and no tensor made in it reaches the caller.
        with torch.inference_mode():
            schedule.run(x)

    return run


def _schedule(
    x: Operands, problem: Problem, *, on_host: bool
) -> Schedule | HostSchedule | HostStep | Drafts | Commit | Mixed:
    phase, window = problem.options.phase, _CPU_WINDOW if on_host else _DEVICE_WINDOW
    if phase == "commit":
        return Commit(problem, window=window, on_host=on_host)
    if phase == "verify" or (phase == "decode" and x.record_keys is not None):
        return Drafts(problem, window=window, on_host=on_host)
    if on_host and phase == "decode" and is_one_view(x, problem, window=window):
        return HostStep(problem)
    advance = chunked.advance if phase == "prefill" else recurrent.advance
    step = chunked.CHUNK if phase == "prefill" else 1
    kind = functools.partial(HostSchedule, x) if on_host else Schedule
    schedule = kind(problem, advance=advance, step=step, window=window)
    return schedule if x.is_draft is None else Mixed(schedule, window, on_host)
