"""A call's tile sizes and launch settings. `tiling` holds the rules and tables behind them."""

import math
from dataclasses import dataclass

import torch

from ..device import Device
from ..gpu.views import Views
from .tiling.rule import (
    Extras,
    checkpointing_scan,
    chunk_length,
    is_tight_scan,
    needs_spill_guard,
    resident_scans,
    ruled_setting,
    scan_with_fp32_writes,
)
from .tiling.setting import Kernel, Use
from .tiling.table import setting_in_force, tuned_setting

_SHORTEST_CHUNK = 16


@dataclass(frozen=True, slots=True)
class ChunkTiles:
    """One prefill kernel's. Each kernel is specialised on its own alone."""

    chunk: int
    size: int  # key channels that prepare handles at a time, or state rows in one scan program
    warps: int
    stages: int
    avoid_spills: bool = False  # a scan recomputes what its loops would otherwise hold in registers


@dataclass(frozen=True, slots=True)
class PrefillTiles:
    chunk: int
    prepare: ChunkTiles
    scan: ChunkTiles
    resident_scans: int  # scan programs that one multiprocessor runs at full speed
    saves_inside: bool  # a checkpoint may fall inside a chunk


@dataclass(frozen=True, slots=True)
class StepTiles:
    values: int  # state rows that one program holds at a time
    warps: int
    avoid_spills: bool


def prefill_tiles(views: Views, device: Device) -> PrefillTiles:
    problem, uses = views.problem, (_use(views, "prepare"), _use(views, "scan"))
    # Checkpoints and batch invariance take a scan that is not tuned. The rule's prefill ignores the work.
    choose = ruled_setting if problem.any_state_is_stored else setting_in_force
    prepare, scan = (choose(use, problem.rows * problem.value_heads, device) for use in uses)
    if views.dtype("w") == torch.float32:
        scan = scan_with_fp32_writes(uses[1], scan)
    if problem.snapshots:
        scan = checkpointing_scan(uses[1], scan, device, dithers=views.dtype("snapshots") != torch.float32)
    chunk, every = chunk_length(uses[1], device), problem.options.snapshot_every
    if is_on_grid := every > 0 and every % _SHORTEST_CHUNK == 0:
        chunk = math.gcd(chunk, every)
    is_tight = is_tight_scan(uses[1], device, checkpoints=problem.snapshots > 0)
    tiles = ChunkTiles(chunk, *prepare), ChunkTiles(chunk, *scan, is_tight)
    return PrefillTiles(chunk, *tiles, resident_scans(scan, device), problem.snapshots > 0 and not is_on_grid)


def step_tiles(views: Views, device: Device, *, whole_head: bool) -> StepTiles:
    has_journal, has_tree, has_conv = (p is not None for p in views.pointers("record_keys parents history"))
    has_conv |= views.pointer["conv_weight"] is not None
    is_one_token = views.problem.row_tokens == 1
    kernel: Kernel
    if is_one_token and not has_journal:
        kernel = "layer-decode" if whole_head else "decode"
    else:
        kernel = "layer-verify" if whole_head else "verify"
    use, work = _use(views, kernel), views.problem.rows * views.problem.value_heads
    tuned = None if has_journal or has_tree else tuned_setting(use, work, device)
    setting = tuned or ruled_setting(use, work, device, Extras(has_conv, has_tree, has_journal and not is_one_token))
    return StepTiles(setting.tile, setting.warps, whole_head and needs_spill_guard(device))


def _use(views: Views, kernel: Kernel) -> Use:
    problem, dtype = views.problem, str(views.dtype("q")).removeprefix("torch.")
    return Use(problem.rule, kernel, problem.key_dim, problem.value_dim, dtype, "kv" if views.key_major else "vk")
