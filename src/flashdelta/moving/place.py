"""Some heads of a pool or a journal, as the source or the destination of a move."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..runtime.plans import is_rehearsing
from ..spec.faults import Fault
from ..spec.journal import Journal, journal_of, use_journal
from ..spec.pool import StatePool
from .arguments import WIDEST_WINDOW, checked_pool
from .contents import Contents, Tokens
from .heads import Heads
from .indexing import load_rows, store_channels, store_rows
from .records import decays_per_head, read_pending, write_pending
from .rows import Rows


@dataclass(frozen=True, slots=True)
class Place:
    """`name` and `heads_name` are the arguments that it came from."""

    name: str
    heads_name: str
    pool: StatePool
    journal: Journal | None
    heads: Heads

    @classmethod
    def of(cls, name: str, state: Journal | StatePool, heads_name: str, heads: range | None) -> Self:
        pool, journal = checked_pool(name, state), state if isinstance(state, Journal) else None
        if journal:
            use_journal(name, journal.marks)
        journal = journal or journal_of(name, pool.tensor)
        return cls(name, heads_name, pool, journal, Heads.of(heads_name, heads, _value_major(pool), pool.history))

    @property
    def device(self) -> torch.device:
        return self.pool.tensor.device

    def read(self, slots: Tensor, accepted: Tensor | None, rows: Rows) -> Contents:
        """New tensors, with kept tokens folded in. `slots` may be a table, in which `accepted` picks a column."""
        if slots.ndim == 2:
            assert accepted is not None
            return self._read_table(slots, accepted.long(), rows)
        rows.drop_null(slots, self.pool)
        contents = self._load(rows.inside(Fault.SLOT, slots, self.pool), self.heads)
        return contents if accepted is None else settled(contents, accepted, rows)

    def write(self, slots: Tensor, past_the_end: Fault, contents: Contents, rows: Rows) -> None:
        """Make the last checks of values, and then store the rows that are left."""
        slots = rows.inside(past_the_end, slots, self.pool)
        rows.refuse_repeats("slots" if past_the_end is Fault.SLOT else "write_slots", slots, self.pool)
        if contents.drafts is not None:
            room = 0 if self.journal is None else self.journal.max_drafts
            message = (
                f"accepted must be given: row {{}} has more pending drafts than the {room} that {self.name} can hold"
            )
            rows.refuse(Fault.PENDING_DRAFTS, contents.drafts.counts > room, message)
        if is_rehearsing():
            return
        if self.journal is not None and not self.heads.is_all:
            self._prepare_other_heads(slots, contents.drafts, rows)
        self._store(slots, self.heads, contents, rows.live)

    def check_takes(self, source: str, states: Tensor, history: Tensor | None, heads: Heads) -> None:
        """Whether these heads of `[..., HV, V, K]` states, and of their history, fit here."""
        pool, (value_dim, key_dim) = self.pool, states.shape[-2:]
        if (key_dim, value_dim) != (pool.key_dim, pool.value_dim):
            raise ValueError(
                f"{self.name} has K = {pool.key_dim} and V = {pool.value_dim}, but {source} has {key_dim} and "
                f"{value_dim}"
            )
        if heads.count != self.heads.count:
            raise ValueError(
                f"{self.name} takes {self.heads.count} value heads, but {source} gives {heads.count}: choose as many "
                f"with heads and {self.heads_name}"
            )
        room = _entries_in_use(pool)
        if (history is None) != (room is None):
            raise ValueError(f"{self.name} must have a history exactly when {source} has one")
        if history is None or room is None:
            return
        taken, given = sum(self.heads.channel_counts), sum(heads.channel_counts)
        if taken != given:
            raise ValueError(f"{self.name}.history has {taken} channels for these heads, but {source} has {given}")
        taken, given = room.size(2), history.size(2)
        if min(taken, WIDEST_WINDOW) != min(given, WIDEST_WINDOW):
            raise ValueError(f"{self.name}.history has {taken} entries, but {source} has {given}")
        if given > taken:
            raise ValueError(
                f"{self.name} cannot hold the {given} entries of the rolling history of {source}, which may include "
                "drafts: read it with a slot table and accepted"
            )

    def check_takes_drafts(self, source: str, decays: int) -> None:
        if self.journal is not None and decays != decays_per_head(self.journal):
            raise ValueError(f"{self.name} is a journal for {self.journal.rule}, but {source} is for another rule")

    def check_gives(self, destination: Self, *, from_table: bool) -> None:
        history = _entries_in_use(self.pool)
        if history is not None and from_table:
            history = history[..., :WIDEST_WINDOW]
        destination.check_takes(self.name, _value_major(self.pool), history, self.heads)
        if self.journal is not None:
            destination.check_takes_drafts(self.name, decays_per_head(self.journal))

    def _read_table(self, table: Tensor, accepted: Tensor, rows: Rows) -> Contents:
        pool, is_rolled = self.pool, self.pool.rolling and self.pool.history is not None
        in_range = (accepted >= 1) & (accepted <= table.size(1))
        column = ((accepted - 1) * in_range)[:, None]
        slots = table.gather(1, column)[:, 0]
        rows.drop_null(slots, pool)
        if is_rolled:
            rows.drop_null(table[:, 0], pool)
        rows.refuse(Fault.ACCEPTED, ~in_range)
        contents = self._load(rows.inside(Fault.SLOT, slots, pool), self.heads)
        if not is_rolled:
            return contents
        rolled = self._load_history(rows.inside(Fault.SLOT, table[:, 0], pool), self.heads)
        assert rolled is not None
        # Only a window narrower than the widest can meet the end, with entries that no call reads.
        entry = column + torch.arange(min(WIDEST_WINDOW, rolled.size(2)), device=column.device)
        entry = entry.clamp_max(rolled.size(2) - 1)[:, None].expand(-1, rolled.size(1), -1)
        return contents._replace(history=rolled.gather(2, entry))

    def _prepare_other_heads(self, slots: Tensor, incoming: Tokens | None, rows: Rows) -> None:
        """All heads share one list of pending tokens, which is about to be replaced. The others must lose nothing."""
        every_head = Heads.of(self.heads_name, None, _value_major(self.pool), self.pool.history)
        present = self._load(slots, every_head)
        drafts = present.drafts
        assert drafts is not None
        would_be_lost = drafts.counts > 0
        if incoming is not None:
            width = min(drafts.width, incoming.width)
            same_parents = (drafts.parents[:, :width] == incoming.parents[:, :width]).all(1)
            would_be_lost &= (drafts.counts != incoming.counts) | ~same_parents
        rows.refuse(Fault.PENDING_DRAFTS, would_be_lost)
        self._store(slots, every_head, present._replace(drafts=drafts.only(drafts.is_real())), rows.live)

    def _load(self, slots: Tensor, heads: Heads) -> Contents:
        states = load_rows(_value_major(self.pool)[:, heads.values], slots)
        contents = Contents(states, self._load_history(slots, heads), None)
        if self.journal is None:
            return contents
        kept, drafts = read_pending(self.journal, slots, heads)
        return contents.advanced(kept, kept.counts)._replace(drafts=drafts)

    def _load_history(self, slots: Tensor, heads: Heads) -> Tensor | None:
        history = _entries_in_use(self.pool)
        return None if history is None else heads.take_channels(load_rows(history, slots), 1)

    def _store(self, slots: Tensor, heads: Heads, contents: Contents, mask: Tensor) -> None:
        store_rows(_value_major(self.pool)[:, heads.values], slots, contents.states_for(self.pool.tensor.dtype), mask)
        history = _entries_in_use(self.pool)
        if history is not None and contents.history is not None:
            store_channels(history[..., : contents.history.size(2)], slots, contents.history, mask, heads, 1)
        if self.journal is not None:
            write_pending(self.journal, slots, heads, contents.drafts, mask)


def settled(contents: Contents, accepted: Tensor, rows: Rows) -> Contents:
    """With the accepted drafts folded in, and the others dropped."""
    drafts = contents.drafts
    if drafts is None:
        return contents
    accepted = accepted.long() * (drafts.counts > 0)
    rows.refuse(Fault.ACCEPTED, (accepted < 0) | (accepted > drafts.counts))
    return contents.advanced(drafts, accepted * rows.live)._replace(drafts=None)


def _value_major(pool: StatePool) -> Tensor:
    return pool.tensor if pool.layout == "vk" else pool.tensor.mT


def _entries_in_use(pool: StatePool) -> Tensor | None:
    """A pool does not know its convolution's width, but entries past the widest window are only ours if they roll."""
    return pool.history if pool.history is None or pool.rolling else pool.history[..., :WIDEST_WINDOW]
