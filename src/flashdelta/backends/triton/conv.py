"""The short convolution and its history: helpers for the fused step, and a kernel of its own for everything else."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..device import Device
from ..gpu.counts import cdiv, least, most
from ..gpu.form import Form, Sizes
from ..gpu.views import Views
from .addressing import at, claimed_before
from .arithmetic import store
from .launch import Launch, follow_previous_kernel
from .locate import Row, locate, parent_of, snapshot_place
from .ring import bit_length
from .rule import sigmoid
from .tiling.rule import needs_spill_guard
from .tiling.setting import padded
from .variant import Variant

_TOKENS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 128
_POINTERS = (
    "q k v convolved exact_k cu_seqlens slots write_slots has_state accepted parents conv_weight conv_bias history "
    "snapshot_history snapshot_slots snapshot_positions marks journal_inputs record_keys record_rows record_starts "
    "record_counts is_draft claims"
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
    """The inputs before a row's first token, newest first: a journal's accepted drafts, then the pool's."""
    WINDOW: tl.constexpr = FORM.window
    inputs: tl.tuple = ()
    path, recorded = tl.full([], 0, tl.int64) if x.journal_inputs is None else row.cursor.accepted, 0
    for back in tl.static_range(WINDOW):
        value = tl.zeros(part.indices.shape, tl.float32)
        if x.history is not None:
            entry = (row.history_offset + WINDOW - 1 - back + recorded) * s.history[2]
            pointers = at(x.history, s.history, row.history, part.indices) + entry
            value = tl.load(pointers, part.mask & (row.history >= 0) & (path == 0), 0.0).to(tl.float32)
        if x.journal_inputs is not None:
            newest = bit_length(path) - 1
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
    """The activated convolution at one step."""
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
def _convolve_run(
    x: tl.tuple, s: tl.tuple, row: Row, part: Channels, earlier: tl.tuple, first: tl.tensor, TOKENS: tl.constexpr
) -> None:
    """Some tokens in a row. Each input is loaded once, and all before the first store."""
    WINDOW: tl.constexpr = len(earlier)
    inputs: tl.tuple = ()
    for step in tl.static_range(-WINDOW, TOKENS):
        is_token = (first + step >= 0) & (first + step < row.length)
        inputs += (tl.load(part.pointers + (first + step) * part.token_stride, part.mask & is_token, 0.0),)
    taps: tl.tuple = ()
    for tap in tl.static_range(WINDOW + 1):
        taps += (tl.load(x.conv_weight + part.indices * (WINDOW + 1) + tap, part.mask, 0.0).to(tl.float32),)
    bias = 0.0 if x.conv_bias is None else tl.load(x.conv_bias + part.indices, part.mask, 0.0).to(tl.float32)
    for step in tl.static_range(TOKENS):
        total = bias
        for tap in tl.static_range(WINDOW + 1):
            value = inputs[step + tap].to(tl.float32)
            if step + tap < WINDOW:
                value = tl.where(first == 0, earlier[WINDOW - 1 - step - tap], value)
            total += taps[tap] * value
        token, result, mask = row.start + first + step, total * sigmoid(total), part.mask & (first + step < row.length)
        store(x.convolved + token * s.convolved[0] + part.indices, result, mask)
        if x.exact_k is not None:
            keys = part.indices - s.exact_k[0]  # they follow as many queries
            tl.store(x.exact_k + token * s.exact_k[0] + keys, result, mask & (keys >= 0) & (keys < s.exact_k[0]))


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
    if row.new_history >= 0:
        entries = at(x.history, s.history, row.new_history, part.indices)
        last = tl.full([], -1, tl.int32) if FORM.verifies else row.length - 1
        _store_window(x, s, row, part, earlier, last, entries, s.history[2])
    if FORM.verifies and x.journal_inputs is not None:
        for step in range(row.length):
            pointers = at(x.journal_inputs, s.journal_inputs, row.home, step) + part.indices
            store(pointers, input_at(part, earlier, step, True), part.mask)
    elif FORM.verifies and FORM.rolling:
        for entry in range(tl.where(row.length > 0, row.length + FORM.window - 1, 0)):
            pointers = at(x.history, s.history, row.home, part.indices) + entry * s.history[2]
            store(pointers, input_at(part, earlier, entry + 1 - FORM.window, True), part.mask)
    elif FORM.verifies and x.snapshot_history is not None:
        for step in range(row.length):
            if x.record_keys is None:
                place, column = snapshot_place(x, s, n, row, step, FORM)
            else:
                place, column = row.cursor.ring, tl.cast(step, tl.int64)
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
    least: tl.tensor,
    most: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Save a column's window, if its position is from `least` to `most`."""
    position = (column + 1) * tl.cast(n.snapshot_every, tl.int64)
    if x.snapshot_positions is not None:
        position = tl.load(at(x.snapshot_positions, s.snapshot_positions, row.index, column)).to(tl.int64)
    if (position >= least) & (position <= most):
        slot = snapshot_place(x, s, n, row, column, FORM)[0]
        if x.snapshot_positions is not None:
            for later in range(column + 1, n.snapshots):  # the last column to name a position gets it
                is_taken = tl.load(at(x.snapshot_positions, s.snapshot_positions, row.index, later)) == position
                slot = tl.where(is_taken, -1, slot)
        if slot >= 0:
            window = at(x.snapshot_history, s.snapshot_history, slot, part.indices)
            _store_window(x, s, row, part, earlier, position - 1, window, s.snapshot_history[2])


def conv_launch(views: Views, device: Device) -> Launch:
    """Writes `convolved`, `[tokens, C]`. Null rows' tokens stay unwritten.

    Some programs share each row. Among many rows, whose lengths may differ widely, each takes one piece of one.
    """
    problem = views.problem
    heads = 2 * problem.key_heads + problem.value_heads
    longest = problem.row_tokens or least(problem.tokens, problem.longest_row)
    room = _PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessors // (problem.rows * heads)
    # A draft's ancestors may reach the history from anywhere in its row, so only chains are shared out.
    shares = 1 if problem.options.phase == "verify" else least(cdiv(longest, _TOKENS), most(room, 16))
    tokens = 1 if problem.row_tokens == 1 or views.pointer["parents"] else _TOKENS
    widest = padded(max(problem.key_dim, problem.value_dim))
    by_pieces = tokens > 1 and problem.options.phase != "verify" and all(views.pointers("cu_seqlens claims"))
    grid = (
        ((problem.tokens // tokens + problem.rows) * heads, 1) if by_pieces else (problem.rows * heads, most(shares, 1))
    )
    pointers, strides = views.bundle(_POINTERS)
    return Launch(
        conv_kernel,
        grid=grid,
        pointers=pointers,
        arguments=(
            strides,
            Sizes.of(views),
            Variant.of(views, device),
            Form.of(views),
            tl.constexpr(widest),
            tl.constexpr(tokens),
            tl.constexpr(by_pieces),
        ),
        warps=cdiv(widest, 128),
        avoid_spills=needs_spill_guard(device),
    )


@triton.jit
def _row_of_piece(x: tl.tuple, s: tl.tuple, n: tl.tuple, piece: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Pieces are numbered through all tokens, with room for a partial one in each row."""
    low, high = tl.zeros_like(piece), n.rows
    while high - low > 1:
        middle = (low + high) // 2
        is_later = claimed_before(x, s, n, middle) // TOKENS + middle > piece
        low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
    return low


@triton.jit
def conv_kernel(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    VARIANT: tl.constexpr,
    FORM: tl.constexpr,
    WIDEST: tl.constexpr,
    TOKENS: tl.constexpr,
    BY_PIECES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    K: tl.constexpr = VARIANT.key_dim
    V: tl.constexpr = VARIANT.value_dim
    index, head = tl.program_id(0) // (2 * n.key_heads + n.heads), tl.program_id(0) % (2 * n.key_heads + n.heads)
    row = locate(x, s, n, _row_of_piece(x, s, n, index, TOKENS) if BY_PIECES else index, 0, FORM)
    share = index - row.start // TOKENS - row.index if BY_PIECES else tl.program_id(1)
    shares = tl.maximum(tl.cdiv(row.length, TOKENS), 1) if BY_PIECES else tl.num_programs(1)
    if ~row.live | (share < 0) | (share >= shares):
        return
    offsets, value_head = tl.arange(0, WIDEST), head - 2 * n.key_heads
    if head < n.key_heads:
        start, stride = at(x.q, s.q, row.start, head), s.q[0]
    elif value_head < 0:
        start, stride = at(x.k, s.k, row.start, head - n.key_heads), s.k[0]
    else:
        start, stride = at(x.v, s.v, row.start, value_head), s.v[0]
    first = tl.where(value_head < 0, head * K, 2 * n.key_heads * K + value_head * V)
    part = Channels(start + offsets, stride, first + offsets, offsets < tl.where(value_head < 0, K, V))

    # Only the first share's tokens and windows use these, so that share alone may overwrite them.
    earlier = earlier_inputs(x, s, row, part, FORM)
    for block in range(share * TOKENS, row.length, shares * TOKENS):
        if x.parents is None:
            _convolve_run(x, s, row, part, earlier, block, TOKENS)
        else:
            pointers = x.convolved + (row.start + block) * s.convolved[0] + part.indices
            store(pointers, convolved(x, s, row, part, earlier, block), part.mask)
    if x.snapshot_history is not None and not FORM.verifies:
        for column in range(share, n.snapshots, shares):
            _save_checkpoint(x, s, n, row, part, earlier, column, FORM.window, row.length, FORM)
        for column in range(tl.where(share == 0, n.snapshots, 0)):
            _save_checkpoint(x, s, n, row, part, earlier, column, 1, tl.minimum(FORM.window - 1, row.length), FORM)
    if x.history is not None:  # noqa: SIM102 (the first test is made at compile time)
        if share == 0:
            save_inputs(x, s, n, row, part, FORM)
