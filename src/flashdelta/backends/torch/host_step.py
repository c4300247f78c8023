"""A decode step on the host whose states are one view: row n has slot n, and one token.

Each pass over the states evicts the interpreter from the cache, so `HostSchedule`'s loops would add a tenth to it.
"""

from dataclasses import dataclass

from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from . import conv
from .host_groups import depend_on_values, groups_of
from .recurrent import terms_of
from .stores import swap_layout
from .tokens import Inputs, activate, finish, with_two_token_axes


def is_one_view(x: Operands, problem: Problem, *, window: int) -> bool:
    if problem.row_tokens != 1 or not problem.rows or x.source is None or depend_on_values(x, problem):
        return False
    return [group.block for group in groups_of(x, problem, step=1, window=window)] == [problem.rows]


@dataclass(frozen=True, slots=True)
class HostStep:
    problem: Problem

    def run(self, x: Operands) -> None:
        problem = self.problem
        inputs = Inputs.of(x, problem)
        if x.history is not None:
            window = x.history[: problem.rows, :, : problem.conv_width - 1].mT
            inputs, trail = conv.convolve_chain(window.float(), inputs, x)
            window.copy_(trail[:, 1:])
        states = self._view(x.target)
        origin = None if x.source is None or x.source is x.target else self._view(x.source)
        result, _ = terms_of(activate(inputs, x, problem)).apply(states, origin)
        out = with_two_token_axes(x.out, problem)
        finish(result.view(problem.rows, 1, problem.value_heads, -1), inputs, x, problem, out)

    def _view(self, states: Tensor) -> Tensor:
        """`[rows * HV, K, V]`."""
        rows = self.problem.rows
        return swap_layout((states if states.size(0) == rows else states[:rows]).flatten(0, 1), self.problem)
