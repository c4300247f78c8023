"""A call's tile sizes and launch settings. `flashdelta.tiling` holds the rules and tables behind them."""

from dataclasses import dataclass

from ...device import Device
from ...tiling.rule import chunk_length, resident_scans, ruled_setting
from ...tiling.setting import Kernel, Setting, Use
from ...tiling.table import setting_in_force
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
    chunk = views.problem.longest_chunk(chunk_length(_use(views, "scan"), device))
    # Checkpoints and batch invariance take a scan that is not tuned, and the rule's prefill ignores the work.
    is_tuned = not views.problem.any_state_is_stored
    prepare, scan = _setting(views, device, "prepare", is_tuned), _setting(views, device, "scan", is_tuned)
    return PrefillTiles(chunk, *prepare, *scan, resident_scans(scan, device))


def step_tiles(views: Views, device: Device, *, whole_head: bool) -> StepTiles:
    has_journal, has_tree = (pointer is not None for pointer in views.pointers("records parents"))
    kernel: Kernel
    if views.problem.row_tokens == 1 and not has_journal:
        kernel = "layer-decode" if whole_head else "decode"
    else:
        kernel = "layer-verify" if whole_head else "verify"
    setting = _setting(views, device, kernel, is_tuned=not (has_journal or has_tree))
    return StepTiles(setting.tile, setting.warps)


def _setting(views: Views, device: Device, kernel: Kernel, is_tuned: bool) -> Setting:
    work = views.problem.rows * views.problem.value_heads
    return (setting_in_force if is_tuned else ruled_setting)(_use(views, kernel), work, device)


def _use(views: Views, kernel: Kernel) -> Use:
    problem, dtype = views.problem, str(views.dtype("q")).removeprefix("torch.")
    return Use(problem.rule, kernel, problem.key_dim, problem.value_dim, dtype, "kv" if views.key_major else "vk")
