"""The second prefill kernel: carries some value rows of one head's state through the chunks of one job.

Everything is transposed, with value rows first, so that each product's accumulator is the next one's left operand
and the state never leaves registers.
"""

import triton
import triton.language as tl

from .addressing import at, load_state, store_state, within
from .arithmetic import dot, narrow, operand, remainder, state_dot, store
from .jobs import EMPTY, OVERWRITTEN, RELAY, RESUMED, TRANSITION, WHOLE, carry_rows, load_job
from .launch import follow_previous_kernel
from .prepare import record_addresses
from .rounding import rounded
from .rule import write_gate
from .stepwise import next_stepwise, run_token


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    return operand(tl.load(pointers, mask, None if mask is None else 0.0), VARIANT)


@triton.jit
def _transposed(tile: tl.tensor, IS_FINITE: tl.constexpr, VARIANT: tl.constexpr) -> tl.tensor:
    """In fp32. Triton copies a 16-bit tile ahead only for a product, and a large state leaves no registers for it."""
    if VARIANT.keys > 128 and IS_FINITE and not tile.dtype.is_fp32():
        steps = tl.arange(0, tile.shape[0])
        identity = tl.where(steps[:, None] == steps[None, :], 1.0, 0.0).to(tile.dtype)
        return dot(tile.T, identity, VARIANT)
    else:
        return tile.to(tl.float32).T


@triton.jit
def _advance(
    state: tl.tensor,
    chunk: tl.tensor,
    job: tl.tuple,
    place: tl.tuple,
    tensors: tl.tuple,
    strides: tl.tuple,
    prepared: tl.tuple,
    w: tl.tensor,
    STORED: tl.constexpr,
    C: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Run one chunk, which must be whole unless its state is `STORED`.

    A stored state takes its update in high and low bf16 parts. On repeated keys, the rounding errors of one part add
    up along the key until later tokens overwrite them, and a single token would drift from a decode step.
    """
    kind, start, length, head, _, _, first_output, first_chunk, _ = job
    heads, key_head, values = place
    q, k, v, out = tensors
    q_strides, k_strides, v_strides, w_strides, out_strides = strides
    tile, mixer, weight = record_addresses(prepared, (first_chunk + chunk) * heads + head, C, VARIANT)
    steps, keys = tl.arange(0, C), tl.arange(0, VARIANT.keys)[None, :]
    tokens = start + chunk * C + steps[:, None]
    is_token = tokens < start + length if STORED else tl.full([C, 1], True, tl.int1)
    is_value = is_token & within(values, VARIANT.value_dim, values.shape[0])[None, :]

    if VARIANT.channel_decay:
        tile += steps[:, None] * VARIANT.keys + keys
        query_at, key_at = tile + C * VARIANT.keys, tile + 2 * C * VARIANT.keys
        is_key = None
        eraser, query, key = tl.load(tile), tl.load(query_at), tl.load(key_at)
        decay = tl.load(weight + 3 * C + keys)
    else:
        is_key = is_token & within(keys, VARIANT.key_dim, VARIANT.keys)
        query_at, key_at = at(q, q_strides, tokens, key_head) + keys, at(k, k_strides, tokens, key_head) + keys
        query, key = _load(query_at, is_key, VARIANT), _load(key_at, is_key, VARIANT)
        eraser, decay = key, tl.load(weight + 3 * C)
    is_written = is_value & (kind != TRANSITION)
    value = tl.load(at(v, v_strides, tokens, head) + values[None, :], is_written, 0.0)
    if VARIANT.channel_gates:
        write = tl.load(at(w, w_strides, tokens, head) + values[None, :], is_written, 0.0)
    mixer += steps[:, None] * C + steps[None, :]
    solve = tl.load(mixer + C * C).T

    held = operand(state, VARIANT)
    if not VARIANT.loads_in_turn:
        erased, output = state_dot(held, eraser.T, VARIANT), state_dot(held, query.T, VARIANT)
    written = _transposed(value, True, VARIANT)
    if VARIANT.channel_gates:
        written *= write_gate(_transposed(write, not VARIANT.raw_beta, VARIANT), VARIANT)  # a logit may be inf
    if VARIANT.loads_in_turn:  # no load can be moved above a barrier, but a product can sink to where it is used
        tl.debug_barrier()
        erased = state_dot(held, _load(tile if VARIANT.channel_decay else key_at, is_key, VARIANT).T, VARIANT)
    residual = written - erased * tl.load(weight + steps)[None, :]
    high = operand(residual, VARIANT)
    update = dot(high, solve, VARIANT)
    if VARIANT.loads_in_turn:
        output = dot(high, tl.load(mixer).T, VARIANT)
    else:
        output = dot(high, tl.load(mixer).T, VARIANT, output * tl.load(weight + C + steps)[None, :])
    if STORED and not VARIANT.wide:
        update = dot(high, tl.load(mixer + 2 * C * C).T, VARIANT, dot(remainder(residual), solve, VARIANT, update))
    if not VARIANT.channel_decay:
        update *= tl.load(weight + 2 * C + steps)[None, :]
    if VARIANT.loads_in_turn:
        tl.debug_barrier()
        key = _load(key_at, is_key, VARIANT)
    if VARIANT.channel_decay and (VARIANT.loads_in_turn or VARIANT.keys > 128):  # it has no room beside `held`
        decay = tl.load(weight + 3 * C + keys)
    state = state_dot(operand(update, VARIANT), key, VARIANT, state * decay)
    if STORED and not VARIANT.wide:
        state = dot(remainder(update), key, VARIANT, state)
    if VARIANT.loads_in_turn:
        tl.debug_barrier()
        output += state_dot(held, _load(query_at, is_key, VARIANT).T, VARIANT) * tl.load(weight + C + steps)[None, :]
    has_output = start + chunk * C >= first_output
    store(at(out, out_strides, tokens, head) + values[None, :], output.T, is_value & has_output)
    return state


@triton.jit
def _rounded(
    state: tl.tensor,
    states: tl.tensor,
    done: tl.tensor,
    job: tl.tuple,
    place: tl.tuple,
    given: tl.tuple,
    decay: tl.tuple,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """For a store after so many tokens. `decay` is what they kept of the state, and whether that is known."""
    start, head, origin = job[1], job[3], job[8]
    _, key_head, values = place
    source, source_strides, k, k_strides = given
    keys = tl.arange(0, VARIANT.keys)
    resumed = load_state(source, source_strides, origin, head, values, VARIANT)
    resumed = tl.where(origin == OVERWRITTEN, narrow(state, resumed.dtype), resumed)  # which dithers every entry
    key = tl.load(at(k, k_strides, start + done - 1, key_head) + keys, (done > 0) & (keys < VARIANT.key_dim), 0.0)
    return rounded(state, states, resumed, decay[0], key, None, 0, head, values, VARIANT, decay[1])


@triton.jit
def _save(
    state: tl.tensor,
    done: tl.tensor,
    job: tl.tuple,
    place: tl.tuple,
    given: tl.tuple,
    saved: tl.tuple,
    VARIANT: tl.constexpr,
) -> None:
    """Store the checkpoint after so many tokens, if there is one."""
    _, start, _, head, _, _, first_output = job[:7]
    snapshots, strides, slots = saved
    slot = tl.load(slots + start + done - 1, start + done > first_output, -1)
    if slot >= 0:
        state = _rounded(state, snapshots, done, job, place, given, (1.0, False), VARIANT)
        store_state(snapshots, strides, slot, head, place[2], state, VARIANT)


@triton.jit
def _run_chunks(
    state: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    job: tl.tuple,
    place: tl.tuple,
    tensors: tl.tuple,
    strides: tl.tuple,
    prepared: tl.tuple,
    w: tl.tensor,
    given: tl.tuple,
    saved: tl.tuple,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
    ANY_STATE_IS_STORED: tl.constexpr,
) -> tl.tensor:
    C: tl.constexpr = TILES.chunk
    if ANY_STATE_IS_STORED:
        for chunk in tl.range(first, end, num_stages=TILES.stages, disable_licm=TILES.avoid_spills):
            state = _advance(state, chunk, job, place, tensors, strides, prepared, w, True, C, VARIANT)
            if saved[0] is not None:
                _save(state, tl.minimum((chunk + 1) * C, job[2]), job, place, given, saved, VARIANT)
    elif end > first:
        for chunk in tl.range(first, end - 1, num_stages=TILES.stages, disable_licm=TILES.avoid_spills):
            state = _advance(state, chunk, job, place, tensors, strides, prepared, w, False, C, VARIANT)
        if VARIANT.loads_in_turn:  # one turn, but outside a loop the compiler would overlap more than registers hold
            for chunk in tl.range(end - 1, (job[2] - 1) // C + 1, num_stages=1, disable_licm=True):
                state = _advance(state, chunk, job, place, tensors, strides, prepared, w, True, C, VARIANT)
        else:
            state = _advance(state, end - 1, job, place, tensors, strides, prepared, w, True, C, VARIANT)
    return state


@triton.jit
def scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    snapshots: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    exact_k: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    jobs: tl.tensor,
    carries: tl.tensor,
    snapshot_slots: tl.tensor,
    relay_in: tl.tensor,
    relay_out: tl.tensor,
    tiles: tl.tensor,
    mixers: tl.tensor,
    weights: tl.tensor,
    stepwise: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    w_strides: tl.tuple,
    out_strides: tl.tuple,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    snapshot_strides: tl.tuple,
    g_strides: tl.tuple,
    beta_strides: tl.tuple,
    exact_k_strides: tl.tuple,
    heads: tl.tensor,
    group: tl.tensor,
    value_tiles: tl.tensor,
    chunk_count: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
    ANY_STATE_IS_STORED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    C: tl.constexpr = TILES.chunk
    job = load_job(jobs, tl.program_id(0) // value_tiles)
    kind, _, length, head, source_slot, target_slot, _, first_chunk, _ = job
    first_value = tl.program_id(0) % value_tiles * TILES.size
    state_rows = tl.where(kind == TRANSITION, VARIANT.key_dim, VARIANT.value_dim)
    if (kind == EMPTY) | (first_value >= state_rows):
        return
    keys, values = tl.arange(0, VARIANT.keys)[None, :], first_value + tl.arange(0, TILES.size)
    is_carried = (values < state_rows)[:, None] & within(keys, VARIANT.key_dim, VARIANT.keys)

    if kind == RESUMED:
        state = tl.load(carry_rows(carries, source_slot, head, heads, values[:, None], VARIANT) + keys, is_carried, 0.0)
    elif kind == TRANSITION:
        state = ((values[:, None] == keys) & is_carried).to(tl.float32)
    else:
        state = load_state(source, source_strides, source_slot, head, values, VARIANT).to(tl.float32)
        if relay_in is not None:  # noqa: SIM102 (the first test is made at compile time)
            if source_slot == RELAY:
                state = tl.load(carry_rows(relay_in, 0, head, heads, values[:, None], VARIANT) + keys, is_carried, 0.0)

    place, tensors, prepared = (heads, head // group, values), (q, k, v, out), (tiles, mixers, weights)
    strides = q_strides, k_strides, v_strides, w_strides, out_strides
    given, saved = (source, source_strides, k, k_strides), (snapshots, snapshot_strides, snapshot_slots)
    run = job, place, tensors, strides, prepared, w, given, saved
    chunks = tl.cdiv(length, C)
    flags = None if stepwise is None else stepwise + head * chunk_count + first_chunk
    end = chunks if stepwise is None else next_stepwise(flags, tl.zeros_like(chunks), chunks)
    if stepwise is not None and end < chunks:  # a branch of its own, or its invariants would take the others' registers
        gates, first = (g, g_strides, beta, beta_strides, A_log, dt_bias, lower_bound, scale), tl.zeros_like(chunks)
        exact = (q, exact_k, v, out), (q_strides, exact_k_strides, v_strides, w_strides, out_strides)
        while first < chunks:
            state = _run_chunks(state, first, end, *run, VARIANT, TILES, True)
            begin, stop = end * C, tl.minimum((end + 1) * C, length)
            for step in tl.range(begin, stop, num_stages=1, disable_licm=TILES.avoid_spills):
                state = run_token(state, step, job, place, *exact, w, gates, VARIANT)
                if snapshots is not None:
                    _save(state, step + 1, job, place, given, saved, VARIANT)
            first, end = end + 1, next_stepwise(flags, end + 1, chunks)
    else:
        state = _run_chunks(state, 0, chunks, *run, VARIANT, TILES, ANY_STATE_IS_STORED)

    if (kind == WHOLE) | (kind == RESUMED):
        is_one_chunk = (kind == WHOLE) & (chunks == 1) & (source_slot >= 0)
        kept = record_addresses(prepared, first_chunk * heads + head, C, VARIANT)[2] + 3 * C
        kept = tl.load(kept + keys if VARIANT.channel_decay else kept, is_one_chunk, 1.0)
        final = _rounded(state, target, length, job, place, given, (kept, is_one_chunk), VARIANT)
        store_state(target, target_strides, target_slot, head, values, final, VARIANT)
        if relay_out is not None:
            relayed = carry_rows(relay_out, 0, head, heads, values[:, None], VARIANT) + keys
            tl.store(relayed, state, is_carried & (target_slot == RELAY))
    elif kind == TRANSITION:
        tl.store(carry_rows(carries, target_slot, head, heads, keys, VARIANT) + values[:, None], state, is_carried)
    else:
        tl.store(carry_rows(carries, target_slot, head, heads, values[:, None], VARIANT) + keys, state, is_carried)
