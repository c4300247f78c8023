"""The host side of `csrc/prefill.cu`. It shares its schedule and its split with the Triton back end."""

import functools

from ...spec.problem import Problem
from ..device import Device
from ..gpu.counts import least
from ..gpu.launch import Pointer
from ..gpu.program import Program
from ..gpu.views import Views
from ..triton.jobs import Jobs
from ..triton.schedule import add_schedule
from ..triton.split import add_passes, usable_lanes
from . import variant
from .driver import Launch, TensorShape
from .params import Struct

_THREADS = 512
_SHARED_BYTES = 227 * 1024
_MAPPED = ("q", "k", "v", "g", "beta", "w", "out")
_UNMAPPED_BY_RULE = {"gdn": ("g", "beta"), "kda": ("beta",), "gdn2": ()}


def add_prefill(program: Program, views: Views, device: Device) -> None:
    problem, chunk = views.problem, _chunk_length(views.problem)
    splits = usable_lanes(problem, device.multiprocessors // problem.value_heads, problem.tokens)
    schedule = add_schedule(program, views, device, chunk=chunk, lanes=splits, list_chunks=False)
    if problem.rows:
        run_jobs = functools.partial(_launch, views, device, schedule.snapshot_slots)
        add_passes(program, views, device, schedule, chunk=chunk, lanes=splits, run_jobs=run_jobs)


def _chunk_length(problem: Problem) -> int:
    """Longer chunks halve the scan's fixed costs, but per-channel decay would need more anchors and shared memory."""
    return problem.longest_chunk(32 if problem.rule == "gdn" else 16)


def _launch(views: Views, device: Device, chunk_slots: Pointer | None, jobs: Jobs, partial_states: Pointer) -> Launch:
    """One pass over a table of jobs."""
    problem, params = views.problem, _params(views, chunk_slots, jobs, partial_states)
    macros = variant.macros(
        params,
        _MAPPED,
        MAPS_FIELDS=" ".join(f"TensorMap {name};" for name in _MAPPED),
        CHUNK=_chunk_length(problem),
        KEY_MAJOR=views.key_major,
        MAY_REFLECT=problem.may_reflect,
        THREADS=_THREADS,
        SHARED_BYTES=_SHARED_BYTES,
    )
    return Launch(
        "prefill.cu",
        macros,
        grid=(least(jobs.count, device.multiprocessors), 1, 1),
        threads=_THREADS,
        params=params,
        maps=[_tensor_map(views, name) for name in _MAPPED],
        tokens=problem.tokens,
        shared_bytes=_SHARED_BYTES,
    )


def _params(views: Views, chunk_slots: Pointer | None, jobs: Jobs, partial_states: Pointer) -> Struct:
    """The kernel's `Params`."""
    problem, params = views.problem, Struct(views)
    params.add_operands("g beta A_log dt_bias out source target snapshots")
    params.add_pointer("Job", "jobs", jobs.table)
    params.add_pointer("f32", "partial_states", partial_states)
    params.add_pointer("const i32", "chunk_slots", chunk_slots)
    params.add_operands("q k")
    params.add_pointer("u64", "mailbox", views.pointer["mailbox"])

    params.add_strides("Strides", 2, "g beta out source target snapshots")
    params.add_numbers(
        "i32",
        job_count=jobs.count,
        heads=problem.value_heads,
        group=problem.value_heads // problem.key_heads,
        any_state_is_stored=problem.any_state_is_stored,
    )
    variant.add_scalars(params)
    params.add_strides("Strides", 2, "q k")
    params.add_numbers("i32", tolerated=problem.options.tolerated)
    return params


def _tensor_map(views: Views, name: str) -> tuple[Pointer, TensorShape] | None:
    problem, pointer = views.problem, views.pointer[name]
    if pointer is None or name in _UNMAPPED_BY_RULE[problem.rule] or not problem.tokens:
        return None
    sizes = problem.key_heads if name in ("q", "k") else problem.value_heads, problem.key_dim
    return pointer, TensorShape(*sizes, views.strides[name].values, pointer.dtype.itemsize, _chunk_length(problem))
