"""How the host reaches the states and histories of slots that it has as lists: by a view wherever one will do."""

import torch
from torch import Tensor

from .host_rows import NO_SLOT, as_index, is_run


def load(source: Tensor, slots: list[int]) -> Tensor:
    """A new contiguous fp32 tensor, with zeros for `NO_SLOT`."""
    if is_run(slots):
        return view_of(source, slots).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    loaded = source.index_select(0, torch.tensor([max(slot, 0) for slot in slots], device="cpu")).float().contiguous()
    clear(loaded, [row for row, slot in enumerate(slots) if slot == NO_SLOT])
    return loaded


def store(target: Tensor, slots: list[int], values: Tensor) -> None:
    if NO_SLOT in slots:
        rows = [row for row, slot in enumerate(slots) if slot != NO_SLOT]
        if not rows:
            return
        slots, values = [slots[row] for row in rows], values[as_index(rows)]
    if is_run(slots):
        view_of(target, slots).copy_(values)
    else:
        target[as_index(slots)] = values.to(target.dtype)


def clear(target: Tensor, slots: list[int]) -> None:
    if slots:
        target[as_index(slots)] = 0.0


def view_of(tensor: Tensor, run: list[int]) -> Tensor:
    return tensor if len(run) == tensor.size(0) else tensor[run[0] : run[-1] + 1]
