"""The portable GPU back end."""

from ...call import Operands, Problem, Runner
from ...device import Device
from .chain import chain_kernel
from .decode import decode_kernel, decode_program
from .launch import settle_cache_keys
from .prefill import prefill_program
from .prepare import prepare_kernel
from .scan import scan_kernel
from .schedule import schedule_kernel
from .split import split_kernel
from .views import with_loadable_views

settle_cache_keys(schedule_kernel, split_kernel, prepare_kernel, scan_kernel, chain_kernel, decode_kernel)


def build(x: Operands, problem: Problem, device: Device) -> Runner:
    program = prefill_program if problem.options.phase == "prefill" else decode_program
    return with_loadable_views(x, problem, lambda views: program(views, device).load(x.q.device))
