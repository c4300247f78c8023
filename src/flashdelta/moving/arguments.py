"""Checks of a move's types, shapes and geometry. They read no tensor's values."""

import torch
from torch import Tensor

from ..spec.fusions import MAX_CONV_WIDTH
from ..spec.journal import Journal, pool_of
from ..spec.operands import INDEX_DTYPES
from ..spec.pool import FLOAT_DTYPES, StatePool

WIDEST_WINDOW = MAX_CONV_WIDTH - 1


def checked_pool(name: str, state: object) -> StatePool:
    pool = pool_of(state)
    if pool is None:
        raise TypeError(f"{name} must be a flashdelta.StatePool or Journal, got {type(state).__name__}")
    history = pool.history
    if history is None:
        return pool
    if history.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name}.history must be float32, bfloat16 or float16, got {history.dtype}")
    if history.device != pool.tensor.device:
        raise ValueError(f"{name}.history is on device {history.device}, but its states are on {pool.tensor.device}")
    if any(stride == 0 and size > 1 for stride, size in zip(history.stride(), history.shape, strict=True)):
        raise ValueError(f"{name}.history must not be an expanded view: its elements would share memory")
    return pool


def check_integers(name: str, tensor: object, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must have dtype int32 or int64, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but state is on {device}")


def check_per_row(name: str, tensor: Tensor, rows: int, device: torch.device) -> None:
    check_integers(name, tensor, device)
    if tensor.shape != (rows,):
        raise ValueError(f"{name} must have shape [{rows}] (one per sequence), got {list(tensor.shape)}")


def check_read_slots(state: Journal | StatePool, pool: StatePool, slots: Tensor, accepted: Tensor | None) -> None:
    check_integers("slots", slots, pool.tensor.device)
    is_table = slots.ndim == 2 and slots.size(1) > 0 and isinstance(state, StatePool)
    if slots.ndim != 1 and not is_table:
        raise ValueError(f"slots must have shape [N], or [N, M] for a pool's slot table; got {list(slots.shape)}")
    if accepted is not None:
        if not is_table and isinstance(state, StatePool):
            raise ValueError("accepted needs a slot table (slots of shape [N, M]) or a Journal as state")
        check_per_row("accepted", accepted, len(slots), pool.tensor.device)
    elif is_table:
        raise ValueError("accepted must be given with a slot table; to move every draft, flatten the table")
    if is_table and pool.rolling and pool.history is not None and pool.history.size(2) < slots.size(1):
        raise ValueError(f"slots has {slots.size(1)} columns, too many for the rolling history of state")
