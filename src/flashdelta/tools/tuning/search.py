"""Tries a kernel's candidates, and picks one for each class of work."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...backends.device import Device
from ...backends.triton.tiling.setting import Setting, Use
from ...backends.triton.tiling.table import setting_in_force
from ..bench.workloads import Workload
from ..workers import WorkerError, Workers
from .trial import Rig, time_in_turns, try_setting

_FINALISTS = 2
_NOISE = 0.02  # a smaller gain does not displace the setting in force


class Finding(NamedTuple):
    """For one class of work. The times are of whole calls; `in_force_us` is `None` if that setting was rejected."""

    use: Use
    work: int
    in_force: Setting
    in_force_us: float | None
    best: Setting
    best_us: float

    @property
    def gap(self) -> float | None:
        return None if self.in_force_us is None else self.in_force_us / self.best_us - 1

    @property
    def chosen(self) -> Setting:
        return self.best if self.gap is None or self.gap > _NOISE else self.in_force


def search(
    workers: Workers,
    rig: Rig,
    use: Use,
    settings: Sequence[Setting],
    workloads: Sequence[Workload],
    reject: Callable[[Use, Setting, str], None],
) -> list[Finding]:
    """One finding for each workload, or none if every setting is rejected."""
    times: dict[Setting, list[float]] = {}
    for setting in settings:
        try:
            result = workers.call(try_setting, rig, use, setting, workloads)
        except WorkerError as error:
            result = str(error)
        if isinstance(result, str):
            reject(use, setting, result)
        else:
            times[setting] = result
    if not times:
        return []

    findings, card = [], Device.of(rig.device)
    for workload, column in zip(workloads, zip(*times.values(), strict=True), strict=True):
        work = workload.rows * workload.value_heads
        in_force, ranked = setting_in_force(use, work, card), sorted(zip(column, times, strict=True))
        # The least of many noisy times flatters its setting, so the leaders meet the one in force afresh.
        finalists = [setting for rank, (_, setting) in enumerate(ranked) if rank < _FINALISTS or setting == in_force]
        final = dict(zip(finalists, workers.call(time_in_turns, rig, use, finalists, workload), strict=True))
        best = min(final, key=final.__getitem__)
        findings.append(Finding(use, work, in_force, final.get(in_force), best, final[best]))
    return findings
