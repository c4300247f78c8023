"""The fused prefill for Hopper. It shares its schedule and its split with the Triton back end."""

import functools

from ...call import Operands, Problem, Runner
from ...device import Device
from ..triton.launch import Program
from ..triton.schedule import add_schedule
from ..triton.split import add_passes, usable_lanes
from ..triton.views import Views, with_loadable_views
from .kernel import FusedLaunch, chunk_length


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    return with_loadable_views(x, problem, lambda views: prefill_program(views, device).load(x.q.device))


def prefill_program(views: Views, device: Device) -> Program:
    program, chunk = Program(), chunk_length(views.problem)
    lanes = usable_lanes(views, device.multiprocessors // views.problem.value_heads)
    schedule = add_schedule(program, views, device, chunk=chunk, lanes=lanes, list_chunks=False)
    if views.problem.rows:
        run_jobs = functools.partial(FusedLaunch, views, device, schedule.snapshot_slots)
        add_passes(program, views, device, schedule, chunk=chunk, lanes=lanes, run_jobs=run_jobs)
    return program
