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
from ...spec.pool import Layout
from ..bench.answers import PrefillAnswer, StepAnswer
from ..bench.contenders import Call
from ..bench.inputs import Inputs
from ..bench.measure import sweep_calls
from ..bench.timer import Sweep
from ..bench.workloads import Workload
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
    """Its microseconds on each case, or why it is rejected. A fault on one case rejects it for all."""
    try:
        samples = [
            _sample(workload, use.layout, rig.device) for workload in workloads
        ]  # their answers owe nothing to the setting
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
    sample, totals = _sample(workload, use.layout, rig.device), dict.fromkeys(settings, 0.0)
    for setting in (*settings, *reversed(settings)):
        with _running(use, setting):
            totals[setting] += rig.timer(sample.calls, rig.device)
    return [total / 2 for total in totals.values()]


class _Sample:
    """A case's tensors and its right answer."""

    def __init__(self, workload: Workload, layout: Layout, device: torch.device) -> None:
        x = Inputs.draw(workload, device, rotate=device.type == "cuda", layout=layout)
        self._workload, self._check = workload, StepAnswer(x) if workload.is_step else PrefillAnswer(x)
        self._call = TRITON.prepare(x)
        self.calls = sweep_calls(x, self._call)
        self._slots = x.rotation[0].flatten() if workload.is_step else torch.arange(workload.rows, device=device)
        self._initial = [(pool, pool[self._slots]) for pool in (x.state, x.history) if pool is not None]

    def fault(self, runs: int) -> str | None:
        self.calls[0]()[0].fill_(math.nan)
        self._restore()
        out_error, state_error = self._check.errors(TRITON, self._call)
        out_limit = _FP32_TOLERANCE if self._workload.dtype == "float32" else self._workload.tolerance
        if not (out_error <= out_limit and state_error <= (_FP32_TOLERANCE if self._workload.is_step else out_limit)):
            return f"wrong on {self._workload.name}: output error {out_error:.1e}, state error {state_error:.1e}"
        first = self._results()
        if not all(all(map(torch.equal, self._results(), first)) for _ in range(runs - 1)):
            return f"unrepeatable on {self._workload.name}"
        return None

    def _results(self) -> list[Tensor]:
        self._restore()
        return [self.calls[0]()[0].clone(), *(pool[self._slots] for pool, _ in self._initial)]

    def _restore(self) -> None:
        for pool, initial in self._initial:
            pool[self._slots] = initial


_sample = functools.lru_cache(len(WORK_CLASSES))(_Sample)


@contextlib.contextmanager
def _running(use: Use, setting: Setting) -> Iterator[None]:
    with planning_afresh(), forcing(use, setting):
        yield
