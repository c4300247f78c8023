"""Writes each row's claim, which `gpu/routes.py` describes. `csrc/prefill/locate.cuh` routes rows by the same rules."""

import triton
import triton.language as tl

from ..gpu.form import Sizes
from ..gpu.routes import Route
from ..gpu.views import Views
from .addressing import CLAIM_FIELDS, at, is_draft_row, row_offsets
from .launch import Launch, follow_previous_kernel

_BLOCK = tl.constexpr(1024)
_OWN, _DECODE, _VERIFY = (tl.constexpr(route.value) for route in Route)


def claims_launch(views: Views) -> Launch:
    pointers, strides = views.bundle("claims cu_seqlens is_draft snapshot_positions")
    return Launch(claims_kernel, (1, 1), pointers, (strides, Sizes.of(views)), warps=8)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def claims_kernel(x: tl.tuple, s: tl.tuple, n: tl.tuple, OVERLAP: tl.constexpr) -> None:
    follow_previous_kernel(OVERLAP)
    claimed = tl.full([], 0, tl.int32)
    for block in range(0, n.rows + 1, _BLOCK):
        rows = block + tl.arange(0, _BLOCK)
        previous_ends = row_offsets(x, s, n, rows - 1, (rows > 0) & (rows <= n.rows))[1]
        first = tl.maximum(tl.associative_scan(previous_ends, 0, _larger), claimed)
        claimed = tl.max(first)
        start, end, in_range = row_offsets(x, s, n, rows, rows < n.rows)
        route = tl.where((end - start == 1) & (n.hands_over_decodes != 0), _DECODE, _OWN)
        if x.snapshot_positions is not None:
            for column in range(n.snapshots):
                position = tl.load(at(x.snapshot_positions, s.snapshot_positions, rows, column), rows < n.rows, 0)
                route = tl.where(position == 1, _OWN, route)
        route = tl.where(is_draft_row(x, s, n, rows), _VERIFY, route)
        claim = first, start, tl.where(in_range & (start >= first), route, _OWN)
        for field in tl.static_range(len(claim)):
            tl.store(x.claims + rows * CLAIM_FIELDS + field, claim[field], rows <= n.rows)
