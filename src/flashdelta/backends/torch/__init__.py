"""The PyTorch back end, for CPUs and any other device. Off the CPU it never reads a value back from the device."""

import contextlib

import torch

from ...call import Operands, Problem, Runner
from ...device import Device
from . import chunked, recurrent
from .schedule import Schedule

# Token-heads in flight at once. It bounds the scratch: a CPU wants it in cache, other devices want few launches.
_CPU_WINDOW = 2**11
_DEVICE_WINDOW = 2**16


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    on_host = device.arch == "cpu"
    prefill = problem.options.phase == "prefill"
    schedule = Schedule(
        problem,
        advance=chunked.advance if prefill else recurrent.advance,
        step=chunked.CHUNK if prefill else 1,
        window=_CPU_WINDOW if on_host else _DEVICE_WINDOW,
        on_host=on_host,
    )
    device_type = x.q.device.type
    has_autocast = torch.amp.is_autocast_available(device_type)

    def run(x: Operands) -> None:
        with torch.autocast(device_type, enabled=False) if has_autocast else contextlib.nullcontext():
            schedule.run(x)

    return run
