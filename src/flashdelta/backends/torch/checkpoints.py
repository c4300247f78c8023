"""The states that a prefill saves on its way."""

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from .carry import Carry
from .rows import Rows
from .stores import names_a_slot


def positions_of(x: Operands, problem: Problem, rows: Rows, columns: int) -> Tensor:
    """`[rows, columns]`: the token counts after which states are wanted. A verify wants one after each token."""
    if x.snapshot_positions is not None:
        return x.snapshot_positions[rows.number].long()
    ordinal = torch.arange(1, columns + 1, device=rows.number.device)
    return (ordinal * (problem.options.snapshot_every or 1)).expand(len(rows.number), -1)


def stops(x: Operands, problem: Problem, rows: Rows, length: int) -> set[int]:
    """The token counts, up to `length`, after which one of these rows wants its state saved. Positions are read."""
    if x.snapshot_positions is not None:
        return {at for at in x.snapshot_positions[rows.number].flatten().tolist() if 0 < at <= length}
    every = problem.options.snapshot_every
    return set(range(every, length + 1, every)[: problem.snapshots]) if problem.snapshots else set()


def save(x: Operands, problem: Problem, rows: Rows, position: Tensor, carry: Carry, *, on_host: bool) -> None:
    """Save what each row carries after `position` tokens, if it has a checkpoint there."""
    assert x.snapshots is not None and x.snapshot_slots is not None
    options = problem.options
    ordinal = torch.arange(1, problem.snapshots + 1, device=position.device)
    wanted = positions_of(x, problem, rows, problem.snapshots)
    column = ((wanted == position[:, None]) * ordinal).amax(1) - 1  # the last that matches, or -1
    slot = x.snapshot_slots[rows.number, column.clamp_min(0)].long()
    is_due = (column >= 0) & (position > 0) & (position <= rows.length)
    mask = is_due & names_a_slot(slot, x.snapshots, options.snapshot_null_zero)
    carry.save(x, problem, (slot,), mask, on_host=on_host)
