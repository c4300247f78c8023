"""The second prefill kernel: carries some value rows of one head's state through the chunks of one piece.

Everything is transposed, with value rows first, so that each product's accumulator is the next one's left operand
and the state never leaves registers.
"""

import triton
import triton.language as tl

from .addressing import at, load_state, state_tile, within
from .arithmetic import dot, operand, store
from .prepare import record_addresses
from .rule import write_gate
from .schedule import EMPTY, FIRST, LOCAL, RESUMED, TRANSITION, WHOLE, carry_tile, load_piece


@triton.jit
def scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    pieces: tl.tensor,
    carries: tl.tensor,
    tiles: tl.tensor,
    mixers: tl.tensor,
    weights: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    w_strides: tl.tuple,
    out_strides: tl.tuple,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    heads: tl.tensor,
    group: tl.tensor,
    value_tiles: tl.tensor,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    C: tl.constexpr = TILES.chunk
    K: tl.constexpr = VARIANT.key_dim
    V: tl.constexpr = VARIANT.value_dim
    first_value = tl.program_id(0) % value_tiles * TILES.values
    head = tl.program_id(0) // value_tiles % heads
    kind, start, length, source_slot, target_slot, first_chunk = load_piece(pieces, tl.program_id(0) // value_tiles // heads)
    state_rows = tl.where(kind == TRANSITION, K, V)
    if (kind == EMPTY) | (first_value >= state_rows):
        return
    steps, keys, values = tl.arange(0, C), tl.arange(0, VARIANT.keys), first_value + tl.arange(0, TILES.values)
    is_key, is_value = within(keys, K, VARIANT.keys)[None, :], within(values, V, TILES.values)[None, :]
    is_carried = (values < state_rows)[:, None] & is_key

    if kind == RESUMED:
        state = tl.load(carry_tile(carries, source_slot, head, heads, values, K, V) + keys[None, :], is_carried, 0.0)
    elif kind == TRANSITION:
        state = ((values[:, None] == keys[None, :]) & is_key).to(tl.float32)
    else:
        state = load_state(source, source_strides, tl.where(kind == LOCAL, -1, source_slot), head, values, VARIANT)

    for chunk in tl.range(tl.cdiv(length, C), num_stages=TILES.scan_stages):
        tile, mixer, weight = record_addresses(tiles, mixers, weights, (first_chunk + chunk) * heads + head, C, VARIANT)
        tokens = start + chunk * C + steps[:, None]
        is_token = tokens < start + length
        if VARIANT.channel_decay:
            tile += steps[:, None] * VARIANT.keys + keys[None, :]
            eraser, query, key = tl.load(tile), tl.load(tile + C * VARIANT.keys), tl.load(tile + 2 * C * VARIANT.keys)
            decay = tl.load(weight + 3 * C + keys)[None, :]
        else:
            query = operand(tl.load(at(q, q_strides, tokens, head // group) + keys[None, :], is_token & is_key, 0.0), VARIANT)
            key = operand(tl.load(at(k, k_strides, tokens, head // group) + keys[None, :], is_token & is_key, 0.0), VARIANT)
            eraser, decay = key, tl.load(weight + 3 * C)
        is_written = is_token & is_value & (kind != TRANSITION)
        written = tl.load(at(v, v_strides, tokens, head) + values[None, :], is_written, 0.0).to(tl.float32)
        if VARIANT.channel_gates:
            written *= write_gate(tl.load(at(w, w_strides, tokens, head) + values[None, :], is_written, 0.0), VARIANT)
        mixer += steps[:, None] * C + steps[None, :]

        held = operand(state, VARIANT)
        erased = dot(held, eraser.T, VARIANT)
        output = dot(held, query.T, VARIANT)
        residual = operand(written.T - erased * tl.load(weight + steps)[None, :], VARIANT)
        update = dot(residual, tl.load(mixer + C * C).T, VARIANT)
        if not VARIANT.wide:
            update = dot(residual, tl.load(mixer + 2 * C * C).T, VARIANT, update)
        output *= tl.load(weight + C + steps)[None, :]
        output = dot(operand(update, VARIANT), tl.load(mixer).T, VARIANT, output)
        if not VARIANT.channel_decay:
            update *= tl.load(weight + 2 * C + steps)[None, :]
        state = dot(operand(update, VARIANT), key, VARIANT, state * decay)
        store(at(out, out_strides, tokens, head) + values[None, :], output.T, is_token & is_value & (kind < LOCAL))

    if (kind == WHOLE) | (kind == RESUMED):
        pointers, mask = state_tile(target, target_strides, target_slot, head, values, VARIANT)
        store(pointers, state, mask)
    else:
        tl.store(carry_tile(carries, target_slot, head, heads, values, K, V) + keys[None, :], state, is_carried)
