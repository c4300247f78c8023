"""Folds a journal's pending tokens into what a row carries, and records new ones."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from .carry import Carry
from .conv import window_after
from .decay import decay_, floored, split_factor
from .rows import Rows
from .stores import store


@dataclass(frozen=True, slots=True)
class Entries:
    """Some rows' slots of a journal, as a call finds them."""

    problem: Problem
    rows: Rows
    records: Tensor
    marks: Tensor
    inputs: Tensor | None
    pending: Tensor  # [rows]: the count of tokens, negated for drafts
    path: Tensor  # [rows, capacity]: the records that belong to the sequence
    on_host: bool

    @classmethod
    def of(cls, x: Operands, problem: Problem, rows: Rows, *, on_host: bool) -> Self:
        assert x.records is not None and x.marks is not None
        pending = x.marks[rows.read_slot, 0, 0] * rows.loads
        accepted = rows.accepted(x, 0) * (pending < 0)
        ancestry = x.marks[rows.read_slot, 0, accepted] * (accepted > 0)
        record = torch.arange(x.records.size(2), device=pending.device)
        path = (record < pending[:, None]) | ((ancestry[:, None] >> record) & 1).bool()
        return cls(problem, rows, x.records, x.marks, x.journal_inputs, pending, path, on_host)

    def fold(self, carry: Carry) -> Carry:
        """Advance `carry` along the path. Its states change in place."""
        problem, slot, states, window = self.problem, self.rows.read_slot, carry.states, carry.window
        key_dim, vectors = problem.key_dim, problem.key_dim + problem.value_dim
        decays = 1 if problem.rule == "gdn" else key_dim
        if carry.resumed is not None:
            carry = carry._replace(log2_kept=states.new_zeros(*states.shape[:2], decays, 1))
        for index in self.path.any(0).nonzero().flatten().tolist() if self.on_host else range(self.path.size(1)):
            # A record of zeros changes nothing.
            record = torch.where(self.path[:, index, None, None], self.records[slot, :, index], 0.0)[..., None]
            decay_(states, *split_factor(record[:, :, vectors : vectors + decays]))
            states.addcmul_(record[:, :, :key_dim], record[:, :, key_dim:vectors].mT)
            carry.note_key(record[:, :, :key_dim, 0], self.path[:, index])
            carry.note_decay(record[:, :, vectors : vectors + decays, 0])
        if window is None or self.inputs is None:
            return carry
        path_first = (~self.path).int().argsort(dim=1, stable=True)
        trail = torch.cat((window, self.inputs[slot[:, None], path_first]), dim=1)
        return carry._replace(window=window_after(trail, self.path.sum(1), window.size(1)))

    def is_stale(self) -> Tensor:
        """Whether the pool lacks each live row's base state."""
        return self.rows.stores & (self.path.any(1) | ~self.rows.loads)

    def can_defer(self) -> Tensor:
        """Whether each row's tokens can join its pending ones, with room to spare."""
        return self.rows.loads & (self.pending >= 0) & (self.pending + self.rows.length < self.path.size(1))

    def record(self, index: Tensor, terms: tuple[Tensor, Tensor, Tensor], inputs: Tensor | None, mask: Tensor) -> None:
        """Write one token a row: its key, update and log2 decay, each `[rows, HV, channels]`, and its raw inputs."""
        key, update, log2_decay = terms
        decays = self.records.size(3) - key.size(2) - update.size(2)
        record = torch.cat((key, update, floored(log2_decay).expand(-1, -1, decays)), dim=2)
        where = self.rows.write_slot, index
        store(self.records.transpose(1, 2), where, record, mask, on_host=self.on_host)
        if self.inputs is not None and inputs is not None:
            store(self.inputs, where, inputs, mask, on_host=self.on_host)

    def mark(self, first: int, marks: Tensor, mask: Tensor) -> None:
        """Give every head the `[rows, n]` marks from column `first` on."""
        column = torch.arange(first, first + marks.size(1), device=marks.device)
        where = self.rows.write_slot[:, None].expand_as(marks), column.expand_as(marks)
        by_head = marks[..., None].expand(-1, -1, self.marks.size(1))
        store(self.marks.mT, where, by_head, mask, on_host=self.on_host)


def ancestry_of(parents: Tensor) -> Tensor:
    """Each token's own bit and those of its ancestors."""
    rows, length = parents.shape
    bits = parents.new_zeros(rows, 1 + length)  # column 0 stands for the resumed state
    bits[:, 1:] = 1 << torch.arange(length, device=parents.device)
    for token in range(length):
        bits[:, 1 + token] |= bits.gather(1, parents[:, token, None] + 1)[:, 0]
    return bits[:, 1:]
