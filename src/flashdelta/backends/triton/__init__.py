"""The portable GPU back end."""

from ...call import Operands, Problem, Runner
from ...device import Device
from .decode import decode_program
from .prefill import prefill_program
from .views import with_loadable_views


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    program = prefill_program if problem.options.phase == "prefill" else decode_program
    return with_loadable_views(x, problem, lambda views: program(views, device).load(x.q.device))
