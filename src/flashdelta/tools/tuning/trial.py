"""Checks and times one setting on the card. It runs in `Workers`, because a bad kernel can spoil its process."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.triton.tiling.setting import Setting, Use
from ...backends.triton.tiling.table import WORK_CLASSES, forcing
from ...runtime.plans import planning_afresh
from ..bench.answers import answer_of
from ..bench.contenders import Call
from ..bench.inputs import Inputs
from ..bench.measure import sweep_calls
from ..bench.timer import Sweep
from ..bench.workloads import Workload
from ..checking.compare import Mismatch, require_repeatable
from .samples import TRITON

_SAMPLES = 3  # of each timing
_FP32_TOLERANCE = 1e-3


def graph_microseconds(calls: Sequence[Call], device: torch.device) -> float:
    sweep = Sweep(calls, device)
    return statistics.median(sweep.sample().us for _ in range(_SAMPLES))


class Rig(NamedTuple):
    """Where and how settings are tried. Some races show only once in tens of runs."""

    device: torch.device
    timer: Callable[[Sequence[Call], torch.device], float] = graph_microseconds
    runs: int = 30


@torch.inference_mode()
def try_setting(rig: Rig, use: Use, setting: Setting, workloads: Sequence[Workload]) -> list[float] | str:
    """Its microseconds on each workload, or why it is rejected. A fault on one rejects it for all."""
    try:
        # Outside `_running`, so that their answers owe nothing to the setting.
        samples = [_sample(workload, rig.device) for workload in workloads]
        with _running(use, setting):
            fault = next(filter(None, (sample.fault(rig.runs) for sample in samples)), None)
            if fault is None:
                return [rig.timer(sample.calls, rig.device) for sample in samples]
    except Exception as error:  # Triton and the driver raise types of their own
        fault = f"{type(error).__name__}: {error}"
    _sample.cache_clear()  # it may have written anywhere
    return fault


@torch.inference_mode()
def time_in_turns(rig: Rig, use: Use, settings: Sequence[Setting], workload: Workload) -> list[float]:
    """In the order A B B A, which cancels drift in the clocks."""
    sample, totals = _sample(workload, rig.device), dict.fromkeys(settings, 0.0)
    for setting in (*settings, *reversed(settings)):
        with _running(use, setting):
            totals[setting] += rig.timer(sample.calls, rig.device)
    return [total / 2 for total in totals.values()]


class _Sample:
    """A workload's tensors and its right answer."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        x = Inputs.draw(workload, device, rotate=device.type == "cuda")
        self._workload, self._answer, self._call = workload, answer_of(x), TRITON.prepare(x)
        self.calls = sweep_calls(x, self._call)
        self._slots = x.rotation[0].flatten() if workload.is_step else torch.arange(workload.rows, device=device)
        self._pools = {"state": x.state} | ({} if x.history is None else {"history": x.history})
        self._initial = self._written()

    def fault(self, runs: int) -> str | None:
        workload = self._workload
        self.calls[0]()[0].fill_(math.nan)
        self._restore()
        out_error, state_error = self._answer.errors(TRITON, self._call)
        out_limit = _FP32_TOLERANCE if workload.dtype == "float32" else workload.tolerance
        if not (out_error <= out_limit and state_error <= (_FP32_TOLERANCE if workload.is_step else out_limit)):
            return f"wrong on {workload.name}: output error {out_error:.1e}, state error {state_error:.1e}"
        try:
            require_repeatable(self._results(), self._results, runs)
        except Mismatch as mismatch:
            return f"unrepeatable on {workload.name}: {mismatch}"
        return None

    def _results(self) -> dict[str, Tensor]:
        self._restore()
        return {"output": self.calls[0]()[0].clone()} | self._written()

    def _written(self) -> dict[str, Tensor]:
        return {name: pool[self._slots] for name, pool in self._pools.items()}

    def _restore(self) -> None:
        for name, pool in self._pools.items():
            pool[self._slots] = self._initial[name]


_sample = functools.lru_cache(len(WORK_CLASSES))(_Sample)


@contextlib.contextmanager
def _running(use: Use, setting: Setting) -> Iterator[None]:
    with planning_afresh(), forcing(use, setting):
        yield
