"""Runs one case: every contender is checked, and those that pass are timed together."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Sequence

import torch

from ..dispatch import BackendError
from .cases import Case
from .check import Check
from .contenders import Call, Contender, Unsupported
from .inputs import Inputs
from .results import Row
from .timer import Sweep, interleave

_PREFILLS_PER_SWEEP = {"cuda": 5, "cpu": 1}


@torch.inference_mode()
def measure(
    case: Case, contenders: Sequence[Contender], device: torch.device, *, copy_rate: float, seconds: float, stages: bool
) -> list[Row]:
    """One row per contender. `copy_rate` is in bytes per microsecond; with no `seconds`, nothing is timed."""
    floor_us = case.floor_bytes / copy_rate
    rows = [Row(case.kind, case.rule, case.name, contender.name, contender.ours, floor_us) for contender in contenders]
    with _recording_failure(*rows):
        x = Inputs.draw(case, device)
        check = Check(x)
        passed: list[tuple[Row, Sweep]] = []
        for row, contender in zip(rows, contenders, strict=True):
            with _recording_failure(row):
                call = _checked_call(contender, x, check, row)
                if row.status == "ok" and case.kind != "accuracy" and seconds:
                    steps = [functools.partial(call, slots) for slots in x.rotation]
                    passed.append((row, Sweep(steps or [call] * _PREFILLS_PER_SWEEP[device.type], device)))

        for row, sweep in passed:
            if allocation := sweep.allocation():
                row.peak_mb, row.scratch_mb = (size / 1e6 for size in allocation)
        timings = interleave([sweep for _, sweep in passed], seconds)
        for (row, sweep), timing in zip(passed, timings, strict=True):
            row.eager_us, row.host_us, row.graph_us = timing
            if stages:
                row.stages = sweep.stages()
    return rows


def _checked_call(contender: Contender, x: Inputs, check: Check, row: Row) -> Call:
    start = time.perf_counter()
    call = contender.prepare(x)
    errors = check.errors(call)
    row.first_call_s = time.perf_counter() - start
    row.out_error, row.state_error = (error if math.isfinite(error) else None for error in errors)
    if not all(error <= x.case.tolerance for error in errors):
        row.status = "wrong"
        row.note = f"output error {errors[0]:.1e} and state error {errors[1]:.1e}; the limit is {x.case.tolerance:.0e}"
    return call


@contextlib.contextmanager
def _recording_failure(*rows: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # another library can raise anything, and the run must outlive it
        refused = isinstance(error, Unsupported | BackendError)
        for row in rows:
            if row.status == "ok":
                row.status = "unsupported" if refused else "failed"
                row.note = str(error) if refused else f"{type(error).__name__}: {error}"[:1000]
                row.eager_us = row.host_us = row.graph_us = None
