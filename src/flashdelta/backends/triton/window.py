"""Runs a long prefill a window of chunks at a time, so that all its windows can share one scratch buffer.

At most one row crosses the end of a window. Its state goes on to the next one in fp32, through a *relay*.
"""

import triton
import triton.language as tl

from ..gpu.counts import cdiv
from ..gpu.program import Program
from ..gpu.views import Views
from .jobs import EMPTY, RELAY, load_job, new_jobs, store_job
from .launch import Launch, follow_previous_kernel
from .schedule import Schedule

_BLOCK = tl.constexpr(128)


def add_window(
    program: Program, views: Views, whole: Schedule, first: int, count: int, *, chunk: int, lanes: int
) -> Schedule:
    """The part of a schedule without lanes that lies in `count` chunks from `first`, which it numbers from 0."""
    jobs, second_pass = new_jobs(program, views.problem, lanes)
    launch = Launch(
        window_kernel,
        grid=(cdiv(jobs.count + 1, _BLOCK.value), 1),
        pointers=(whole.jobs.table, jobs.table, second_pass.table),
        arguments=(whole.jobs.count, jobs.count, second_pass.count, first, first + count, chunk),
        warps=4,
    )
    program.steps.append(launch)
    listed = program.part(whole.chunks, 2 * first, 2)
    return Schedule(jobs, second_pass, listed, count, whole.snapshot_slots, True, first)


@triton.jit
def window_kernel(
    whole: tl.tensor,
    jobs: tl.tensor,
    second_pass: tl.tensor,
    whole_count: tl.tensor,
    count: tl.tensor,
    second_count: tl.tensor,
    window_start: tl.tensor,
    window_end: tl.tensor,
    chunk: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    kind, start, length, head, source, target, _, first_chunk, origin = load_job(whole, tl.minimum(index, whole_count))
    chunks = tl.maximum(tl.cdiv(length, chunk), 1)  # an empty row still passes its state on
    begin = tl.minimum(tl.maximum(window_start - first_chunk, 0), chunks)
    end = tl.minimum(tl.maximum(window_end - first_chunk, 0), chunks)
    job = (
        tl.where(begin < end, kind, EMPTY),
        start + begin * chunk,
        tl.maximum(tl.minimum(length, end * chunk) - begin * chunk, 0),
        head,
        tl.where(begin > 0, RELAY, source),
        tl.where(end < chunks, RELAY, target),
        0,
        first_chunk + begin - window_start,
        origin,
    )
    store_job(jobs, index, job, index <= count)
    store_job(second_pass, index, (EMPTY, 0, 0, 0, 0, 0, 0, 0, 0), index <= second_count)
