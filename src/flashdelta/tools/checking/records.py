"""The caller's own records: inputs for a case, and what they stand for in float64."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...spec.pool import Layout
from ...spec.records import Records
from .cases import Case, blank_like, indices, padded_slots, pool_of


def with_records(
    case: Case,
    places: int,
    *,
    counts: list[int] | None = None,
    starts: list[int] | None = None,
    rows: list[int] | None = None,
    capacity: int | None = None,
    dtype: torch.dtype = torch.float32,
    shares_keys: bool = True,
    cumulative: bool = False,
) -> Case:
    """Rings with NaN between them and in every place but those of each row's random pending records.

    They have a history if they can.
    """
    q, v, generator = case["q"], case["v"], torch.Generator().manual_seed(places)
    size, heads = len(pool_of(case["state"])) if rows is None else max(rows) + 2, v.size(-2)
    channels = case["g"].shape[v.ndim - 1 :]
    keys = torch.randn(size, q.size(-2) if shares_keys else heads, places, q.size(-1), generator=generator)
    updates = 0.5 * torch.randn(size, heads, places, v.size(-1), generator=generator)
    decays = -0.05 * torch.rand(size, heads, places, *channels, generator=generator)
    is_spare = torch.ones(size, 1, places, dtype=torch.bool)
    for row, ring in enumerate(rows or case["slots"].tolist() if counts else ()):
        pending = [(offset + (starts[row] if starts else 0)) % places for offset in range(counts[row] if counts else 0)]
        if 0 <= ring < size:
            is_spare[ring, :, pending] = False
            if cumulative:
                decays[ring, :, pending] = decays[ring, :, pending].cumsum(1)

    def paged(ring: Tensor, dtype: torch.dtype) -> Tensor:
        poisoned = ring.masked_fill(is_spare if ring.ndim == 3 else is_spare[..., None], math.nan)
        return padded_slots(poisoned.to(q.device, dtype))

    rings = paged(updates, dtype), paged(keys / keys.norm(dim=-1, keepdim=True), dtype), paged(decays, torch.float32)
    cursors = {"rows": indices(case, rows), "counts": indices(case, counts), "starts": indices(case, starts)}
    history = None if counts or pool_of(case["state"]).rolling else blank_like(case, size, places)[1]
    return case | {"records": Records(*rings, **cursors, capacity=capacity, cumulative=cumulative, history=history)}


def capacity_of(records: Records) -> int:
    return 0 if records.counts is None else records.capacity or records.keys.size(2)


def room_of(records: Records) -> int:
    """For the drafts of one row."""
    places, capacity = records.keys.size(2), capacity_of(records)
    return min(capacity, places - capacity) if capacity else places


class Cursor(NamedTuple):
    records: Records
    ring: int
    start: int
    pending: int

    @classmethod
    def of(cls, records: Records, row: int, slot: int) -> Self | None:
        """None if it is out of range."""
        given = (records.rows, slot), (records.starts, 0), (records.counts, 0)
        ring, start, pending = (default if values is None else int(values[row]) for values, default in given)
        rings, _, places = records.keys.shape[:3]
        is_valid = 0 <= ring < rings and 0 <= start < places and 0 <= pending <= capacity_of(records)
        return cls(records, ring, start, pending) if is_valid else None

    def place(self, offset: int) -> tuple[int, int]:
        return self.ring, (self.start + offset) % self.records.keys.size(2)

    def applied(self, state: Tensor, layout: Layout, offset: int, *, is_first: bool) -> Tensor:
        """The state after the record that is now at this offset. `is_first` if it follows the stored state."""
        records, (ring, place) = self.records, self.place(offset)
        key, update, decay = (t[ring, :, place].double() for t in (records.keys, records.updates, records.decays))
        if records.cumulative and not is_first:
            decay = decay - records.decays[ring, :, self.place(offset - 1)[1]]
        key = key.repeat_interleave(len(update) // len(key), dim=0)
        by_keys = state.mT if layout == "vk" else state
        by_keys = decay.exp().view(len(update), -1, 1) * by_keys + key[:, :, None] * update[:, None]
        return by_keys.mT if layout == "vk" else by_keys

    def folded(self, state: Tensor, layout: Layout) -> Tensor:
        for offset in range(self.pending):
            state = self.applied(state, layout, offset, is_first=offset == 0)
        return state
