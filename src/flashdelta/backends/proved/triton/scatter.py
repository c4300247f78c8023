"""Copies snapshots from scratch memory to the cache, when the step is told not to write them there itself."""

import triton
import triton.language as tl

from ...gpu.views import Views
from ...triton.launch import Launch, follow_previous_kernel
from ..form import Form, Sizes
from .addressing import at
from .locate import locate, snapshot_place

_BLOCK = tl.constexpr(4096)


def scatter_launch(views: Views) -> Launch:
    problem = views.problem
    pointers, strides = views.bundle("staged snapshots snapshot_slots cu_seqlens slots accepted parents")
    grid = problem.rows * problem.value_heads, problem.row_tokens or problem.longest_row
    arguments = strides, Sizes.of(views), Form.of(views), tl.constexpr(problem.key_dim * problem.value_dim)
    return Launch(scatter_kernel, grid, pointers, arguments, warps=4)


@triton.jit
def scatter_kernel(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, FORM: tl.constexpr, MATRIX: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    follow_previous_kernel(OVERLAP)
    head, step = tl.program_id(0) % n.heads, tl.program_id(1)
    row = locate(x, s, n, tl.program_id(0) // n.heads, head, FORM)
    if step >= row.length:
        return
    place, column = snapshot_place(x, s, n, row, step, FORM)
    source = at(x.staged, s.staged, row.index, head) + column * s.staged[2]
    target = at(x.snapshots, s.snapshots, place, head) + column * s.snapshots[2]
    for block in range(0, MATRIX, _BLOCK):
        offsets = block + tl.arange(0, _BLOCK)
        mask = (offsets < MATRIX) & (place >= 0)
        tl.store(target + offsets, tl.load(source + offsets, mask), mask)
