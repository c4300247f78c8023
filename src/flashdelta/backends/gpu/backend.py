"""A back end that runs a call as a program of kernel launches."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Literal, get_args

from ...spec.operands import Operands
from ...spec.problem import Problem, Sizer
from ..device import Device
from ..interface import Backend
from .exact_keys import with_exact_keys
from .program import Program
from .routes import routed
from .runner import Programs
from .sizes import every_size, most_workspace
from .views import Views

# What a call may add to the recurrence, in the same launch or in one of its own.
Part = Literal["conv", "norm", "snapshots"]
PARTS: frozenset[Part] = frozenset(get_args(Part))


class GpuBackend(Backend):
    has_kernels = True

    @abstractmethod
    def fuses(self, views: Views) -> frozenset[Part]:
        """The parts that its core kernel can do itself."""

    def prefers_apart(self, views: Views, device: Device) -> frozenset[Part]:
        """The parts of this call that are faster in kernels of their own."""
        return frozenset()

    @abstractmethod
    def add_call(self, program: Program, views: Views, device: Device) -> None:
        """Add the launches for the rows of one route."""

    def prefers_step(self, views: Views, device: Device) -> bool:
        """Whether its step should take the one-token rows of this prefill."""
        return True

    def program(self, views: Views, device: Device) -> Program:
        """The launches of one call. Nothing is compiled yet."""
        program = Program()
        for part in routed(program, views, prefers_step=self.prefers_step(views, device)):
            with program.reusing_scratch():
                self.add_call(program, with_exact_keys(program, part), device)
        return program

    def unfused_parts(self, views: Views, device: Device) -> frozenset[Part]:
        """The parts of this call that get kernels of their own, because they cannot, may not or should not be fused."""
        options, fusable, apart = views.problem.options, self.fuses(views), self.prefers_apart(views, device)
        parts: dict[Part, tuple[str, bool | None]] = {
            "conv": ("conv_weight", options.fuse_conv),
            "norm": ("norm_weight", options.fuse_norm),
            "snapshots": ("snapshots", options.fuse_snapshots),
        }
        return frozenset(
            part
            for part, (operand, switch) in parts.items()
            if views.pointer[operand] and not (part in fusable and (part not in apart if switch is None else switch))
        )

    def build(self, x: Operands, problem: Problem, device: Device) -> Sizer:
        return Programs(self.program, x, problem, device)

    def sizes_to_warm(self, problem: Problem, device: Device) -> Iterable[Problem]:
        return every_size(problem, device)

    def workspace_size(self, x: Operands, problem: Problem, device: Device, *, max_tokens: int, max_rows: int) -> int:
        return most_workspace(self.program, x, problem, device, max_tokens=max_tokens, max_rows=max_rows)
