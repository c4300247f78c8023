"""Feeds a call's rows to the recurrence on the host, where offsets and slots can be read.

A small call's time goes to the count of its tensor operations, views included, and a large one's to passes over the
states. So rows are sorted out in Python, and fp32 states are updated where they lie.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem
from . import checkpoints, conv, host_states
from .carry import Carry, load_window
from .host_groups import Group, depend_on_values, groups_of
from .host_rows import NO_SLOT
from .schedule import Schedule
from .stores import swap_layout
from .tokens import STATE_TOKENS, Inputs, activate, as_batch, finish, token_major, with_two_token_axes


class HostSchedule:
    """The arguments are those of `Schedule`. Where `step` is 1, `advance` has those of `recurrent.advance`."""

    def __init__(self, x: Operands, problem: Problem, *, advance: Callable[..., Tensor], step: int, window: int):
        self.problem, self.advance, self.step, self.window = problem, advance, step, window
        self.fixed = None if depend_on_values(x, problem) or not problem.rows else self._plan(x)

    def run(self, x: Operands) -> None:
        problem = self.problem
        groups, has_gaps = self.fixed or self._plan(x)
        if padding := self._padding(groups):
            Schedule(problem, advance=self.advance, step=self.step, window=self.window).run_padded(x, *padding)
            return
        if has_gaps:
            x.out.zero_()
        inputs, out = Inputs.of(x, problem), with_two_token_axes(x.out, problem)
        for group in groups:
            if problem.row_tokens is None:
                self._run_group(x, group, inputs.as_batch(*group.stretch), as_batch(out, *group.stretch))
            else:
                self._run_group(x, group, inputs, out)

    def _padding(self, groups: list[Group]) -> tuple[int, int] | None:
        """The length to pad to and the rows to run at once, where that costs less than running the groups in turn."""
        problem = self.problem
        if len(groups) <= 2 or self.step == 1 or problem.snapshots or problem.row_tokens is not None:
            return None
        longest = max(group.stretch.length for group in groups)
        size = self.window // (problem.value_heads * max(longest, STATE_TOKENS))
        is_cheaper = longest > 0 and size >= 3 and 2 * problem.rows < size * len(groups)
        return (longest, size) if is_cheaper else None

    def _plan(self, x: Operands) -> tuple[list[Group], bool]:
        """The groups, and whether any token is in none of them."""
        groups = list(groups_of(x, self.problem, step=self.step, window=self.window))
        return groups, sum(len(group.reads) * group.stretch.length for group in groups) < self.problem.tokens

    def _run_group(self, x: Operands, group: Group, given: Inputs, out: Tensor) -> None:
        """`given` and `out` are those of the group's whole stretch."""
        problem = self.problem
        window = self._load_window(x, group) if problem.conv_width else None
        carry = None if group.block else Carry.of(self._load_states(x, group), window, x, problem)
        blocks, origins = self._open_states(x, group) if carry is None else ([carry.states.flatten(0, 1)], [])
        is_whole = len(group.windows) == 1 and len(group.reads) == group.stretch.rows
        for start, end in group.windows:
            inputs = given if is_whole else given.at(group.members, slice(start, end))
            if window is not None:
                inputs, trail = conv.convolve_chain(window, inputs, x)
                window = trail[:, end - start :]
            tokens = activate(inputs, x, problem)
            advance = functools.partial(self.advance, origins=origins) if origins and start == 0 else self.advance
            result = token_major(advance(tokens, *blocks), problem.value_heads)
            if is_whole:
                finish(result, inputs, x, problem, out)
            else:
                out[group.members, start:end] = finish(result, inputs, x, problem).to(out.dtype)
            if carry is not None:
                carry.note_key(tokens.k[:, -1])
                carry.note_decay(tokens.log2_decay)
                if group.rows is not None and end in group.stops:
                    position = torch.full_like(group.rows.length, end)
                    checkpoints.save(x, problem, group.rows, position, carry._replace(window=window), on_host=True)
        if carry is not None:
            host_states.store(x.target, group.writes, swap_layout(carry.rounded(x, x.target, None).states, problem))
        if window is not None and x.history is not None:
            host_states.store(self._windows(x.history), group.writes, window)

    def _open_states(self, x: Operands, group: Group) -> tuple[list[Tensor], list[Tensor]]:
        """Views of the target, and those of the states that they start from unless they hold these already."""
        fresh = [write for read, write in zip(group.reads, group.writes, strict=True) if read == NO_SLOT]
        if x.source is None or x.source is x.target:
            host_states.clear(x.target, group.writes if x.source is None else fresh)
            return self._blocks(x.target, group), []
        blocks, origins = self._blocks(x.target, group), self._blocks(x.source, group)
        if self.step == 1 and group.windows and not fresh:
            return blocks, origins
        for block, origin in zip(blocks, origins, strict=True):
            block.copy_(origin)
        host_states.clear(x.target, fresh)
        return blocks, []

    def _blocks(self, states: Tensor, group: Group) -> list[Tensor]:
        """`[rows * HV, K, V]` each."""
        runs = [group.writes[first : first + group.block] for first in range(0, len(group.writes), group.block)]
        return [swap_layout(host_states.view_of(states, run).flatten(0, 1), self.problem) for run in runs]

    def _load_states(self, x: Operands, group: Group) -> Tensor:
        if x.source is None:
            return x.v.new_zeros(self.problem.state_shape(len(group.reads)), dtype=torch.float32)
        return host_states.load(x.source, group.reads)

    def _load_window(self, x: Operands, group: Group) -> Tensor:
        problem = self.problem
        if group.rows is not None:
            return load_window(x, problem, group.rows)
        if x.history is None:
            return x.v.new_zeros(len(group.reads), problem.conv_width - 1, problem.channels, dtype=torch.float32)
        return host_states.load(self._windows(x.history), group.reads)

    def _windows(self, history: Tensor) -> Tensor:
        """`[slots, W - 1, C]`."""
        size = self.problem.conv_width - 1
        return (history if history.size(2) == size else history[..., :size]).mT
