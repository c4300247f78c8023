"""The host side of `csrc/prefill.cu`. It shares its schedule and its split with the Triton back end."""

import functools
import struct
from pathlib import Path

from ....spec.problem import Problem
from ...device import Device
from ...gpu.launch import Pointer
from ...gpu.program import Program
from ...gpu.views import Views
from ...sm90.driver import Launch, TensorShape
from ...triton.jobs import Jobs
from ..triton.schedule import add_schedule
from ..triton.split import add_passes, usable_lanes
from . import variant

_THREADS = 512
_SHARED_BYTES = 227 * 1024
_MAPPED = ("q", "k", "v", "g", "beta", "w", "out")
_UNMAPPED_BY_RULE = {"gdn": ("g", "beta"), "kda": ("beta",), "gdn2": ()}


def add_prefill(program: Program, views: Views, device: Device) -> None:
    problem, chunk = views.problem, _chunk_length(views.problem)
    lanes = usable_lanes(problem, device.multiprocessors // problem.value_heads, problem.tokens)
    schedule = add_schedule(program, views, device, chunk=chunk, lanes=lanes, list_chunks=False)
    if problem.rows:
        run_jobs = functools.partial(_launch, views, device, schedule.snapshot_slots)
        add_passes(program, views, device, schedule, chunk=chunk, lanes=lanes, run_jobs=run_jobs)


def _chunk_length(problem: Problem) -> int:
    """Longer chunks halve the scan's fixed costs, but per-channel decay would need more anchors and shared memory."""
    return problem.longest_chunk(32 if problem.rule == "gdn" else 16)


def _launch(views: Views, device: Device, snapshot_slots: Pointer | None, jobs: Jobs, carries: Pointer) -> Launch:
    """One pass over a table of jobs. The parameters follow `csrc/prefill/params.cuh`."""
    problem = views.problem
    constants = struct.pack(
        "12q4i",
        *(
            stride
            for strides in views.strides_of("g beta out source target snapshots")
            for stride in strides.values[:2]
        ),
        *(jobs.count, problem.value_heads, problem.value_heads // problem.key_heads, problem.any_state_is_stored),
    )
    return Launch(
        str(Path(__file__).with_name("shim") / "prefill.cu"),
        variant.macros(views, {}, {"CHUNK": _chunk_length(problem), "KEY_MAJOR": views.key_major}),
        grid=(min(jobs.count, device.multiprocessors), 1, 1),
        threads=_THREADS,
        pointers=[
            *views.pointers("g beta A_log dt_bias out source target snapshots"),
            jobs.table,
            carries,
            snapshot_slots,
        ],
        constants=constants + variant.scalars(problem),
        maps=[_tensor_map(views, name) for name in _MAPPED],
        shared_bytes=_SHARED_BYTES,
    )


def _tensor_map(views: Views, name: str) -> tuple[Pointer, TensorShape] | None:
    problem, pointer = views.problem, views.pointer[name]
    if pointer is None or name in _UNMAPPED_BY_RULE[problem.rule] or not problem.tokens:
        return None
    sizes = problem.tokens, problem.key_heads if name in ("q", "k") else problem.value_heads, problem.key_dim
    return pointer, TensorShape(sizes, views.strides[name].values, pointer.dtype.itemsize, _chunk_length(problem))
