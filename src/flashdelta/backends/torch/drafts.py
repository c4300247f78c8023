"""Verify, and decode over records: the calls that keep something of every token. Rows advance side by side."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.drafts import DraftMode
from ...spec.operands import Operands
from ...spec.problem import Problem
from . import conv, recurrent
from .carry import Carry
from .journal import Entries
from .rows import Rows
from .stores import names_a_slot, store
from .tokens import STATE_TOKENS, Inputs, activate, finish, with_two_token_axes


class _Group(NamedTuple):
    """Rows padded to one length T."""

    rows: Rows
    inputs: Inputs
    real: Tensor  # [rows, T]: the tokens that a row owns
    parents: Tensor  # [rows, T], each from -1 to its own index less one


class _Token(NamedTuple):
    """What one token of every row leaves behind. The next token may overwrite it."""

    carry: Carry
    terms: tuple[Tensor, Tensor, Tensor]  # key, update and log2 decay


@dataclass(frozen=True, slots=True)
class Drafts:
    """How one problem is cut up. `window` is as in `Schedule`. `on_host`, offsets and slots may be read."""

    problem: Problem
    _: KW_ONLY
    window: int
    on_host: bool

    def run(self, x: Operands) -> None:
        problem = self.problem
        rows, inputs, out = Rows.of(x, problem), Inputs.of(x, problem), with_two_token_axes(x.out, problem)
        length = min(problem.tokens if problem.row_tokens is None else problem.row_tokens, problem.longest_row)
        if problem.row_tokens is None and self.on_host:
            length = int(rows.length.max())
        states_kept = 1 if x.parents is None else 1 + length
        size = max(1, self.window // (problem.value_heads * max(length, states_kept * STATE_TOKENS)))
        # The last token takes the outputs of padding.
        staged = out.new_zeros(problem.tokens + 1, *out.shape[2:])
        token = torch.arange(length, device=out.device)
        for first in range(0, problem.rows, size):
            members = rows.take(slice(first, first + size))
            real = token < members.length[:, None]
            positions = (members.start[:, None] + token) * real
            padded = inputs.at(positions // max(1, out.size(1)), positions % max(1, out.size(1)))
            result = self._run_group(x, _Group(members, padded, real, _parents(x, members, token, real)))
            staged[torch.where(real, positions, problem.tokens)] = result.to(out.dtype)
        out.copy_(staged[:-1].view(out.shape))

    def _run_group(self, x: Operands, group: _Group) -> Tensor:
        """Return the output, `[rows, T, HV, V]`."""
        carry = Carry.load(x, self.problem, group.rows, on_host=self.on_host)
        out = carry.states.new_empty(group.inputs.v.shape)
        if x.record_keys is None:
            self._verify_with_snapshots(x, group, carry, out)
        else:
            entries = Entries.of(x, self.problem, group.rows, on_host=self.on_host)
            run = self._verify_with_records if self.problem.options.phase == "verify" else self._decode_with_records
            run(x, group, entries, *entries.fold(carry), out)
        return finish(out, group.inputs, x, self.problem)

    def _verify_with_snapshots(self, x: Operands, group: _Group, carry: Carry, out: Tensor) -> None:
        problem, rows = self.problem, group.rows
        trail = _trail(group, carry)
        for index, token in enumerate(self._walk(x, group, carry, trail, out)):
            if x.snapshots is not None:
                where, has_room = _snapshot_place(x, x.snapshots, problem, rows, index)
                token.carry.save(x, problem, where, has_room & group.real[:, index], token=index, on_host=self.on_host)
        self._roll(x, rows, trail)

    def _roll(self, x: Operands, rows: Rows, trail: Tensor | None) -> None:
        problem = self.problem
        if problem.drafts is DraftMode.ROLLING:
            assert x.history is not None and trail is not None
            entry = torch.arange(trail.size(1) - 1, device=trail.device)
            kept = (entry < problem.conv_width - 2 + rows.length[:, None]) & (rows.length[:, None] > 0)
            where = rows.write_slot[:, None].expand_as(kept), entry.expand_as(kept)
            store(x.history.mT, where, trail[:, 1:], kept, on_host=self.on_host)

    def _verify_with_records(
        self, x: Operands, group: _Group, entries: Entries, carry: Carry, total: Tensor, out: Tensor
    ) -> None:
        trail = _trail(group, carry)
        entries.store_resumed(carry)
        total.masked_fill_(entries.flushes[:, None, None], 0.0)
        for index, token in enumerate(self._walk(x, group, carry, trail, out)):
            entries.record(index, token.terms, total, group.real[:, index])
            entries.record_window(index, token.carry.window, group.real[:, index])
        entries.record_drafts(
            group.parents, None if trail is None else trail[:, self.problem.conv_width - 1 :], group.real
        )
        entries.move_cursors()
        self._roll(x, group.rows, trail)

    def _decode_with_records(
        self, x: Operands, group: _Group, entries: Entries, carry: Carry, total: Tensor, out: Tensor
    ) -> None:
        problem, rows, trail = self.problem, group.rows, _trail(group, carry)
        for index, token in enumerate(self._walk(x, group, carry, trail, out)):
            entries.record(index, token.terms, total, ~entries.flushes & group.real[:, index])
        carry._replace(window=None).write_back(x, problem, rows, entries.flushes, on_host=self.on_host)
        if trail is not None:
            entries.store_window(conv.window_after(trail, rows.length, problem.conv_width - 1), rows.stores)
        entries.move_cursors()

    def _walk(self, x: Operands, group: _Group, carry: Carry, trail: Tensor | None, out: Tensor) -> Iterator[_Token]:
        """Advance `carry` in place, a token at a time, and fill `out` with the unscaled output."""
        problem, inputs, states = self.problem, group.inputs, carry.states
        (count, length), heads = group.real.shape, states.shape[:2]
        if length == 0:
            return
        if trail is not None:
            taps = conv.tap_entries(group.parents, problem.conv_width)
            inputs = conv.convolve(inputs, (conv.entries(trail, tap) for tap in taps.unbind(2)), x)
        tokens = activate(inputs, x, problem).masked(group.real)
        # A tree's tokens resume from any earlier state. Entry 0 is the one before them all.
        forked = [] if x.parents is None else [part for part in (states, carry.log2_kept) if part is not None]
        earlier = [part.expand(length, *part.shape).clone() for part in forked]
        for index, step in enumerate(recurrent.steps(tokens)):
            for part, kept in zip(forked, earlier, strict=True):
                kept[index] = part
                part.copy_(kept[group.parents[:, index] + 1, torch.arange(count, device=states.device)])
            carry.note_decay(tokens.log2_decay[:, index, None])
            result, update = (t.view(*heads, -1) for t in step.apply(states.view(-1, *states.shape[2:])))
            out[:, index] = result
            window = None if trail is None else conv.entries(trail, taps[:, index, 1:])
            carry.note_key(key := tokens.k[:, index].unflatten(0, heads), group.real[:, index])
            yield _Token(carry._replace(window=window), (key, update, tokens.log2_decay[:, index].unflatten(0, heads)))


def _parents(x: Operands, rows: Rows, token: Tensor, real: Tensor) -> Tensor:
    chain = (token - 1).expand_as(real)
    if x.parents is None:
        return chain
    return torch.where(real & (token > 0), x.parents[rows.number, : len(token)], chain)


def _trail(group: _Group, carry: Carry) -> Tensor | None:
    return None if carry.window is None else conv.trail_of(carry.window, group.inputs)


def _snapshot_place(
    x: Operands, snapshots: Tensor, problem: Problem, rows: Rows, token: int
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Where each row's state after `token` goes, and whether that place exists."""
    options = problem.options
    named = rows.number if x.snapshot_slots is None else x.snapshot_slots[rows.number].long()
    if problem.table_width:
        return (named[:, token],), names_a_slot(named[:, token], snapshots, options.snapshot_null_zero)
    column = rows.length - 1 - token if options.newest_first else torch.full_like(named, token)
    return (named, column), names_a_slot(named, snapshots, False) & (column < problem.snapshots)
