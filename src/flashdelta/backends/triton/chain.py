"""Composes the summaries of a cut row's pieces into the state at each cut. See `schedule`."""

from dataclasses import dataclass

import triton
import triton.language as tl

from ...device import Device
from .arithmetic import dot
from .launch import Launch
from .schedule import LOCAL, PIECE_FIELDS, Schedule, carry_tile
from .variant import dot_precision, padded
from .views import Views

_ROWS = tl.constexpr(16)


@dataclass(frozen=True, slots=True)
class _Shape:
    key_dim: int
    value_dim: int
    keys: int
    columns: int  # of a transition matrix, at a time
    precision: str


def chain_launch(views: Views, device: Device, schedule: Schedule) -> Launch:
    problem = views.problem
    keys = padded(problem.key_dim)
    columns = max(16, min(keys, device.shared_memory // 8 // keys // 32 * 32))
    shape = _Shape(problem.key_dim, problem.value_dim, keys, 1 << columns.bit_length() - 1, dot_precision(device, exact=True))
    return Launch(
        chain_kernel,
        grid=(problem.value_heads * triton.cdiv(problem.value_dim, _ROWS.value), 1),
        pointers=(schedule.passes[0].table, schedule.carries),
        arguments=(problem.rows, problem.value_heads, schedule.cuts, shape),
        warps=8,
    )


@triton.jit
def chain_kernel(
    first_pass: tl.tensor, carries: tl.tensor, rows: tl.tensor, heads: tl.tensor, cuts: tl.tensor, SHAPE: tl.constexpr
) -> None:
    K: tl.constexpr = SHAPE.key_dim
    V: tl.constexpr = SHAPE.value_dim
    head = tl.program_id(0) % heads
    values = tl.program_id(0) // heads * _ROWS + tl.arange(0, _ROWS)
    keys = tl.arange(0, SHAPE.keys)
    is_value = (values < V)[:, None]
    for cut in range(1, cuts):
        if tl.load(first_pass + (rows + 2 * cut) * PIECE_FIELDS) == LOCAL:
            previous = carry_tile(carries, 2 * cut - 2, head, heads, values, K, V)
            state = tl.load(previous + keys[None, :], is_value & (keys < K)[None, :], 0.0)
            for block in range(0, K, SHAPE.columns):
                columns = block + tl.arange(0, SHAPE.columns)[None, :]
                transition = carry_tile(carries, 2 * cut + 1, head, heads, keys, K, V) + columns
                local = carry_tile(carries, 2 * cut, head, heads, values, K, V) + columns
                transition = tl.load(transition, (keys < K)[:, None] & (columns < K), 0.0)
                tl.store(local, dot(state, transition, SHAPE, tl.load(local, is_value & (columns < K), 0.0)), is_value & (columns < K))
            tl.debug_barrier()  # the next step reads what other threads have just stored
