"""CUDA kernels for Hopper: a fused prefill and a fused step."""

from ...call import Operands, Problem, Runner
from ...device import Device
from ..triton.program import Program
from ..triton.unfused import surround
from ..triton.views import Views, with_loadable_views
from .prefill import add_prefill
from .step import add_step


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    program = prefill_program if problem.options.phase == "prefill" else step_program
    return with_loadable_views(x, problem, lambda views: program(views, device).load(x.q.device))


def prefill_program(views: Views, device: Device) -> Program:
    return surround(add_prefill, views, device)


def step_program(views: Views, device: Device) -> Program:
    return surround(add_step, views, device)
