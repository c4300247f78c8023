"""Folds a journal's settled tokens into its pool."""

from dataclasses import KW_ONLY, dataclass

import torch

from ...spec.operands import Operands
from ...spec.problem import Problem
from .carry import Carry
from .journal import Entries
from .rows import Rows
from .tokens import STATE_TOKENS


@dataclass(frozen=True, slots=True)
class Commit:
    """The attributes are those of `Drafts`."""

    problem: Problem
    _: KW_ONLY
    window: int
    on_host: bool

    def run(self, x: Operands) -> None:
        problem, on_host = self.problem, self.on_host
        every_row, size = Rows.of(x, problem), max(1, self.window // (problem.value_heads * STATE_TOKENS))
        for first in range(0, problem.rows, size):
            rows = every_row.take(slice(first, first + size))
            entries = Entries.of(x, problem, rows, on_host=on_host)
            carry = entries.fold(Carry.load(x, problem, rows, on_host=on_host))
            carry.write_back(x, problem, rows, entries.is_stale(), on_host=on_host)
            entries.mark(0, torch.zeros_like(rows.length)[:, None], rows.stores[:, None])
