"""One call at every size: the kernels that it can launch, and the most memory that it can need."""

from collections.abc import Iterator

from ...spec.operands import Operands
from ...spec.problem import Problem
from ..device import Device
from .counts import cdiv
from .routes import FEWEST_ROWS_TO_SORT, MANY_ROWS
from .runner import MakeProgram, staged_views, staging_offsets

# No choice of kernel changes beyond these.
_MOST_ROW_HEADS = 2**16
_MOST_TOKEN_HEADS = 2**24


def busy_work(device: Device) -> int:
    """The value heads, over a whole batch, from which a program for each fills the card."""
    return 8 * device.multiprocessors


def every_size(problem: Problem, device: Device) -> Iterator[Problem]:
    """Tiles change only between classes of work that span a factor of two, so doubling the rows finds them all.

    A class may have counts on both sides of one at which rows get claims, or at which the card is full.
    """
    limits = FEWEST_ROWS_TO_SORT, MANY_ROWS, cdiv(busy_work(device), problem.value_heads)
    sides = [max(rows - below, 1) for rows in limits for below in (0, 1)]
    for rows in sorted({*_ladder(1, 2, _MOST_ROW_HEADS // problem.value_heads), *sides}):
        for length in _row_lengths(problem, rows):
            yield problem.resized(rows, rows * length, None if problem.row_tokens is None else length)


def most_workspace(
    make_program: MakeProgram, x: Operands, problem: Problem, device: Device, *, max_tokens: int, max_rows: int
) -> int:
    """Scratch grows with the tokens. It need not grow with the rows, which choose the tiles."""
    views, staged = staged_views(x, problem)
    most = 0
    for rows in range(1, max_rows + 1):
        # Of the calls with this many tokens, packed ones are split the most.
        resized = problem.resized(rows, min(max_tokens, rows * _longest_row(x, problem, max_tokens)), None)
        most = max(most, staging_offsets(make_program(views.of(resized), device), staged, resized)[1])
    return most


def _ladder(first: int, factor: int, last: int) -> Iterator[int]:
    """Up to the first rung that reaches `last`."""
    yield first
    while first < last:
        first *= factor
        yield first


def _row_lengths(problem: Problem, rows: int) -> list[int]:
    """One token a row has kernels of its own. Long prompts add the split, and then windows."""
    if problem.options.phase == "prefill":
        return list(_ladder(1, 4, max(2, _MOST_TOKEN_HEADS // (rows * problem.value_heads))))
    if problem.options.phase == "commit":
        return [0]
    return [1] if problem.token_axes == 1 else [1, 2]


def _longest_row(x: Operands, problem: Problem, max_tokens: int) -> int:
    if x.cu_seqlens is not None:  # any number of tokens may be padding
        return max_tokens
    if problem.options.stores_before_tokens:
        return problem.longest_row
    return 1 if problem.token_axes == 1 else max_tokens
