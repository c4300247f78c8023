"""The GPU kernels as they last passed the tests on a card, which is what automatic dispatch runs.

Their successors, in `backends/triton` and `backends/sm90`, run only when forced. Do not edit these: a test holds their
compiled code to what was proved. Once the successors pass on a card, delete this package, as CONTRIBUTING.md says.
"""

import importlib

from ...spec.operands import Operands
from ...spec.problem import Problem, Runner, replace
from ..device import Device
from ..gpu.backend import GpuBackend
from ..gpu.program import Program
from ..gpu.views import Views
from ..sm90 import Sm90Backend
from ..triton import TritonBackend


class _Proved(GpuBackend):
    def program(self, views: Views, device: Device) -> Program:
        return importlib.import_module(f".{self.name}", __package__).program(views, device)

    def build(self, x: Operands, problem: Problem, device: Device) -> Runner:
        is_commit = problem.options.phase == "verify" and problem.row_tokens == 0
        if not is_commit or x.accepted is not None or x.slots is None or x.marks is None or not len(x.marks):
            return super().build(x, problem, device)
        run = super().build(_without_drafts(x), problem, device)
        return lambda x: run(_without_drafts(x))


class _ProvedSm90(_Proved, Sm90Backend):
    pass


class _ProvedTriton(_Proved, TritonBackend):
    pass


PROVED: dict[str, GpuBackend] = {backend.name: backend for backend in (_ProvedSm90(), _ProvedTriton())}


def _without_drafts(x: Operands) -> Operands:
    """A commit that skips the slots with drafts pending, which these kernels would drop."""
    assert x.slots is not None and x.marks is not None
    inside = x.slots.clamp(0, len(x.marks) - 1)
    return replace(x, slots=x.slots.masked_fill((inside == x.slots) & (x.marks[inside, 0, 0] < 0), -1))
