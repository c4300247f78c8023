"""Feeds a call's rows to the recurrence, a bounded window of tokens at a time. Shapes alone steer it."""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from . import checkpoints, conv
from .carry import Carry
from .rows import Rows
from .tokens import STATE_TOKENS, Inputs, Tokens, activate, finish, token_major, with_two_token_axes


@dataclass(frozen=True, slots=True)
class Schedule:
    """How one problem is cut up.

    Attributes:
        advance: Runs a window of tokens, updates the states in place and returns the unscaled output.
        step: The tokens that `advance` takes at once. Rows are cut at multiples of it, and at checkpoints.
        window: The token-heads to hand to `advance` in one call.
    """

    problem: Problem
    _: KW_ONLY
    advance: Callable[[Tokens, Tensor], Tensor]
    step: int
    window: int

    def run(self, x: Operands) -> None:
        problem = self.problem
        rows, inputs, out = Rows.of(x, problem), Inputs.of(x, problem), with_two_token_axes(x.out, problem)
        if problem.row_tokens is not None and x.snapshot_positions is None:
            self._run_batch(x, rows, inputs, out)
        else:
            self._run_by_pieces(x, rows, inputs, out)

    def run_padded(self, x: Operands, length: int, group: int) -> None:
        """Packed rows of up to `length` tokens advance side by side on the host, `group` at a time."""
        problem = self.problem
        rows, inputs, out = Rows.of(x, problem), Inputs.of(x, problem), with_two_token_axes(x.out, problem)[0].zero_()
        token = torch.arange(length, device=out.device)
        for first in range(0, problem.rows, group):
            members = rows.take(slice(first, first + group))
            real = token < members.length[:, None]
            positions = (members.start[:, None] + token) * real
            carry = Carry.load(x, problem, members, on_host=True)
            result, carry = self._advance(x, inputs.at(0, positions), carry, real)
            out[positions[real]] = result[real].to(out.dtype)
            carry.write_back(x, problem, members, members.stores, on_host=True)

    def _run_batch(self, x: Operands, rows: Rows, inputs: Inputs, out: Tensor) -> None:
        """Rows of one length advance side by side."""
        problem = self.problem
        count, length, heads = out.shape[:3]
        group = min(count, max(1, self.window // (heads * STATE_TOKENS)))
        span = max(1, self.window // (group * heads * self.step)) * self.step
        for first in range(0, count, group):
            batch = slice(first, first + group)
            members = rows.take(batch)
            null = (members.length == 0)[:, None, None, None]
            carry = Carry.load(x, problem, members, on_host=False)
            stops = checkpoints.stops(x, problem, members, length)
            for start, end in itertools.pairwise(sorted({*range(0, length, span), *stops, length})):
                result, carry = self._advance(x, inputs.at(batch, slice(start, end)), carry)
                out[batch, start:end] = result.masked_fill_(null, 0.0)
                if end in stops:
                    position = torch.full_like(members.length, end)
                    checkpoints.save(x, problem, members, position, carry, on_host=False)
            carry.write_back(x, problem, members, members.stores, on_host=False)

    def _run_by_pieces(self, x: Operands, rows: Rows, inputs: Inputs, out: Tensor) -> None:
        """Without reading offsets or positions, run as many pieces of up to a step as any could need."""
        problem = self.problem
        whole = Carry.load(x, problem, rows, on_host=False)
        staged = out.new_zeros(problem.tokens + 1, *out.shape[2:])  # its last token takes the masked outputs
        length = max(1, out.size(1))
        for row, positions, real in zip(*self._pieces(x, rows), strict=True):
            carry = Carry._make(None if part is None else part[row] for part in whole)
            owned = (positions * real)[None]
            result, carry = self._advance(x, inputs.at(owned // length, owned % length), carry, real[None])
            for part, advanced in zip(whole, carry, strict=True):
                if part is not None and advanced is not None:
                    part[row] = torch.where(real[0], advanced, part[row])
            staged[torch.where(real, positions, problem.tokens)] = result[0].to(out.dtype)
            if problem.snapshots:
                done = (positions[0] + real.sum() - rows.start[row]) * real[0]
                checkpoints.save(x, problem, rows.take(row), done, carry, on_host=False)
        out.copy_(staged[:-1].view(out.shape))
        whole.write_back(x, problem, rows, rows.stores, on_host=False)

    def _pieces(self, x: Operands, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Each piece's row, a step of tokens from its first, and which of those it owns. Spare pieces own none."""
        problem, tokens, device = self.problem, self.problem.tokens, rows.start.device
        token = torch.arange(tokens, device=device)
        owner = torch.searchsorted((rows.start + rows.length).cummax(0).values, token, right=True)
        owner.clamp_max_(problem.rows - 1)
        offset = token - rows.start[owner]
        is_cut = torch.cat((offset % self.step == 0, offset.new_zeros(1, dtype=torch.bool)))
        if problem.snapshots:
            saved = checkpoints.positions_of(x, problem, rows, problem.snapshots)
            is_inside = (saved > 0) & (saved < rows.length[:, None])
            is_cut.index_fill_(0, torch.where(is_inside, rows.start[:, None] + saved, tokens).flatten(), True)
        is_first = is_cut[:-1] & (offset >= 0) & (offset < rows.length[owner])
        most = min(tokens, tokens // self.step + problem.rows * (1 + problem.snapshots))
        firsts = torch.cat((torch.where(is_first, token, tokens).sort().values, token.new_full((1,), tokens)))
        first, following = firsts[:most, None], firsts[1 : most + 1, None]
        row, positions = owner[first.clamp_max(tokens - 1)], first + torch.arange(self.step, device=device)
        return row, positions, positions < torch.minimum(following, rows.start[row] + rows.length[row])

    def _advance(self, x: Operands, inputs: Inputs, carry: Carry, real: Tensor | None = None) -> tuple[Tensor, Carry]:
        """Return the output, `[rows, T, HV, V]`, and the carry after the `real` tokens. States change in place."""
        problem, states, window, length = self.problem, carry.states, carry.window, inputs.q.size(1)
        if window is not None:
            inputs, trail = conv.convolve_chain(window, inputs, x)
            window = trail[:, length:] if real is None else conv.window_after(trail, real.sum(1), window.size(1))
        tokens = activate(inputs, x, problem)
        tokens = tokens if real is None else tokens.masked(real)
        carry.note_decay(tokens.log2_decay)
        result = self.advance(tokens, states.view(-1, *states.shape[2:]))
        if real is None:
            carry.note_key(tokens.k[:, -1])
        elif carry.key is not None:
            keys, rows = tokens.k.unflatten(0, states.shape[:2]), torch.arange(len(real), device=real.device)
            carry.note_key(keys[rows, :, real.sum(1) - 1], real[:, 0])
        out = finish(token_major(result, problem.value_heads), inputs, x, problem)
        return out, carry._replace(window=window)
