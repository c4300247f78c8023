"""Each row's tokens and slots, and the loads and stores of its state. Null rows are masked, never branched on."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...call import Operands, Problem
from ...validate import state_shape


class Rows(NamedTuple):
    """One entry a row. Every slot lies inside the pool, and a null row has no tokens."""

    start: Tensor
    length: Tensor
    read_slot: Tensor
    write_slot: Tensor
    loads: Tensor
    stores: Tensor

    @classmethod
    def of(cls, x: Operands, problem: Problem) -> Self:
        index = torch.arange(problem.rows, device=x.q.device)
        start, length, live = _spans(x, problem, index)
        read = index if x.slots is None else x.slots.long()
        write = read if x.write_slots is None else x.write_slots.long()
        if problem.options.pooled:
            first_live, slots = int(problem.options.null_zero), len(x.target)
            live = live & (read >= first_live) & (read < slots) & (write < slots)
            has_slot, stores = live, live & (write >= first_live)
        else:
            has_slot = stores = torch.ones_like(live)
        loads = has_slot if x.has_state is None else has_slot & x.has_state
        return cls(start * live, length * live, read * loads, write * stores, loads, stores)

    def between(self, first: int, last: int) -> Self:
        return type(self)(*(column[first:last] for column in self))


def _spans(x: Operands, problem: Problem, index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's start and length, and whether they are in range and clear of every earlier row."""
    if x.cu_seqlens is None:
        length = torch.full_like(index, problem.row_tokens or 0)
        return index * length, length, torch.ones_like(index, dtype=torch.bool)
    offsets = x.cu_seqlens.long()
    start, end = offsets[:-1], offsets[1:]
    in_range = (start >= 0) & (start <= end) & (end <= problem.tokens)
    claimed = torch.cat((end.new_zeros(1), (end * in_range)[:-1])).cummax(0).values
    return start, end - start, in_range & (start >= claimed)


def load_states(x: Operands, problem: Problem, rows: Rows, *, on_host: bool) -> Tensor:
    """A new fp32 `[rows, HV, K, V]` tensor, which keeps the caller's layout in memory."""
    if x.source is None:
        states = x.v.new_zeros(state_shape(problem, len(rows.loads)), dtype=torch.float32)
    else:
        states = x.source[rows.read_slot].float().contiguous()
        if not (on_host and rows.loads.all()):
            states.masked_fill_(~rows.loads[:, None, None, None], 0.0)
    return states.mT if problem.options.layout == "vk" else states


def store_states(x: Operands, problem: Problem, rows: Rows, states: Tensor, *, on_host: bool) -> None:
    states = (states.mT if problem.options.layout == "vk" else states).to(x.target.dtype)
    if not problem.options.pooled or (on_host and rows.stores.all()):
        x.target[rows.write_slot] = states
        return
    # Dropping rows would need a sync. Instead a row with nothing to store repeats the store of a row that has one,
    # and if there is none, they all put slot 0's own contents back.
    donor = rows.stores.int().argmax(0, keepdim=True)
    spare = torch.where(rows.stores[donor], states[donor], x.target[:1])
    slots = torch.where(rows.stores, rows.write_slot, rows.write_slot[donor])
    x.target[slots] = torch.where(rows.stores[:, None, None, None], states, spare)
