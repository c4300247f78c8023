"""The launches of a Triton prefill: schedule, prepare and scan."""

import functools
import math
from typing import NamedTuple

import torch

from ..device import Device
from ..gpu.counts import cdiv, least
from ..gpu.launch import MAILBOX, Pointer
from ..gpu.program import Program
from ..gpu.views import Views
from .jobs import Jobs, carry_shape
from .launch import Launch
from .prepare import prepare_kernel
from .scan import scan_kernel
from .schedule import Schedule, add_schedule
from .split import add_passes, usable_lanes
from .tiles import PrefillTiles, prefill_tiles
from .variant import Variant
from .window import add_window

PREPARED_LIMIT = 2**30  # bytes
_SCANNED = "q k v w out source target snapshots g beta"

_Relays = tuple[Pointer | None, Pointer | None]  # from the window before, and to the one after


class _Prefill(NamedTuple):
    views: Views
    device: Device
    variant: Variant
    tiles: PrefillTiles


def add_prefill(program: Program, views: Views, device: Device) -> None:
    problem, tiles = views.problem, prefill_tiles(views, device)
    call, chunk = _Prefill(views, device, Variant.of(views, device), tiles), tiles.chunk
    scans_per_lane = problem.value_heads * cdiv(problem.value_dim, tiles.scan.size)
    offered = tiles.resident_scans * device.multiprocessors // scans_per_lane
    window = _window_chunks(call)

    if problem.tokens // chunk + problem.rows <= window or problem.rows == 0:
        lanes = usable_lanes(problem, offered, problem.tokens)
        schedule = add_schedule(program, views, device, chunk=chunk, lanes=lanes)
        if problem.rows:
            _add_chunks(program, call, schedule, lanes, (None, None))
        return

    whole = add_schedule(program, views, device, chunk=chunk, lanes=0)
    # One row may still be reading its relay while another writes the next.
    before, after = (program.scratch(torch.float32, math.prod(carry_shape(problem))) for _ in range(2))
    for number in range(cdiv(whole.chunk_count, window)):
        first = number * window
        count = least(window, whole.chunk_count - first)
        lanes = usable_lanes(problem, offered, count * chunk)
        with program.reusing_scratch():
            schedule = add_window(program, views, whole, first, count, chunk=chunk, lanes=lanes)
            _add_chunks(program, call, schedule, lanes, (before, after))
        before, after = after, before


def _record(call: _Prefill) -> list[tuple[torch.dtype, int]]:
    """The tiles, mixers and weights that are prepared for one chunk of one head, as `record_addresses` finds them."""
    variant, chunk = call.variant, call.tiles.chunk
    dtype = torch.float32 if variant.wide else torch.bfloat16
    return [
        (dtype, 3 * chunk * variant.keys if variant.channel_decay else 0),
        (dtype, (2 if variant.wide else 3) * chunk * chunk),
        (torch.float32, 3 * chunk + (variant.keys if variant.channel_decay else 4)),
    ]


def _window_chunks(call: _Prefill) -> int:
    record_bytes = sum(dtype.itemsize * size for dtype, size in _record(call))
    return max(1, PREPARED_LIMIT // (call.views.problem.value_heads * record_bytes))


def _add_chunks(program: Program, call: _Prefill, schedule: Schedule, lanes: int, relays: _Relays) -> None:
    """Prepare a schedule's chunks, and scan them."""
    views, device, variant, tiles = call
    problem, heads = views.problem, views.problem.value_heads
    records = schedule.chunk_count * heads
    prepared = [program.scratch(dtype, records, size) for dtype, size in _record(call)]
    has_stepwise = variant.may_reflect or tiles.saves_inside
    stepwise = program.scratch(torch.int32, heads, schedule.chunk_count) if has_stepwise else None
    tables = schedule.chunks, schedule.snapshot_slots if tiles.saves_inside else None
    prepare = Launch(
        prepare_kernel,
        grid=(records, 1),
        pointers=(*views.pointers("q k g beta A_log dt_bias"), *tables, *prepared, stepwise, MAILBOX),
        arguments=(
            *views.strides_of("q k g beta"),
            *(heads, heads // problem.key_heads, problem.scale, float(problem.options.lower_bound or 0)),
            *(schedule.first_chunk, problem.options.tolerated, variant, tiles.prepare),
        ),
        warps=tiles.prepare.warps,
        stages=tiles.prepare.stages,
    )
    program.steps.append(prepare)
    # A transition matrix has K rows where a state has V.
    value_tiles = cdiv(max(problem.value_dim, problem.key_dim if lanes else 0), tiles.scan.size)
    scan = functools.partial(_scan_launch, call, schedule, (*relays, *prepared, stepwise), value_tiles)
    add_passes(program, views, device, schedule, chunk=tiles.chunk, lanes=lanes, run_jobs=scan)


def _scan_launch(
    call: _Prefill,
    schedule: Schedule,
    scratch: tuple[Pointer | None, ...],
    value_tiles: int,
    jobs: Jobs,
    carries: Pointer,
) -> Launch:
    views, _, variant, tiles = call
    problem, heads, scanned = views.problem, views.problem.value_heads, f"{_SCANNED} {views.unrounded_keys}"
    return Launch(
        scan_kernel,
        grid=(jobs.count * value_tiles, 1),
        pointers=(*views.pointers(f"{scanned} A_log dt_bias"), jobs.table, carries, schedule.snapshot_slots, *scratch),
        arguments=(
            *views.strides_of(scanned),
            *(heads, heads // problem.key_heads, value_tiles, schedule.chunk_count),
            *(problem.scale, float(problem.options.lower_bound or 0), variant, tiles.scan, problem.any_state_is_stored),
        ),
        warps=tiles.scan.warps,
        stages=tiles.scan.stages,
        overlap=False,
        avoid_spills=tiles.scan.avoid_spills,
    )
