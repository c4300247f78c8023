"""The launches of a Triton prefill: schedule, prepare and scan."""

import torch
import triton

from ...device import Device
from .jobs import Jobs
from .launch import Launch, Pointer
from .prepare import prepare_kernel
from .program import Program
from .scan import scan_kernel
from .schedule import add_schedule
from .split import add_passes, usable_lanes
from .tiles import prefill_tiles
from .variant import Variant
from .views import Views


def add_prefill(program: Program, views: Views, device: Device) -> None:
    problem, variant, tiles = views.problem, Variant.of(views, device), prefill_tiles(views, device)
    heads, group, chunk = problem.value_heads, problem.value_heads // problem.key_heads, tiles.chunk
    scans_per_lane = heads * triton.cdiv(problem.value_dim, tiles.values)
    lanes = usable_lanes(views, tiles.resident_scans * device.multiprocessors // scans_per_lane)
    schedule = add_schedule(program, views, device, chunk=chunk, lanes=lanes, list_chunks=True)
    if problem.rows == 0:
        return

    records, dtype = schedule.chunk_count * heads, torch.float32 if variant.wide else torch.bfloat16
    prepared = (
        program.scratch(dtype, records * variant.channel_decay, 3, chunk, variant.keys),
        program.scratch(dtype, records, 2 if variant.wide else 3, chunk, chunk),
        program.scratch(torch.float32, records, 3 * chunk + (variant.keys if variant.channel_decay else 4)),
    )
    prepare = Launch(
        prepare_kernel,
        grid=(records, 1),
        pointers=(*views.pointers("q k g beta A_log dt_bias"), schedule.chunks, *prepared),
        arguments=(
            *views.strides_of("q k g beta"),
            *(heads, group, problem.scale, float(problem.options.lower_bound or 0)),
            *(variant, tiles),
        ),
        warps=tiles.prepare_warps,
        stages=tiles.prepare_stages,
    )
    program.steps.append(prepare)

    def scan(jobs: Jobs, carries: Pointer) -> Launch:
        # A transition matrix has K rows where a state has V.
        value_tiles = triton.cdiv(max(problem.value_dim, problem.key_dim if lanes else 0), tiles.values)
        return Launch(
            scan_kernel,
            grid=(jobs.count * value_tiles, 1),
            pointers=(
                *views.pointers("q k v w out source target snapshots"),
                *(schedule.snapshot_slots, jobs.table, carries, *prepared),
            ),
            arguments=(
                *views.strides_of("q k v w out source target snapshots"),
                *(heads, group, value_tiles, variant, tiles, problem.any_state_is_stored),
            ),
            warps=tiles.scan_warps,
            stages=tiles.scan_stages,
            overlap=False,
        )

    add_passes(program, views, device, schedule, chunk=chunk, lanes=lanes, run_jobs=scan)
