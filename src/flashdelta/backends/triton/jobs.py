"""The tables of work that the schedule writes and the prefill kernels trust.

A *job* is one head of a run of one row's tokens, which one program carries a state through. A *carry* is an fp32
matrix in scratch memory that passes from one job to another.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ...spec.problem import Problem
from ..gpu.launch import Pointer
from ..gpu.program import Program

# A job's kind says where its state comes from and goes.
EMPTY = tl.constexpr(0)
WHOLE = tl.constexpr(1)  # source slot -> target slot
FIRST = tl.constexpr(2)  # source slot -> carry
RESUMED = tl.constexpr(3)  # carry -> target slot
LOCAL = tl.constexpr(4)  # zeros -> carry
TRANSITION = tl.constexpr(5)  # identity -> carry, transposed; no values are written

# kind, first token, tokens, head, source, target, first token with output, first chunk, the slot that its row resumed
# from, and room to keep it aligned
JOB_FIELDS = tl.constexpr(12)
_USED_FIELDS = tl.constexpr(9)
NO_OUTPUT = tl.constexpr(2**31 - 1)
RELAY = tl.constexpr(-2)  # in place of a slot: the row goes on in another window. Other negative slots are null
OVERWRITTEN = tl.constexpr(-2)  # in place of the slot that a row resumed from: another job may be writing it


@dataclass(frozen=True, slots=True)
class Jobs:
    """One launch's table. An empty job follows the last."""

    table: Pointer
    count: int


def new_jobs(program: Program, problem: Problem, lanes: int) -> tuple[Jobs, Jobs]:
    """The tables of both passes. Beyond a job for each row and head, they have spare ones for `split` to fill."""
    counts = (problem.rows + 2 * lanes) * problem.value_heads, lanes * problem.value_heads
    first, second = (Jobs(program.scratch(torch.int32, count + 1, JOB_FIELDS.value), count) for count in counts)
    return first, second


def carry_shape(problem: Problem) -> tuple[int, int, int]:
    """By head. A carry has room for a state's V rows or a transition's K."""
    return problem.value_heads, max(problem.key_dim, problem.value_dim), problem.key_dim


@triton.jit
def load_job(table: tl.tensor, index: tl.tensor) -> tl.tuple:
    fields: tl.tuple = ()
    for field in tl.static_range(_USED_FIELDS):
        fields += (tl.load(table + index * JOB_FIELDS + field),)
    return fields


@triton.jit
def store_job(table: tl.tensor, index: tl.tensor, fields: tl.tuple, mask: tl.tensor) -> None:
    for field in tl.static_range(_USED_FIELDS):
        tl.store(table + index * JOB_FIELDS + field, fields[field], mask)


@triton.jit
def carry_rows(
    carries: tl.tensor, index: tl.tensor, head: tl.tensor, heads: tl.tensor, rows: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Where some rows of a carry start."""
    ROWS: tl.constexpr = SHAPE.key_dim if SHAPE.key_dim > SHAPE.value_dim else SHAPE.value_dim
    return carries + ((index * heads + head) * ROWS + rows) * SHAPE.key_dim
