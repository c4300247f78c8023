"""One call at every size: the kernels that it can launch, and the most memory that it can need."""

import dataclasses
import math
from collections.abc import Iterator

from torch import Tensor

from ...spec.operands import OPERANDS, Operands
from ...spec.problem import Problem
from ..device import Device
from .program import aligned
from .runner import MakeProgram, staged_views

# No choice of kernel changes beyond these.
_MOST_ROW_HEADS = 2**16
_MOST_TOKEN_HEADS = 2**24


def load_every_size(make_program: MakeProgram, x: Operands, problem: Problem, device: Device) -> None:
    """Tiles change only between classes of work that span a factor of two, so doubling the rows finds them all."""
    views, _ = staged_views(x, problem)
    for rows in _ladder(1, 2, _MOST_ROW_HEADS // problem.value_heads):
        for length in _row_lengths(problem, rows):
            resized = _resized(problem, rows, rows * length, None if problem.row_tokens is None else length)
            program = make_program(dataclasses.replace(views, problem=resized), device)
            program.load(x.q.device, interpreted=device.interpreted)


def most_workspace(
    make_program: MakeProgram, x: Operands, problem: Problem, device: Device, *, max_tokens: int, max_rows: int
) -> int:
    """Scratch grows with the tokens. It need not grow with the rows, which choose the tiles."""
    views, staged = staged_views(x, problem)
    most = 0
    for rows in range(1, max_rows + 1):
        # Of the calls with this many tokens, packed ones are split the most.
        resized = _resized(problem, rows, min(max_tokens, rows * _longest_row(x, problem, max_tokens)), None)
        program = make_program(dataclasses.replace(views, problem=resized), device)
        copies = sum(aligned(_resized_bytes(name, tensor, resized)) for name, tensor in staged.items())
        most = max(most, program.scratch_bytes + copies)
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
    if problem.row_tokens == 0:  # a commit
        return [0]
    return [1] if problem.token_axes == 1 else [1, 2]


def _longest_row(x: Operands, problem: Problem, max_tokens: int) -> int:
    if problem.options.phase == "verify":
        return problem.longest_row
    return 1 if problem.token_axes == 1 and x.cu_seqlens is None else max_tokens


def _resized(problem: Problem, rows: int, tokens: int, row_tokens: int | None) -> Problem:
    longest_row = problem.longest_row if problem.options.phase == "verify" else tokens
    return dataclasses.replace(problem, rows=rows, tokens=tokens, row_tokens=row_tokens, longest_row=longest_row)


def _resized_bytes(name: str, tensor: Tensor, problem: Problem) -> int:
    if OPERANDS[name].kind == "tokens":
        return problem.tokens * math.prod(tensor.shape[problem.token_axes :]) * tensor.itemsize
    return problem.rows * tensor[0].nbytes if name == "source" else tensor.nbytes
