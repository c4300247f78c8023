"""The states that a prefill saves on its way."""

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from .carry import Carry
from .rows import Rows
from .stores import names_a_slot


def possible_positions(x: Operands, problem: Problem, rows: Rows, length: int, *, on_host: bool) -> set[int]:
    """The token counts, up to `length`, after which one of these rows may want its state saved."""
    if not problem.snapshots:
        return set()
    every = problem.options.snapshot_every
    multiples = range(every, length + 1, every)
    if x.snapshot_positions is None:
        return set(multiples[: problem.snapshots])
    return set(multiples) & set(x.snapshot_positions[rows.number].flatten().tolist()) if on_host else set(multiples)


def save(x: Operands, problem: Problem, rows: Rows, position: Tensor, carry: Carry, *, on_host: bool) -> None:
    """Save what each row carries after `position` tokens, if it has a checkpoint there."""
    assert x.snapshots is not None and x.snapshot_slots is not None
    options = problem.options
    ordinal = torch.arange(1, problem.snapshots + 1, device=position.device)
    wanted = ordinal * options.snapshot_every if x.snapshot_positions is None else x.snapshot_positions[rows.number]
    column = ((wanted == position[:, None]) * ordinal).amax(1) - 1  # the last that matches, or -1
    slot = x.snapshot_slots[rows.number, column.clamp_min(0)].long()
    is_due = (column >= 0) & (position % options.snapshot_every == 0) & (position <= rows.length)
    mask = is_due & names_a_slot(slot, x.snapshots, options.snapshot_null_zero)
    carry.save(x, problem, (slot,), mask, on_host=on_host)
