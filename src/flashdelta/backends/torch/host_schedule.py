"""Feeds a call's rows to the recurrence on the host, where offsets and slots can be read.

A small call's time goes to the count of its tensor operations, views included, and a large one's to passes over the
states. So rows are sorted out in Python, null ones are left out, and fp32 states are updated where they lie.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...call import Operands, Problem
from . import checkpoints, conv, host_states
from .carry import Carry, load_window
from .host_rows import NO_SLOT, HostRows, as_index, is_run
from .rows import Rows
from .stores import swap_layout
from .tokens import STATE_TOKENS, Inputs, activate, as_batch, finish, token_major, with_two_token_axes

# From this many entries on, a state costs less to step on its own than to gather with others and scatter back.
_LARGE_STATE = 2**16


class _Batch(NamedTuple):
    """Rows of one length, from the call's row `first` on. Its tensors are `[rows, T, ...]`."""

    first: int
    inputs: Inputs
    out: Tensor


class HostSchedule:
    """How one problem is cut up. The arguments are those of `Schedule`.

    Where `step` is 1, `advance` must also take the states in several blocks.
    """

    def __init__(self, x: Operands, problem: Problem, *, advance: Callable[..., Tensor], step: int, window: int):
        self.problem, self.advance, self.step, self.window = problem, advance, step, window
        self.states_at_once = max(1, window // (problem.value_heads * STATE_TOKENS))
        self.may_view = x.target.dtype == torch.float32 and not problem.snapshots
        self.slots_adjoin = x.target.stride(0) == problem.value_heads * x.target.stride(1)
        self.steps_apart = step == 1 and problem.value_heads * problem.key_dim * problem.value_dim >= _LARGE_STATE
        indices = x.cu_seqlens, x.slots, x.write_slots, x.has_state
        self.fixed_rows = HostRows.of(x, problem) if problem.rows and all(t is None for t in indices) else None

    def run(self, x: Operands) -> None:
        problem = self.problem
        rows = self.fixed_rows or HostRows.of(x, problem)
        inputs, out = Inputs.of(x, problem), with_two_token_axes(x.out, problem)
        # Checkpoints and rolling histories are addressed as they are off the host.
        masked = Rows.of(x, problem) if problem.snapshots or problem.table_width else None
        if problem.row_tokens is not None:
            self._run_batch(x, rows, masked, _Batch(0, inputs, out))
            return
        # Rows of one length lie back to back exactly when they agree on where row 0 would start.
        spans = enumerate(zip(rows.starts, rows.lengths, strict=True))
        first = written = 0
        for (length, _), stretch in itertools.groupby((length, start - row * length) for row, (start, length) in spans):
            count = len(list(stretch))
            start = rows.starts[first] if length else written
            if written < start:
                out[:, written:start] = 0
            if length or max(rows.writes[first : first + count]) != NO_SLOT:
                place = start, count, length
                self._run_batch(x, rows, masked, _Batch(first, inputs.as_batch(*place), as_batch(out, *place)))
            first, written = first + count, start + count * length
        if written < problem.tokens:
            out[:, written:] = 0

    def _run_batch(self, x: Operands, rows: HostRows, masked: Rows | None, batch: _Batch) -> None:
        count, length, heads, _ = batch.out.shape
        numbers = range(batch.first, batch.first + count)
        live = [row for row in numbers if rows.lengths[row] or rows.writes[row] != NO_SLOT]
        if len(live) < count:
            batch.out.zero_()
        in_place = bool(live) and self._can_view(rows, live)
        size = self.states_at_once
        if in_place and self.step == 1:  # no state is scratch, so only the tokens count
            size = max(size, self.window // (heads * max(1, length)))
        for first in range(0, len(live), size):
            self._run_group(x, rows, masked, batch, live[first : first + size], in_place)

    def _can_view(self, rows: HostRows, live: list[int]) -> bool:
        writes = [rows.writes[row] for row in live]
        if (
            not self.may_view
            or NO_SLOT in writes
            or any(rows.reads[row] not in (rows.writes[row], NO_SLOT) for row in live)
        ):
            return False
        return self.steps_apart or len(live) == 1 or (self.slots_adjoin and is_run(writes))

    def _run_group(
        self, x: Operands, rows: HostRows, masked: Rows | None, batch: _Batch, group: list[int], in_place: bool
    ) -> None:
        """Rows of one length advance side by side."""
        problem, (count, length, heads, _) = self.problem, batch.out.shape
        reads, writes = [rows.reads[row] for row in group], [rows.writes[row] for row in group]
        members = None if masked is None else masked.take(as_index(group))
        window = self._load_window(x, reads, members) if problem.conv_width else None
        carry = None if in_place else Carry.of(self._load_states(x, reads), window, x, problem)
        blocks = self._view_states(x, reads, writes) if carry is None else [carry.states.flatten(0, 1)]
        stops = set() if members is None else checkpoints.possible_positions(x, problem, members, length, on_host=True)
        span = max(1, self.window // (len(group) * heads * self.step)) * self.step
        for start, end in itertools.pairwise(sorted({*range(0, length, span), *stops, length})):
            is_whole = len(group) == count and end - start == length
            place = None if is_whole else (as_index([row - batch.first for row in group]), slice(start, end))
            inputs = batch.inputs if place is None else batch.inputs.at(*place)
            if window is not None:
                inputs, trail = conv.convolve_chain(window, inputs, x)
                window = trail[:, end - start :]
            tokens = activate(inputs, x, problem)
            result = finish(token_major(self.advance(tokens, *blocks), heads), inputs, x, problem)
            if place is None:
                batch.out.copy_(result)
            else:
                batch.out[place] = result.to(batch.out.dtype)
            if carry is not None:
                carry.note_key(tokens.k[:, -1])
                if members is not None and end in stops:
                    position = torch.full_like(members.length, end)
                    checkpoints.save(x, problem, members, position, carry._replace(window=window), on_host=True)
        if carry is not None:
            host_states.store(x.target, writes, swap_layout(carry.rounded(x, x.target, None).states, problem))
        if window is not None and x.history is not None:
            host_states.store(self._history(x.history), writes, window.mT)

    def _view_states(self, x: Operands, reads: list[int], writes: list[int]) -> list[Tensor]:
        """Blocks of the target, `[rows * HV, K, V]` each. A large state is a block of its own, to stay in cache."""
        size = 1 if self.steps_apart else len(writes)
        blocks = (
            host_states.open_in_place(x.source, x.target, reads[first : first + size], writes[first : first + size])
            for first in range(0, len(writes), size)
        )
        return [swap_layout(block.view(-1, *block.shape[2:]), self.problem) for block in blocks]

    def _load_states(self, x: Operands, reads: list[int]) -> Tensor:
        if x.source is None:
            return x.v.new_zeros(self.problem.state_shape(len(reads)), dtype=torch.float32)
        return host_states.load(x.source, reads)

    def _load_window(self, x: Operands, reads: list[int], members: Rows | None) -> Tensor:
        problem = self.problem
        if members is not None:
            return load_window(x, problem, members)
        if x.history is None:
            return x.v.new_zeros(len(reads), problem.conv_width - 1, problem.channels, dtype=torch.float32)
        return host_states.load(self._history(x.history).mT, reads)

    def _history(self, history: Tensor) -> Tensor:
        size = self.problem.conv_width - 1
        return history if history.size(2) == size else history[..., :size]
