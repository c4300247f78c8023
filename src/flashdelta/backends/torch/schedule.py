"""Feeds a call's rows to the recurrence, a bounded window of tokens at a time."""

import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ...call import Operands, Problem
from .rows import Rows, load_states, store_states
from .tokens import Tokens, activate, token_inputs, with_two_token_axes

# A state costs about as much memory as this many tokens.
_STATE_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Schedule:
    """How one problem is cut up.

    Attributes:
        advance: Runs a window of tokens, updates the states in place and returns the unscaled output.
        step: The tokens that `advance` takes at once. Rows are cut only at multiples of it.
        window: The token-heads to hand to `advance` in one call.
        on_host: Offsets and slots may be read. Otherwise control flow depends on shapes alone.
    """

    problem: Problem
    _: KW_ONLY
    advance: Callable[[Tokens, Tensor], Tensor]
    step: int
    window: int
    on_host: bool

    def run(self, x: Operands) -> None:
        problem = self.problem
        if problem.rows == 0 or len(x.target) == 0:
            x.out.zero_()
            return
        rows, inputs, out = Rows.of(x, problem), token_inputs(x, problem), with_two_token_axes(x.out, problem)
        if problem.row_tokens is not None:
            self._run_batch(x, rows, inputs, out)
        elif self.on_host:
            self._run_packed_as_batches(x, rows, inputs, out)
        else:
            self._run_packed_by_pieces(x, rows, inputs, out)

    def _run_batch(self, x: Operands, rows: Rows, inputs: list[Tensor], out: Tensor) -> None:
        """Rows of one length advance side by side."""
        problem = self.problem
        count, length, heads = out.shape[:3]
        group = min(count, max(1, self.window // (heads * _STATE_TOKENS)))
        span = max(1, self.window // (group * heads * self.step)) * self.step
        for first in range(0, count, group):
            members = rows.between(first, first + group)
            null = (members.length == 0)[:, None, None, None]
            may_be_null = not self.on_host or bool(null.any())
            states = load_states(x, problem, members, on_host=self.on_host)
            for start in range(0, length, span):
                window = slice(first, first + group), slice(start, start + span)
                result = self._advance(activate([t[window] for t in inputs], x, problem), states)
                out[window] = result.masked_fill_(null, 0.0) if may_be_null else result
            store_states(x, problem, members, states, on_host=self.on_host)

    def _run_packed_as_batches(self, x: Operands, rows: Rows, inputs: list[Tensor], out: Tensor) -> None:
        """Read the offsets, and run each stretch of rows of one length as a batch."""
        starts, lengths = rows.start.tolist(), rows.length.tolist()
        # Rows of one length lie back to back exactly when they agree on where row 0 would start.
        stretches = [
            (length, start - row * length) for row, (start, length) in enumerate(zip(starts, lengths, strict=True))
        ]
        first = written = 0
        for (length, _), stretch in itertools.groupby(stretches):
            count = len(list(stretch))
            start = starts[first] if length else written
            end = start + count * length
            out[:, written:start] = 0
            *batch, batch_out = (t[0, start:end].unflatten(0, (count, length)) for t in (*inputs, out))
            self._run_batch(x, rows.between(first, first + count), batch, batch_out)
            first, written = first + count, end
        out[:, written:] = 0

    def _run_packed_by_pieces(self, x: Operands, rows: Rows, inputs: list[Tensor], out: Tensor) -> None:
        """Without reading the offsets, run as many one-step pieces as any offsets could need."""
        problem = self.problem
        states = load_states(x, problem, rows, on_host=False)
        staged = out.new_zeros(problem.tokens + 1, *out.shape[2:])  # its last token takes the masked outputs
        for row, positions, real in zip(*self._pieces(rows), strict=True):
            tokens = activate([t[:, positions * real] for t in inputs], x, problem)
            state = states[row]
            result = self._advance(Tokens._make(torch.where(real[:, None], term, 0.0) for term in tokens), state)
            states[row] = torch.where(real[0], state, states[row])
            staged[torch.where(real, positions, problem.tokens)] = result[0].to(out.dtype)
        out.copy_(staged[:-1])
        store_states(x, problem, rows, states, on_host=False)

    def _pieces(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """Each piece's row, its token positions, and which of those the row owns. Spare pieces own none."""
        tokens, step, device = self.problem.tokens, self.step, rows.start.device
        counts = (rows.length + step - 1) // step
        ends = counts.cumsum(0)
        piece = torch.arange(min(tokens, tokens // step + len(counts)), device=device)[:, None]
        row = torch.searchsorted(ends, piece, right=True).clamp_max_(len(counts) - 1)
        offsets = (piece - (ends - counts)[row]) * step + torch.arange(step, device=device)
        return row, rows.start[row] + offsets, offsets < rows.length[row]

    def _advance(self, tokens: Tokens, states: Tensor) -> Tensor:
        """Update `[rows, HV, K, V]` states in place, and return the output as `[rows, T, HV, V]`."""
        result = self.advance(tokens, states.view(-1, *states.shape[2:])).mul_(self.problem.scale)
        return result.unflatten(0, states.shape[:2]).transpose(1, 2)
