"""The PyTorch back end, for CPUs and any other device. Off the CPU it never reads a value back from the device."""

import contextlib

import torch

from ...call import Operands, Problem, Runner
from ...device import Device
from ...faults import mailbox
from . import chunked, recurrent
from .drafts import Drafts
from .faults import find_faults
from .schedule import Schedule

# Token-heads in flight at once. It bounds the scratch: a CPU wants it in cache, other devices want few launches.
_CPU_WINDOW = 2**11
_DEVICE_WINDOW = 2**16


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    on_host = device.arch == "cpu"
    schedule = _schedule(x, problem, on_host=on_host)
    device_type = x.q.device.type
    has_autocast = torch.amp.is_autocast_available(device_type)

    def run(x: Operands) -> None:
        if problem.rows == 0 or len(x.target) == 0:
            x.out.zero_()
        else:
            if not on_host:
                mailbox(x.q.device).post(find_faults(x, problem))
            with torch.autocast(device_type, enabled=False) if has_autocast else contextlib.nullcontext():
                schedule.run(x)

    return run


def _schedule(x: Operands, problem: Problem, *, on_host: bool) -> Schedule | Drafts:
    phase, window = problem.options.phase, _CPU_WINDOW if on_host else _DEVICE_WINDOW
    if phase == "prefill":
        step = problem.longest_chunk(chunked.CHUNK)
        return Schedule(problem, advance=chunked.advance, step=step, window=window, on_host=on_host)
    if phase == "decode" and x.records is None:
        return Schedule(problem, advance=recurrent.advance, step=1, window=window, on_host=on_host)
    return Drafts(problem, window=window, on_host=on_host)
