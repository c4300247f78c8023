"""The fused prefill for Hopper. It shares its schedule and its chain with the Triton back end."""

from ...call import Operands, Problem, Runner
from ...device import Device
from ..triton.chain import chain_launch
from ..triton.launch import Program
from ..triton.schedule import add_schedule
from ..triton.views import Views, with_loadable_views
from .kernel import CHUNK, FusedLaunch


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    return with_loadable_views(x, problem, lambda views: prefill_program(views, device).load(x.q.device))


def prefill_program(views: Views, device: Device) -> Program:
    program = Program()
    lanes = device.multiprocessors // views.problem.value_heads
    schedule = add_schedule(program, views, device, chunk=CHUNK, lanes=lanes, list_chunks=False)
    first, *second = (FusedLaunch(views, device, work, schedule.carries) for work in schedule.passes)
    if views.problem.rows:
        program.steps.append(first)
    if second:
        program.steps += [chain_launch(views, device, schedule), *second]
    return program
