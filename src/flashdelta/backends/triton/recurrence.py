"""The recurrence, a token at a time, for decode, verify and commit. A program holds some rows of a state in registers.

Programs never wait for each other. Where several would share something that the step overwrites, one program takes
all their work in turn: a whole head for a norm or a cursor, and all of a key head's for a convolution's history.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from ..device import Device
from ..gpu.counts import cdiv
from ..gpu.form import Form, Sizes, spare_workers
from ..gpu.views import Views
from .addressing import at, is_own_row, load_state, store_state, within
from .arithmetic import store
from .conv import Channels, channels_of, convolved, earlier_inputs, input_at, save_inputs
from .launch import Launch, follow_previous_kernel
from .locate import Row, lineage, locate, parent_of, snapshot_place
from .norm import NORM_TOKENS, Norm, normalise
from .reports import POSITIVE_DECAY, report
from .ring import DRAFTS, GROUP, KEPT, LINEAGES, START, low_bits
from .rounding import OWN_STATE, may_dither, rounded
from .rule import (
    LOG2_DECAY_FLOOR,
    LOG2_E,
    at_least,
    decayed,
    erase_gate,
    inverse_norm,
    log2_decay,
    sum_of_squares,
    write_gate,
)
from .sharing import find_shared_slots
from .tiles import step_tiles
from .variant import Variant


@dataclass(frozen=True, slots=True)
class _Share:
    """What one program takes."""

    values: int  # state rows at a time
    tiles: int  # of that many rows, in a head
    whole_head: bool
    whole_group: bool
    unhoisted: bool


def recurrence_launch(views: Views, device: Device) -> Launch:
    problem = views.problem
    whole_group = views.pointer["history"] is not None
    whole_head = whole_group or any(views.pointers("norm_weight record_keys"))
    tiles = step_tiles(views, device, whole_head=whole_head)
    # For a convolution's addresses. One token has no loop, and a tree's inner loop would only hoist them again.
    unhoisted = tiles.avoid_spills and whole_group and problem.row_tokens != 1 and views.pointer["parents"] is None
    share = _Share(tiles.values, cdiv(problem.value_dim, tiles.values), whole_head, whole_group, unhoisted)
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    per_row = problem.key_heads if whole_group else problem.value_heads * (1 if whole_head else share.tiles)
    pointers, strides = views.bundle()
    constants = Variant.of(views, device), Form.of(views), Norm.of(views), share
    arguments = strides, Sizes.of(views), *constants, spans * per_row
    grid = spans * per_row + spare_workers(views), 1
    return Launch(recurrence_kernel, grid, pointers, arguments, warps=tiles.warps, avoid_spills=tiles.avoid_spills)


@triton.jit
def _parts(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, row: Row, head: tl.tensor, values: tl.tensor, VARIANT: tl.constexpr
) -> tl.tuple:
    """The channels of q, k and v that some rows of a head's state take."""
    K: tl.constexpr = VARIANT.key_dim
    keys, key_head = tl.arange(0, VARIANT.keys), head // (n.heads // n.key_heads)
    is_key, is_value = within(keys, K, VARIANT.keys), within(values, VARIANT.value_dim, values.shape[0])
    first_value = 2 * n.key_heads * K + head * VARIANT.value_dim
    # A commit has no tokens, and loads nothing through these.
    tensors, strides = ((x.target,) * 3, (s.target,) * 3) if x.q is None else ((x.q, x.k, x.v), (s.q, s.k, s.v))
    return (
        channels_of(tensors[0], strides[0], row, key_head, key_head * K, keys, is_key),
        channels_of(tensors[1], strides[1], row, key_head, (n.key_heads + key_head) * K, keys, is_key),
        channels_of(tensors[2], strides[2], row, head, first_value, values, is_value),
    )


@triton.jit
def _input(x: tl.tuple, s: tl.tuple, row: Row, part: Channels, earlier: tl.tuple, step: tl.tensor) -> tl.tensor:
    if x.conv_weight is None:
        return input_at(part, earlier, step, step < row.length)
    else:
        return convolved(x, s, row, part, earlier, step)


@triton.jit
def _advance(
    state: tl.tensor, step: tl.tensor, x: tl.tuple, s: tl.tuple, n: tl.tuple, tile: tl.tuple, VARIANT: tl.constexpr
) -> tl.tuple:
    """Return the state after one token, the token's output, and its key, update and decay."""
    row, head, values, parts, earlier = tile
    keys, token, is_key, is_value = tl.arange(0, VARIANT.keys), row.start + step, parts[1].mask, parts[2].mask
    is_token = step < row.length
    query = _input(x, s, row, parts[0], earlier[0], step)
    key = _input(x, s, row, parts[1], earlier[1], step)
    value = _input(x, s, row, parts[2], earlier[2], step)
    if VARIANT.channel_decay:
        gate = tl.load(at(x.g, s.g, token, head) + keys, is_key & is_token, 0.0)
    else:
        gate = tl.load(at(x.g, s.g, token, head), is_token, 0.0)
    if VARIANT.channel_gates:
        erase = erase_gate(tl.load(at(x.beta, s.beta, token, head) + keys, is_key & is_token, 0.0), VARIANT)
        write = write_gate(tl.load(at(x.w, s.w, token, head) + values, is_value & is_token, 0.0), VARIANT)
    else:
        erase = erase_gate(tl.load(at(x.beta, s.beta, token, head), is_token, 0.0), VARIANT)
        write = erase
    key *= inverse_norm(sum_of_squares(key), VARIANT)
    query *= inverse_norm(sum_of_squares(query), VARIANT) * n.scale
    decay = log2_decay(gate, x.A_log, x.dt_bias, n.lower_bound, head, keys, VARIANT)
    if x.A_log is None and not VARIANT.bounded:
        report(x.mailbox, n.tolerated, tl.where(gate > 0, POSITIVE_DECAY, 0), row.index)

    state = decayed(state, decay)
    update = write * value - tl.sum(state * (erase * key)[None, :], axis=1)
    state += update[:, None] * key[None, :]
    return state, tl.sum(state * query[None, :], axis=1), key, update, decay


@triton.jit
def _unhoisted(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, tile: tl.tuple, step: tl.tensor, VARIANT: tl.constexpr
) -> tl.tuple:
    """The same tile, by addresses that seem to depend on the step, so that none holds registers between steps."""
    row, head, values, _, earlier = tile
    zero = (step == n.tokens).to(tl.int32)
    head, values = head + zero, values + zero * values.shape[0]
    return row, head, values, _parts(x, s, n, row, head, values, VARIANT), earlier


@triton.jit
def _record(
    x: tl.tuple, s: tl.tuple, n: tl.tuple, tile: tl.tuple, offset: tl.tensor, group: tl.tensor, VARIANT: tl.constexpr
) -> tl.tuple:
    """The addresses of the key, the update and the decay that lie `offset` places after a ring's oldest."""
    row, head, values = tile[:3]
    keys, ring, place = tl.arange(0, VARIANT.keys), row.cursor.ring, (row.cursor.start + offset) % n.places
    key = at(x.record_keys, s.record_keys, ring, head // group) + place * s.record_keys[2]
    update = at(x.record_updates, s.record_updates, ring, head) + place * s.record_updates[2]
    decay = at(x.record_decays, s.record_decays, ring, head) + place * s.record_decays[2]
    return key + keys, update + values, decay + keys if VARIANT.channel_decay else decay


@triton.jit
def _write_back(
    x: tl.tuple,
    s: tl.tuple,
    tile: tl.tuple,
    state: tl.tensor,
    latest: tl.tuple,
    log2_kept: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    row, head, values = tile[:3]
    key, decay = latest
    if may_dither(decay, x.rounding_seed, VARIANT) & (row.target >= 0):
        resumed = load_state(x.source, s.source, row.source, head, values, VARIANT)  # cheaper than holding it
        state = rounded(
            state, x.target, resumed, tl.exp2(log2_kept), key, x.rounding_seed, OWN_STATE, head, values, VARIANT
        )
    store_state(x.target, s.target, row.target, head, values, state, VARIANT)


@triton.jit
def _unnormed_shift(n: tl.tuple, row: Row, FORM: tl.constexpr) -> tl.tensor:
    """See `Views.unnormed_shape`."""
    return row.index * n.longest_row - row.start if FORM.is_routed else 0


@triton.jit
def _run_tokens(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    tile: tl.tuple,
    state: tl.tensor,
    resumed: tl.tensor,
    latest: tl.tuple,
    log2_kept: tl.tensor,
    is_last: tl.tensor,
    VARIANT: tl.constexpr,
    FORM: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    row, head, values, parts = tile[:4]
    is_key, is_value = parts[1].mask, parts[2].mask
    is_decay = is_key if VARIANT.channel_decay else tl.full([], True, tl.int1)
    out, out_strides = (x.out, s.out) if x.norm_weight is None else (x.unnormed, s.unnormed)
    if x.norm_weight is not None and FORM.is_routed:
        out = at(out, out_strides, _unnormed_shift(n, row, FORM), 0)
    root, key, decay = (state, log2_kept), latest[0], latest[1]
    for step in range(1 if FORM.one_token else row.length):
        if x.parents is not None:  # noqa: SIM102 (the first test is made at compile time)
            if parent_of(x, s, row, step) != step - 1:
                # A new branch replays its ancestors, because a snapshot may be rounded or missing.
                state, log2_kept, ancestors = root[0], root[1], lineage(x, s, row, step)
                for ancestor in range(step):
                    if (ancestors >> ancestor) & 1 != 0:
                        replayed = _advance(state, ancestor, x, s, n, tile, VARIANT)
                        state, log2_kept = replayed[0], log2_kept + replayed[4]
        here = _unhoisted(x, s, n, tile, step, VARIANT) if SHARE.unhoisted else tile
        state, output, key, update, decay = _advance(state, step, x, s, n, here, VARIANT)
        log2_kept += decay
        store(at(out, out_strides, row.start + step, head) + values, output, is_value & row.live)
        if x.snapshots is not None:
            place, column = snapshot_place(x, s, n, row, step, FORM)
            place = tl.where(row.live & (place >= 0), row.index if FORM.staged else place, -1)
            saved = state
            if may_dither(decay, x.rounding_seed, VARIANT):
                kept = tl.exp2(log2_kept)
                saved = rounded(state, x.snapshots, resumed, kept, key, x.rounding_seed, step, head, values, VARIANT)
            store_state(x.snapshots + column * s.snapshots[2], s.snapshots, place, head, values, saved, VARIANT)
        if x.record_keys is not None:
            is_recorded = row.live & (FORM.verifies | (row.target < 0))
            key_at, update_at, decay_at = _record(x, s, n, tile, row.cursor.span + step, n.key_group, VARIANT)
            recorded = decay if x.marks is not None else (log2_kept if FORM.cumulative else decay) / LOG2_E
            store(update_at, update, is_value & is_recorded)
            store(key_at, key, is_key & is_recorded & is_last & (head % n.key_group == 0))
            store(decay_at, recorded, is_decay & is_recorded & is_last)
    if not FORM.verifies:
        _write_back(x, s, tile, state, (key, decay), log2_kept, VARIANT)
    # Any earlier, this loop would keep a token's loads from starting until the state had arrived.
    for padding in range(row.first, row.start):
        store(at(out, out_strides, padding, head) + values, tl.zeros(values.shape, tl.float32), is_value)


@triton.jit
def _run_tile(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    row: Row,
    head: tl.tensor,
    values: tl.tensor,
    is_last: tl.tensor,
    VARIANT: tl.constexpr,
    FORM: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    resumed = load_state(x.source, s.source, row.source, head, values, VARIANT)
    state, key = resumed.to(tl.float32), tl.zeros([tl.constexpr(VARIANT.keys)], tl.float32)
    parts = _parts(x, s, n, row, head, values, VARIANT)
    earlier: tl.tuple = ()
    for part in tl.static_range(3):
        earlier += (() if x.conv_weight is None else earlier_inputs(x, s, row, parts[part], FORM),)
    tile, is_key, is_value = (row, head, values, parts, earlier), parts[1].mask, parts[2].mask
    is_decay = is_key if VARIANT.channel_decay else tl.full([], True, tl.int1)

    log2_kept = tl.zeros(is_decay.shape, tl.float32)
    decay = log2_kept
    if x.marks is not None or x.record_counts is not None:
        for offset in range(row.cursor.span):
            if (row.cursor.path >> offset) & 1 != 0:
                keys, updates, decays = _record(x, s, n, tile, offset, row.cursor.group, VARIANT)
                decay = tl.load(decays, is_decay, 0.0)
                if x.marks is None:
                    decay = (
                        decay * LOG2_E - log2_kept if FORM.cumulative else at_least(decay * LOG2_E, LOG2_DECAY_FLOOR)
                    )
                state, log2_kept = decayed(state, decay), log2_kept + decay
                key = tl.load(keys, is_key, 0.0).to(tl.float32)
                state += tl.load(updates, is_value, 0.0).to(tl.float32)[:, None] * key[None, :]
        if FORM.verifies:
            _write_back(x, s, tile, state, (key, decay), log2_kept, VARIANT)
            log2_kept = tl.where(row.target >= 0, 0.0, log2_kept)
    if x.q is not None:
        _run_tokens(x, s, n, tile, state, resumed, (key, decay), log2_kept, is_last, VARIANT, FORM, SHARE)


@triton.jit
def _mark(x: tl.tuple, s: tl.tuple, n: tl.tuple, row: Row, head: tl.tensor, FORM: tl.constexpr) -> None:
    """Move a journal's cursor past this call's tokens."""
    marks, cursor, flushes = at(x.marks, s.marks, row.home, head), row.cursor, row.target >= 0
    kept = cursor.path if FORM.verifies else cursor.path | low_bits(row.length) << tl.minimum(cursor.span, 63)
    tl.store(marks + START, tl.where(flushes, (cursor.start + cursor.span) % n.places, cursor.start), row.live)
    tl.store(marks + KEPT, tl.where(flushes, 0, kept), row.live)
    if not FORM.commits:
        tl.store(marks + GROUP, n.key_group, row.live)
    if x.accepted is not None or not FORM.commits:
        tl.store(marks + DRAFTS, row.length if FORM.verifies else 0, row.live)
    if FORM.verifies:
        for step in range(row.length):
            tl.store(marks + LINEAGES + step, lineage(x, s, row, step))


@triton.jit
def recurrence_kernel(
    x: tl.tuple,
    s: tl.tuple,
    n: tl.tuple,
    VARIANT: tl.constexpr,
    FORM: tl.constexpr,
    NORM: tl.constexpr,
    SHARE: tl.constexpr,
    first_spare: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    if tl.program_id(0) >= first_spare:
        find_shared_slots(x, s, n, tl.program_id(0) - first_spare, FORM)
        return
    TILES: tl.constexpr = SHARE.tiles if SHARE.whole_head else 1
    heads = n.heads // n.key_heads if SHARE.whole_group else 1
    first_tile = tl.program_id(0) * TILES * heads
    first_head = first_tile // SHARE.tiles % n.heads
    index = first_tile // SHARE.tiles // n.heads
    if FORM.is_routed:  # noqa: SIM102 (the first test is made at compile time)
        if not is_own_row(x, n, index):
            return
    row = locate(x, s, n, index, first_head, FORM)
    report(x.mailbox, n.tolerated, tl.where(first_head == 0, row.faults, 0), row.index)

    for offset in range(heads):
        head = first_head + offset
        for tile in range(TILES):
            values = (first_tile + tile) % SHARE.tiles * SHARE.values + tl.arange(0, SHARE.values)
            _run_tile(x, s, n, row, head, values, tile == TILES - 1, VARIANT, FORM, SHARE)
        if SHARE.whole_head:
            tl.debug_barrier()
        if x.norm_weight is not None:
            for token in range(row.first, row.start + row.length, NORM_TOKENS):
                normalise(x, s, n, token, row.start + row.length, head, _unnormed_shift(n, row, FORM), NORM)
        if x.marks is not None:
            _mark(x, s, n, row, head, FORM)
        if x.history is not None:
            save_inputs(x, s, n, row, _parts(x, s, n, row, head, tl.arange(0, NORM.values), VARIANT)[2], FORM)
    if x.history is not None:
        parts = _parts(x, s, n, row, first_head, tl.arange(0, NORM.values), VARIANT)
        save_inputs(x, s, n, row, parts[0], FORM)
        save_inputs(x, s, n, row, parts[1], FORM)
