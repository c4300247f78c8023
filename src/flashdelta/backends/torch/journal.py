"""Folds the records in some rows' rings into what the rows carry, and records new tokens."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...spec.journal import DRAFTS, GROUP, KEPT, LINEAGES, START
from ...spec.operands import Operands
from ...spec.problem import Problem
from .carry import Carry
from .conv import window_after
from .decay import decay_, floored, split_factor
from .rows import Rows
from .stores import store


class _Cursors(NamedTuple):
    """One entry a row."""

    ring: Tensor
    start: Tensor  # the place of its oldest record
    span: Tensor  # the places from there to its first free one
    path: Tensor  # [rows, capacity]: which of those belong to the sequence
    group: Tensor  # the value heads that share each of their keys
    accepted: Tensor | None  # [rows, max_drafts]: a journal's drafts that this call keeps


@dataclass(frozen=True, slots=True)
class Entries:
    """Some rows' rings, as a call finds them."""

    x: Operands
    problem: Problem
    rows: Rows
    cursors: _Cursors
    flushes: Tensor  # whether each row writes its state
    on_host: bool

    @classmethod
    def of(cls, x: Operands, problem: Problem, rows: Rows, *, on_host: bool) -> Self:
        cursors = _given_cursors(x, problem, rows) if x.marks is None else _marked_cursors(x, x.marks, problem, rows)
        phase, has_path, end = problem.options.phase, cursors.path.any(1), cursors.span + rows.length
        is_due = has_path & (cursors.group != problem.records.group)  # the call's keys would not line up with theirs
        if x.flush is not None:
            is_due |= x.flush[rows.number]
        if phase == "decode":
            is_due |= end >= problem.records.capacity
        else:
            is_due = has_path & (is_due | (end > problem.records.capacity) | (phase == "commit"))
        return cls(x, problem, rows, cursors, rows.stores & (is_due | ~rows.loads) & x.has_cursors(), on_host)

    def fold(self, carry: Carry) -> tuple[Carry, Tensor]:
        """Advance `carry` along the path. Its states change in place. Also return the sum of the path's decays."""
        (keys, updates, decays), (ring, start, _, path, group, accepted) = self._rings(), self.cursors
        states, window, head = carry.states, carry.window, torch.arange(updates.size(1), device=ring.device)
        total = states.new_zeros(*states.shape[:2], decays.size(3))
        for index in path.any(0).nonzero().flatten().tolist() if self.on_host else range(path.size(1)):
            place, is_kept = (start + index) % keys.size(2), path[:, index, None, None]
            key = keys[ring[:, None], head // group[:, None], place[:, None]]
            decay = decays[ring, :, place] - total if self.problem.options.cumulative else decays[ring, :, place]
            # A record of zeros changes nothing.
            key, update, decay = (torch.where(is_kept, t.float(), 0.0) for t in (key, updates[ring, :, place], decay))
            total += decay
            decay_(states, *split_factor((decay := decay / self._decay_unit())[..., None]))
            states.addcmul_(key[..., None], update[:, :, None])
            carry.note_key(key, path[:, index])
            carry.note_decay(decay.flatten(0, 1)[:, None])
        if window is None or accepted is None or self.x.journal_inputs is None:
            return carry, total
        path_first = (~accepted).int().argsort(dim=1, stable=True)
        trail = torch.cat((window, self.x.journal_inputs[ring[:, None], path_first]), dim=1)
        return carry._replace(window=window_after(trail, accepted.sum(1), window.size(1))), total

    def store_resumed(self, carry: Carry) -> None:
        """Write the states that are due before any token runs, and bring a journal's history up to date."""
        x, rows, accepted = self.x, self.rows, self.cursors.accepted
        if x.has_cursors():
            carry._replace(window=None).write_back(x, self.problem, rows, self.flushes, on_host=self.on_host)
        if accepted is not None:
            self.store_window(carry.window, rows.stores & (accepted.any(1) | ~rows.loads))

    def store_window(self, window: Tensor | None, mask: Tensor) -> None:
        if window is not None and self.x.history is not None:
            history = self.x.history[..., : window.size(1)]
            store(history, (self.rows.write_slot,), window.mT, mask, on_host=self.on_host)

    def record(self, token: int, terms: tuple[Tensor, Tensor, Tensor], total: Tensor, mask: Tensor) -> None:
        """Write one token a row: its key, update and log2 decay, each `[rows, HV, channels]`.

        `total` is the sum of the decays that were recorded before it, and takes in this one.
        """
        (key, update, log2_decay), (ring, start, span, *_) = terms, self.cursors
        decay = floored(log2_decay) * self._decay_unit()
        if self.problem.options.cumulative:
            decay = total.add_(decay)
        where = ring, (start + span + token) % self.problem.records.places
        for target, term in zip(self._rings(), (key[:, :: self.problem.records.group], update, decay), strict=True):
            store(target[:, : term.size(1)].transpose(1, 2), where, term, mask, on_host=self.on_host)

    def record_window(self, token: int, window: Tensor | None, mask: Tensor) -> None:
        """Write the convolution's window after one token a row, if the caller's records keep those."""
        if window is not None and self.x.snapshot_history is not None:
            history = self.x.snapshot_history[:, token, :, : window.size(1)]
            store(history, (self.cursors.ring,), window.mT, mask, on_host=self.on_host)

    def record_drafts(self, parents: Tensor, inputs: Tensor | None, real: Tensor) -> None:
        """Keep in a journal each draft's ancestors, and what it gave the convolution: `[rows, T, C]`."""
        self._mark(LINEAGES, _ancestry_of(parents), real)
        if self.x.journal_inputs is not None and inputs is not None:
            token = torch.arange(real.size(1), device=real.device)
            where = self.rows.write_slot[:, None].expand_as(real), token.expand_as(real)
            store(self.x.journal_inputs, where, inputs, real, on_host=self.on_host)

    def move_cursors(self) -> None:
        """Those of a journal, past this call's tokens."""
        x, rows, phase, (ring, start, span, path, *_) = self.x, self.rows, self.problem.options.phase, self.cursors
        if x.marks is None:
            return
        place, drafts = torch.arange(path.size(1), device=path.device), rows.length * (phase == "verify")
        if phase == "decode":
            path = path | ((place >= span[:, None]) & (place < (span + rows.length)[:, None]))
        group = x.marks[ring, 0, GROUP] if phase == "commit" else torch.full_like(ring, self.problem.records.group)
        if phase == "commit" and x.accepted is None:
            drafts = x.marks[ring, 0, DRAFTS]
        columns = {
            START: (start + span * self.flushes) % self.problem.records.places,
            KEPT: (path.long() << place).sum(1) * ~self.flushes,
            GROUP: group,
            DRAFTS: drafts,
        }
        self._mark(0, torch.stack([columns[index] for index in range(LINEAGES)], dim=1), rows.stores[:, None])

    def _mark(self, first: int, marks: Tensor, mask: Tensor) -> None:
        """Give every head the `[rows, n]` marks from column `first` on."""
        if self.x.marks is not None:
            column = torch.arange(first, first + marks.size(1), device=marks.device)
            where = self.rows.write_slot[:, None].expand_as(marks), column.expand_as(marks)
            by_head = marks[..., None].expand(-1, -1, self.x.marks.size(1))
            store(self.x.marks.mT, where, by_head, mask.expand_as(marks), on_host=self.on_host)

    def _rings(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each with a last axis of channels."""
        keys, updates, decays = self.x.record_keys, self.x.record_updates, self.x.record_decays
        assert keys is not None and updates is not None and decays is not None
        return keys, updates, decays if decays.ndim == 4 else decays[..., None]

    def _decay_unit(self) -> float:
        """What a record holds for a log2 decay of 1."""
        return math.log(2) if self.x.marks is None else 1.0


def _marked_cursors(x: Operands, marks: Tensor, problem: Problem, rows: Rows) -> _Cursors:
    own = marks[rows.read_slot, 0] * rows.loads[:, None]
    count = rows.accepted(x, 0) * (own[:, DRAFTS] > 0)
    lineage = own.gather(1, (LINEAGES - 1 + count)[:, None]) * (count > 0)[:, None]
    place = torch.arange(problem.records.capacity, device=own.device)
    settled = (((own[:, KEPT, None] >> place) & 1) * (place + 1)).amax(1)
    path = ((own[:, KEPT, None] | lineage << settled.clamp_max(63)[:, None]) >> place & 1).bool()
    accepted = (lineage >> place[: own.size(1) - LINEAGES] & 1).bool()
    group = torch.where(own[:, GROUP] > 0, own[:, GROUP], problem.records.group)  # a slot that is new has none
    return _Cursors(rows.write_slot, own[:, START], settled + count, path, group, accepted)


def _given_cursors(x: Operands, problem: Problem, rows: Rows) -> _Cursors:
    zeros = torch.zeros_like(rows.number)
    ring, start, span = (
        default if given is None else given[rows.number].long() * rows.stores
        for given, default in ((x.record_rows, rows.write_slot), (x.record_starts, zeros), (x.record_counts, zeros))
    )
    path = torch.arange(problem.records.capacity, device=span.device) < (span * rows.loads)[:, None]
    return _Cursors(ring, start, span, path, zeros + problem.records.group, None)


def _ancestry_of(parents: Tensor) -> Tensor:
    """Each token's own bit and those of its ancestors."""
    rows, length = parents.shape
    bits = parents.new_zeros(rows, 1 + length)  # column 0 stands for the resumed state
    bits[:, 1:] = 1 << torch.arange(length, device=parents.device)
    for token in range(length):
        bits[:, 1 + token] |= bits.gather(1, parents[:, token, None] + 1)[:, 0]
    return bits[:, 1:]
