"""A journal's records and marks, to and from `Tokens`. Nothing else in this package knows their layout."""

import torch
from torch import Tensor

from ..spec.journal import Journal
from .contents import Tokens
from .heads import Heads
from .indexing import load_rows, store_channels, store_rows


def decays_per_head(journal: Journal) -> int:
    return 1 if journal.rule == "gdn" else journal.pool.key_dim


def read_pending(journal: Journal, slots: Tensor, heads: Heads) -> tuple[Tokens, Tokens]:
    """Each slot's deferred tokens, and the drafts that follow them. Both are `capacity` wide."""
    records = load_rows(journal.records[:, heads.values], slots).transpose(1, 2)
    keys, updates, decays = records.tensor_split(_record_cuts(journal), dim=3)
    inputs = None if journal.inputs is None else heads.take_channels(load_rows(journal.inputs, slots), 2)
    terms = keys, updates, decays[..., : decays_per_head(journal)], inputs

    marks, token = load_rows(journal.marks[:, 0], slots), torch.arange(journal.capacity, device=slots.device)
    is_ancestor = (marks[:, 1:, None] >> token) & (token < token[:, None])
    nearest_ancestor = (is_ancestor * (token + 1)).amax(2) - 1

    def tokens(counts: Tensor, parents: Tensor) -> Tokens:
        return Tokens(counts.clamp_min(0), torch.where(token < counts[:, None], parents, -1), *terms)

    return tokens(marks[:, 0], token - 1), tokens(-marks[:, 0], nearest_ancestor)


def write_pending(journal: Journal, slots: Tensor, heads: Heads, drafts: Tokens | None, mask: Tensor) -> None:
    """Leave the slots with these drafts pending, and nothing else. Other heads keep their records."""
    if drafts is None:
        marks = slots.new_zeros(len(slots), 1)
    else:
        width = min(drafts.width, journal.capacity)
        bits = drafts.paths()[:, 1 : 1 + width, :width].long() << torch.arange(width, device=slots.device)
        marks = torch.cat((-drafts.counts[:, None], bits.sum(2)), dim=1)
        decays = drafts.log2_decays.expand(-1, -1, -1, journal.records.size(3) - _record_cuts(journal)[1])
        records = torch.cat([term[:, :width] for term in (drafts.keys, drafts.updates, decays)], dim=3)
        store_rows(journal.records[:, heads.values, :width], slots, records.transpose(1, 2), mask)
        if journal.inputs is not None and drafts.inputs is not None:
            store_channels(journal.inputs[:, :width], slots, drafts.inputs[:, :width], mask, heads, 2)
    store_rows(journal.marks[..., : marks.size(1)], slots, marks[:, None], mask)


def _record_cuts(journal: Journal) -> list[int]:
    """Where a record's key and its update end."""
    return [journal.pool.key_dim, journal.pool.key_dim + journal.pool.value_dim]
