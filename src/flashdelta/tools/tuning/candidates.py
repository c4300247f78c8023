"""The settings worth trying, and which of them compile and fit. None of this needs the card."""

import dataclasses

import torch

from ...backends.device import Device
from ...backends.triton.tiling.setting import Setting, Use, allowed_settings
from ...backends.triton.tiling.table import forcing, setting_in_force
from ..bench.inputs import Inputs
from ..bench.measure import sweep_calls
from ..inspection.calls import launches, received
from ..inspection.usage import Usage
from .samples import TRITON, sample_workloads


def candidates(use: Use, card: Device) -> list[Setting]:
    """Those in force come first."""
    plausible = [setting for setting in allowed_settings(use, card) if _is_plausible(use, setting, card)]
    return list(dict.fromkeys([*_in_force(use, card), *plausible]))


def compile_candidate(use: Use, setting: Setting, card: Device) -> list[str]:
    """Fill Triton's cache, and return what keeps the setting from running. This runs in `compilers`."""
    x = small_inputs(use)
    usages, faults = _compile(use, setting, card, x)
    if not faults and any(2 * usage.shared_bytes > card.shared_memory for usage in usages):
        # A table also serves calls with fp32 gates, whose pipelined loads take more room.
        wide = dataclasses.replace(x, g=x.g.float(), beta=x.beta.float(), w=None if x.w is None else x.w.float())
        faults = [f"with fp32 gates, {fault}" for fault in _compile(use, setting, card, wide)[1]]
    return faults


def small_inputs(use: Use) -> Inputs:
    """They need the same binaries as the samples do, because no tuned kernel is built for a count of rows or heads."""
    workload = dataclasses.replace(sample_workloads(use)[0], key_heads=2, value_heads=2)
    return Inputs.draw(workload, torch.device("cpu"), rotate=False)


def _compile(use: Use, setting: Setting, card: Device, x: Inputs) -> tuple[list[Usage], list[str]]:
    from ..inspection.compiler import compile_steps, kernel_name

    with forcing(use, setting):
        steps = launches(*received(sweep_calls(x, TRITON.prepare(x))[0]), "triton", card)
    if use.is_prefill and setting != _in_force(use, card)[0]:  # the other kernels are the same for every candidate
        steps = [step for step in steps if kernel_name(step) == use.kernel]
    return compile_steps(steps, card)


def _in_force(use: Use, card: Device) -> list[Setting]:
    return [setting_in_force(use, workload.rows * workload.value_heads, card) for workload in sample_workloads(use)]


def _is_plausible(use: Use, setting: Setting, card: Device) -> bool:
    """With fewer rows a warp would idle, and with more it would spill."""
    rows = setting.tile / setting.warps
    if use.kernel == "prepare":
        return setting.tile <= 64 and setting.warps <= 2 and setting.stages <= 3
    return 8 <= rows <= 16 if use.kernel == "scan" else card.wave_size / 8 <= rows <= card.wave_size
