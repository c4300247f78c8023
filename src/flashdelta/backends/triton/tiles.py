"""Tile sizes and launch settings: pure functions of the shape and the device, chosen by measurement."""

from dataclasses import dataclass

import torch

from ...device import Device
from .variant import padded
from .views import Views


@dataclass(frozen=True, slots=True)
class PrefillTiles:
    chunk: int
    channels: int  # key channels that prepare handles at a time
    prepare_warps: int
    prepare_stages: int
    values: int  # state rows in one scan program
    scan_warps: int
    scan_stages: int
    resident_scans: int  # scan programs that one multiprocessor runs at full speed


@dataclass(frozen=True, slots=True)
class StepTiles:
    values: int  # state rows that one program holds at a time
    warps: int


def prefill_tiles(views: Views, device: Device) -> PrefillTiles:
    problem = views.problem
    keys, values, chunk = padded(problem.key_dim), padded(problem.value_dim), problem.longest_chunk(32)
    if views.dtype("q") == torch.float32:
        return PrefillTiles(16, 16, 1, 1, min(values, 32), 4, 1, 2)
    if keys > 128:
        if not device.has_ample_shared_memory:
            return PrefillTiles(16, 32, 1, 2, min(values, 32), 4, 1, 2)
        return PrefillTiles(chunk, 32, 2, 2, min(values, 128), 8, 2, 1)
    prepare = (min(keys, 64), 1, 1) if problem.rule == "gdn" else (16, 1, 3)
    if keys <= 64:
        return PrefillTiles(chunk, *prepare, 16, 1, 3, 8)
    stages = 4 if problem.rule == "gdn" and device.has_ample_shared_memory else 2
    return PrefillTiles(chunk, *prepare, min(values, 64), 4, stages, 2)


def step_tiles(views: Views, device: Device, *, whole_head: bool) -> StepTiles:
    problem = views.problem
    keys, values = padded(problem.key_dim), padded(problem.value_dim)
    rows = 64 if keys <= 128 else 32
    is_busy = problem.rows * problem.value_heads >= 8 * device.multiprocessors
    if device.interpreted:
        return StepTiles(min(values, rows), 4)
    if whole_head and problem.row_tokens == 1 and views.pointer["records"] is None:
        return StepTiles(min(values, 2 * rows), 4)
    if whole_head:
        return StepTiles(min(values, rows // 2), 1) if is_busy else StepTiles(min(values, rows), 4)
    if not views.key_major:
        return StepTiles(8, 1)
    is_small = problem.rows * problem.value_heads < device.multiprocessors
    return StepTiles(16, 1) if is_small and keys <= 128 else StepTiles(min(values, rows), 4)
