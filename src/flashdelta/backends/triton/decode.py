"""The recurrence, a token at a time. A program holds some value rows of one head's state in registers."""

import triton
import triton.language as tl

from ...device import Device
from .addressing import at, load_state, row_bounds, row_slots, row_tokens, state_tile, within
from .arithmetic import store
from .launch import Launch, Program, follow_previous_kernel
from .rule import LOG2_E, erase_gate, inverse_norm, log2_decay, sum_of_squares, write_gate
from .tiles import DecodeTiles, decode_tiles
from .variant import Variant
from .views import Views


def decode_program(views: Views, device: Device, tiles: DecodeTiles | None = None) -> Program:
    problem = views.problem
    tiles = tiles or decode_tiles(views, device)
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    launch = Launch(
        decode_kernel,
        grid=(spans * problem.value_heads * triton.cdiv(problem.value_dim, tiles.values), 1),
        pointers=views.pointers("q k v g beta w out A_log dt_bias source target cu_seqlens slots write_slots has_state"),
        arguments=(
            *views.strides_of("q k v g beta w out source target rows"),
            *row_bounds(views),
            problem.value_heads,
            problem.value_heads // problem.key_heads,
            problem.scale,
            float(problem.options.lower_bound or 0),
            Variant.of(views, device),
            tiles,
            problem.options.pooled,
            problem.row_tokens == 1,
        ),
        warps=tiles.warps,
    )
    return Program([launch] if spans else [])


@triton.jit
def decayed(state: tl.tensor, log2_factor: tl.tensor) -> tl.tensor:
    """Scale a state by `2 ** log2_factor`.

    A factor near 1, rounded to fp32, errs the same way on every step. Adding `state * (factor - 1)` does not.
    """
    x = log2_factor / LOG2_E
    slow = tl.abs(x) < 0.0625
    change = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    return tl.fma(state, tl.where(slow, change, tl.exp2(log2_factor)), state * tl.where(slow, 1.0, 0.0))


@triton.jit
def decode_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    cu_seqlens: tl.tensor,
    slots: tl.tensor,
    write_slots: tl.tensor,
    has_state: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    g_strides: tl.tuple,
    beta_strides: tl.tuple,
    w_strides: tl.tuple,
    out_strides: tl.tuple,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    row_strides: tl.tuple,
    rows: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    first_live_slot: tl.tensor,
    slot_count: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
    POOLED: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    VALUE_TILES: tl.constexpr = (VARIANT.value_dim + TILES.values - 1) // TILES.values
    row, head = tl.program_id(0) // VALUE_TILES // heads, tl.program_id(0) // VALUE_TILES % heads
    values = tl.program_id(0) % VALUE_TILES * TILES.values + tl.arange(0, TILES.values)
    keys = tl.arange(0, VARIANT.keys)
    is_value, is_key = within(values, VARIANT.value_dim, TILES.values), within(keys, VARIANT.key_dim, VARIANT.keys)

    source_slot, target_slot, live = row_slots(
        slots, write_slots, has_state, row_strides, row, rows, first_live_slot, slot_count
    )
    state = load_state(source, source_strides, source_slot, head, values, VARIANT)
    if ONE_TOKEN:
        start, length = row, 1
    else:
        first, start, end, valid = row_tokens(cu_seqlens, row_strides[0], row, rows, tokens, row_length)
        live &= valid
        start = tl.where(live, start, end)
        length = end - start
        for padding in range(first, start):
            store(at(out, out_strides, padding, head) + values, tl.zeros(values.shape, tl.float32), is_value)

    for step in range(length):
        token = start + step
        query = tl.load(at(q, q_strides, token, head // group) + keys, is_key, 0.0).to(tl.float32)
        key = tl.load(at(k, k_strides, token, head // group) + keys, is_key, 0.0).to(tl.float32)
        value = tl.load(at(v, v_strides, token, head) + values, is_value, 0.0).to(tl.float32)
        if VARIANT.channel_decay:
            gate = tl.load(at(g, g_strides, token, head) + keys, is_key, 0.0)
        else:
            gate = tl.load(at(g, g_strides, token, head))
        if VARIANT.channel_gates:
            erase = erase_gate(tl.load(at(beta, beta_strides, token, head) + keys, is_key, 0.0), VARIANT)
            write = write_gate(tl.load(at(w, w_strides, token, head) + values, is_value, 0.0), VARIANT)
        else:
            erase = erase_gate(tl.load(at(beta, beta_strides, token, head)), VARIANT)
            write = erase
        key *= inverse_norm(sum_of_squares(key), VARIANT)
        query *= inverse_norm(sum_of_squares(query), VARIANT) * scale

        state = decayed(state, log2_decay(gate, A_log, dt_bias, lower_bound, head, keys, VARIANT))
        update = write * value - tl.sum(state * (erase * key)[None, :], axis=1)
        state += update[:, None] * key[None, :]
        output = tl.sum(state * query[None, :], axis=1)
        store(at(out, out_strides, token, head) + values, tl.where(live, output, 0.0), is_value)

    pointers, mask = state_tile(target, target_strides, target_slot, head, values, VARIANT)
    # Without a pool the target is fresh memory, so even a row with bad offsets passes its state on.
    store(pointers, state, mask & live if POOLED else mask)
