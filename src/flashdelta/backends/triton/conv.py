"""The short convolution and its history: helpers for the fused step, and a kernel of its own for everything else."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device import Device
from ..gpu.counts import cdiv, least, most
from ..gpu.form import Form, Sizes
from ..gpu.views import Views
from .addressing import at
from .arithmetic import store
from .launch import Launch, follow_previous_kernel
from .locate import Row, locate, parent_of, snapshot_place
from .rule import sigmoid
from .tiling.setting import padded
from .variant import Variant

_TOKENS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 64
_POINTERS = (
    "q k v convolved cu_seqlens slots write_slots has_state accepted parents conv_weight conv_bias history "
    "snapshot_history snapshot_slots snapshot_positions marks journal_inputs"
)


class Channels(NamedTuple):
    """Some channels of one head of q, k or v."""

    pointers: tl.tensor  # at the row's first token
    token_stride: tl.tensor
    indices: tl.tensor  # among the convolution's channels
    mask: tl.tensor


@triton.jit
def channels_of(
    tensor: tl.tensor,
    strides: tl.tuple,
    row: Row,
    head: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> Channels:
    return Channels(at(tensor, strides, row.start, head) + offsets, strides[0], first + offsets, mask)


@triton.jit
def earlier_inputs(x: tl.tuple, s: tl.tuple, row: Row, part: Channels, FORM: tl.constexpr) -> tl.tuple:
    """The inputs before a row's first token, newest first: those on the journal's path, then the pool's."""
    WINDOW: tl.constexpr = FORM.window
    inputs: tl.tuple = ()
    path, recorded = row.path, 0
    for back in tl.static_range(WINDOW):
        value = tl.zeros(part.indices.shape, tl.float32)
        if x.history is not None:
            entry = (row.history_offset + WINDOW - 1 - back + recorded) * s.history[2]
            pointers = at(x.history, s.history, row.history, part.indices) + entry
            value = tl.load(pointers, part.mask & (row.history >= 0) & (path == 0), 0.0).to(tl.float32)
        if x.journal_inputs is not None:
            records = tl.arange(0, 64)
            newest = tl.max(tl.where((path >> records) & 1 != 0, records, -1))
            pointers = at(x.journal_inputs, s.journal_inputs, row.home, newest) + part.indices
            value += tl.load(pointers, part.mask & (newest >= 0), 0.0).to(tl.float32)
            path &= (tl.full([], 1, tl.int64) << tl.maximum(newest, 0)) - 1
            recorded += (newest >= 0).to(tl.int32)
        inputs += (value,)
    return inputs


@triton.jit
def input_at(part: Channels, earlier: tl.tuple, step: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(part.pointers + step * part.token_stride, part.mask & mask & (step >= 0), 0.0).to(tl.float32)
    for back in tl.static_range(len(earlier)):
        value = tl.where(step == -1 - back, earlier[back], value)
    return value


@triton.jit
def convolved(x: tl.tuple, s: tl.tuple, row: Row, part: Channels, earlier: tl.tuple, step: tl.tensor) -> tl.tensor:
    """The activated convolution at one step, or at a column of them."""
    WIDTH: tl.constexpr = len(earlier) + 1
    total, is_token = 0.0, step < row.length
    if x.conv_bias is not None:
        total = tl.load(x.conv_bias + part.indices, part.mask, 0.0).to(tl.float32)
    for back in tl.static_range(WIDTH):
        weight = tl.load(x.conv_weight + part.indices * WIDTH + (WIDTH - 1 - back), part.mask, 0.0).to(tl.float32)
        total += weight * input_at(part, earlier, step, is_token)
        step = parent_of(x, s, row, step)
    return total * sigmoid(total)


@triton.jit
def _store_window(
    x: tl.tuple,
    s: tl.tuple,
    row: Row,
    part: Channels,
    earlier: tl.tuple,
    step: tl.tensor,
    entries: tl.tensor,
    stride: tl.tensor,
) -> None:
    for back in tl.static_range(len(earlier)):
        store(entries + (len(earlier) - 1 - back) * stride, input_at(part, earlier, step, True), part.mask)
        step = parent_of(x, s, row, step)


@triton.jit
def save_inputs(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: Row, part: Channels, FORM: tl.constexpr) -> None:
    """Write what later calls need of these channels. No other program may still have to read them."""
    earlier = earlier_inputs(x, s, row, part, FORM)
    tl.debug_barrier()
    if row.target >= 0:
        entries = at(x.history, s.history, row.target, part.indices)
        last = tl.full([], -1, tl.int32) if FORM.verifies else row.length - 1
        _store_window(x, s, row, part, earlier, last, entries, s.history[2])
    if x.journal_inputs is not None:
        for step in range(tl.where(row.first_record >= 0, row.length, 0)):
            pointers = at(x.journal_inputs, s.journal_inputs, row.home, row.first_record + step) + part.indices
            store(pointers, input_at(part, earlier, step, True), part.mask)
    elif FORM.verifies and FORM.rolling:
        for entry in range(tl.where(row.length > 0, row.length + FORM.window - 1, 0)):
            pointers = at(x.history, s.history, row.home, part.indices) + entry * s.history[2]
            store(pointers, input_at(part, earlier, entry + 1 - FORM.window, True), part.mask)
    elif FORM.verifies and x.snapshot_history is not None:
        for step in range(row.length):
            place, column = snapshot_place(x, s, n, row, step, FORM)
            if place >= 0:
                strides = s.snapshot_history
                window = at(x.snapshot_history, strides, place, part.indices) + column * strides[3]
                _store_window(x, s, row, part, earlier, step, window, strides[2])


@triton.jit
def _save_checkpoint(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    row: Row,
    part: Channels,
    earlier: tl.tuple,
    column: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    position = (column + 1) * tl.cast(n.snapshot_every, tl.int64)
    if x.snapshot_positions is not None:
        position = tl.load(at(x.snapshot_positions, s.snapshot_positions, row.index, column)).to(tl.int64)
        for later in range(column + 1, n.snapshots):  # the last column to name a position gets it
            is_taken = tl.load(at(x.snapshot_positions, s.snapshot_positions, row.index, later)) == position
            position = tl.where(is_taken, 0, position)
    slot = snapshot_place(x, s, n, row, column, FORM)[0]
    if (slot >= 0) & (position > 0) & (position <= row.length) & (position % n.snapshot_every == 0):
        window = at(x.snapshot_history, s.snapshot_history, slot, part.indices)
        _store_window(x, s, row, part, earlier, position - 1, window, s.snapshot_history[2])


def conv_launch(views: Views, device: Device) -> Launch:
    """Writes `convolved`, `[tokens, C]`. Null rows' tokens stay unwritten."""
    problem = views.problem
    heads = 2 * problem.key_heads + problem.value_heads
    longest = problem.row_tokens or least(problem.tokens, problem.longest_row)
    room = _PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessors // (problem.rows * heads)
    # A draft's ancestors may reach the history from anywhere in its row, so only chains are shared out.
    shares = 1 if problem.options.phase == "verify" else least(cdiv(longest, _TOKENS), most(room, 16))
    is_one_token = problem.row_tokens == 1
    pointers, strides = views.bundle(_POINTERS)
    return Launch(
        conv_kernel,
        grid=(problem.rows * heads, most(shares, 1)),
        pointers=pointers,
        arguments=(
            strides,
            Sizes.of(views),
            Variant.of(views, device),
            Form.of(views),
            tl.constexpr(padded(max(problem.key_dim, problem.value_dim))),
            tl.constexpr(1 if is_one_token else _TOKENS),
        ),
        warps=1 if is_one_token else 2,
    )


@triton.jit
def conv_kernel(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    VARIANT: tl.constexpr,
    FORM: tl.constexpr,
    WIDEST: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    K: tl.constexpr = VARIANT.key_dim
    V: tl.constexpr = VARIANT.value_dim
    index, head = tl.program_id(0) // (2 * n.key_heads + n.heads), tl.program_id(0) % (2 * n.key_heads + n.heads)
    row = locate(x, s, n, index, 0, FORM)
    if not row.live:
        return
    offsets, value_head = tl.arange(0, WIDEST)[None, :], head - 2 * n.key_heads
    if head < n.key_heads:
        start, stride = at(x.q, s.q, row.start, head), s.q[0]
    elif value_head < 0:
        start, stride = at(x.k, s.k, row.start, head - n.key_heads), s.k[0]
    else:
        start, stride = at(x.v, s.v, row.start, value_head), s.v[0]
    first = tl.where(value_head < 0, head * K, 2 * n.key_heads * K + value_head * V)
    part = Channels(start + offsets, stride, first + offsets, offsets < tl.where(value_head < 0, K, V))

    # Only the first share's tokens use these, so that share alone may overwrite them.
    earlier = earlier_inputs(x, s, row, part, FORM)
    for block in range(tl.program_id(1) * TOKENS, row.length, tl.num_programs(1) * TOKENS):
        steps = block + tl.arange(0, TOKENS)[:, None]
        pointers = x.convolved + (row.start + steps) * s.convolved[0] + part.indices
        store(pointers, convolved(x, s, row, part, earlier, steps), part.mask & (steps < row.length))
    if x.snapshot_history is not None and not FORM.verifies:
        for column in range(tl.program_id(1), n.snapshots, tl.num_programs(1)):
            _save_checkpoint(x, s, n, row, part, earlier, column, FORM)
    if x.history is not None:  # noqa: SIM102 (the first test is made at compile time)
        if tl.program_id(1) == 0:
            save_inputs(x, s, n, row, part, FORM)
