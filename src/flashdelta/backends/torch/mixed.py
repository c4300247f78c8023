"""A mixed batch, as a prefill and some steps. Each outputs zeros for the rows of the others."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...spec.drafts import DraftMode
from ...spec.operands import JOURNAL, Operands
from ...spec.problem import Problem, replace
from .drafts import Drafts
from .host_schedule import HostSchedule
from .rows import deferred_rows, draft_rows
from .schedule import Schedule


def prompts_of(x: Operands) -> Operands:
    """`Rows` makes the rows of the steps null here."""
    return replace(x, parents=None, flush=None, **dict.fromkeys(JOURNAL))


def steps_of(x: Operands, problem: Problem) -> Iterator[tuple[Operands, Problem]]:
    """A decode if the call defers its one-token rows, and a verify."""
    if problem.defers_decodes:
        yield replace(_only(x, problem, deferred_rows(x, problem)), parents=None), problem.as_step("decode")
    x = _only(x, problem, draft_rows(x))
    if problem.table_width:
        history = None if problem.drafts is DraftMode.ROLLING else x.history
        x = replace(x, snapshots=x.target, snapshot_history=history, snapshot_slots=x.slots)
    yield x, problem.as_step("verify")


def _only(x: Operands, problem: Problem, rows: Tensor) -> Operands:
    """The other rows become padding."""
    slots = torch.arange(problem.rows, device=x.target.device) if x.slots is None else x.slots
    x = replace(x, slots=slots.where(rows[:, None] if problem.table_width else rows, -1), is_draft=None)
    return replace(x, snapshots=None, snapshot_history=None, snapshot_slots=None, snapshot_positions=None)


@dataclass(frozen=True, slots=True)
class Mixed:
    prompts: Schedule | HostSchedule
    window: int
    on_host: bool

    def run(self, x: Operands) -> None:
        self.prompts.run(prompts_of(x))
        out = torch.empty_like(x.out)
        for step, problem in steps_of(x, self.prompts.problem):
            Drafts(problem, window=self.window, on_host=self.on_host).run(replace(step, out=out))
            x.out.add_(out)
