"""Which rows of a move go ahead. Padding drops out silently, and bad values drop out with a report."""

import torch
from torch import Tensor

from ..spec import faults
from ..spec.faults import Fault
from ..spec.pool import StatePool


class Rows:
    """`live` marks the rows that still move. Drop all padding before the first check, and write after the last."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.live = torch.ones(count, dtype=torch.bool, device=device)

    def keep(self, rows: Tensor) -> None:
        self.live = self.live & rows

    def drop_null(self, slots: Tensor, pool: StatePool) -> None:
        self.keep(slots >= int(pool.null_zero))

    def refuse(self, fault: Fault, rows: Tensor, message: str | None = None) -> None:
        faults.report(fault, self.live & rows, message=message)
        self.keep(~rows)

    def inside(self, fault: Fault, slots: Tensor, pool: StatePool) -> Tensor:
        """Refuse slots past the end, and return indices that are safe in every row."""
        slots = slots.long()
        self.refuse(fault, slots >= len(pool))
        return slots * self.live

    def refuse_repeats(self, name: str, slots: Tensor, pool: StatePool) -> None:
        uses = slots.new_zeros(len(pool) + 1).index_add_(0, slots, self.live.long())
        self.refuse(Fault.SHARED_SLOT, uses[slots] > 1, f"{name} has row {{}} write a slot that is written twice")
