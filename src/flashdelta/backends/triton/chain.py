"""Composes the summaries of a split row's parts into the state at each cut. See `split`."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from ..device import Device
from ..gpu.counts import cdiv
from ..gpu.launch import Pointer
from ..gpu.views import Views
from .addressing import within
from .arithmetic import dot
from .jobs import carry_rows
from .launch import Launch, follow_previous_kernel
from .tiling.rule import chain_setting
from .variant import dot_precision


@dataclass(frozen=True, slots=True)
class _Shape:
    key_dim: int
    value_dim: int
    block: int  # keys at a time
    blocks: int
    values: int  # state rows in one program
    stages: int
    precision: str


def chain_launch(views: Views, device: Device, links: Pointer, rows: int, carries: Pointer) -> Launch:
    """`links` holds, for each of these rows and each head, its first lane and the summaries that follow it."""
    problem = views.problem
    block, warps, stages = chain_setting(problem.key_dim, device)
    blocks = cdiv(problem.key_dim, block)
    values = 16 if problem.value_heads * problem.value_dim <= 16 * device.multiprocessors else 32
    precision = dot_precision(device, exact=True)
    if device.is_gpu and views.dtype("q") != torch.float32:
        precision = "bf16x3"  # faster, and still far finer than the summaries
    shape = _Shape(problem.key_dim, problem.value_dim, block, blocks, values, stages, precision)
    return Launch(
        chain_kernel,
        grid=(rows * problem.value_heads, cdiv(problem.value_dim, values)),
        pointers=(links, carries),
        arguments=(problem.value_heads, shape),
        warps=warps,
    )


@triton.jit
def _tile(rows: tl.tensor, is_row: tl.tensor, BLOCK: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """The addresses and mask of one block of keys of some rows, transposed."""
    keys = BLOCK * SHAPE.block + tl.arange(0, SHAPE.block)
    return rows[None, :] + keys[:, None], is_row[None, :] & within(keys, SHAPE.key_dim, SHAPE.block)[:, None]


@triton.jit
def chain_kernel(
    links: tl.tensor, carries: tl.tensor, heads: tl.tensor, SHAPE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    follow_previous_kernel(OVERLAP)
    BLOCKS: tl.constexpr = SHAPE.blocks
    first_lane, count = tl.load(links + 2 * tl.program_id(0)), tl.load(links + 2 * tl.program_id(0) + 1)
    if count == 0:
        return
    head = tl.program_id(0) % heads
    values = tl.program_id(1) * SHAPE.values + tl.arange(0, SHAPE.values)
    is_value = within(values, SHAPE.value_dim, SHAPE.values)

    # The state is transposed, which makes the large transition the operand that goes straight to registers.
    state: tl.tuple = ()
    for i in tl.static_range(BLOCKS):
        pointers, mask = _tile(carry_rows(carries, 2 * first_lane, head, heads, values, SHAPE), is_value, i, SHAPE)
        state += (tl.load(pointers, mask, 0.0),)
    for lane in tl.range(first_lane + 1, first_lane + 1 + count, num_stages=SHAPE.stages):
        following: tl.tuple = ()
        for j in tl.static_range(BLOCKS):
            pointers, mask = _tile(carry_rows(carries, 2 * lane, head, heads, values, SHAPE), is_value, j, SHAPE)
            total = tl.load(pointers, mask, 0.0)
            keys = j * SHAPE.block + tl.arange(0, SHAPE.block)
            rows = carry_rows(carries, 2 * lane + 1, head, heads, keys, SHAPE)
            for i in tl.static_range(BLOCKS):
                transition, is_entry = _tile(rows, within(keys, SHAPE.key_dim, SHAPE.block), i, SHAPE)
                total = dot(tl.load(transition, is_entry, 0.0).T, state[i], SHAPE, total)
            tl.store(pointers, total, mask)
            following += (total,)
        state = following
