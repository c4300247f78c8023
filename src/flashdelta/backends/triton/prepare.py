"""The first prefill kernel: everything about a chunk that does not depend on the state, for all chunks in parallel.

With G the running sum of log decays in the chunk, and q and k left unnormalised so that they stay exact, it writes

    tiles    E = erase * k * 2^G,  Q = q * 2^G,  K = k * 2^(G_last - G)     (per-channel decay only)
    mixers   lower(Q K^T) T,  and T = (I + strictly_lower(E K^T))^-1 as high and low parts
    weights  for each token, the norms and scalar decays that the scan applies in fp32; then the chunk's decay

Every exponent is a direct sum of gates, never a difference of two sums, so a huge gate cannot swamp small ones.
"""

import triton
import triton.language as tl

from .addressing import at, within
from .arithmetic import dot, operand, remainder, scaled, store, unbiased
from .launch import follow_previous_kernel
from .reports import POSITIVE_DECAY, report
from .rule import at_least, erase_gate, inverse_norm, log2_decay, sum_of_squares
from .stepwise import reflects

# Pairs inside a block of 8 tokens share an anchor in its middle, so one factor of each pair is above 1. Flooring
# the gates at 2^-24 holds that factor to 2^96, and adds at most 2^-24 to a decay that should be smaller still.
_BLOCK = tl.constexpr(8)
_BLOCK_FLOOR = tl.constexpr(-24.0)
_GATE_SCALE = tl.constexpr(256.0)  # lifts slow gates out of fp16's denormal range


@triton.jit
def record_addresses(prepared: tl.tuple, record: tl.tensor, C: tl.constexpr, VARIANT: tl.constexpr) -> tl.tuple:
    """Where one chunk of one head keeps its three kinds of result. `prefill._record` sizes them."""
    tiles, mixers, weights = prepared
    record = tl.cast(record, tl.int64)
    return (
        tiles + record * (3 * C * VARIANT.keys),
        mixers + record * ((2 if VARIANT.wide else 3) * C * C),
        weights + record * (3 * C + (VARIANT.keys if VARIANT.channel_decay else 4)),
    )


@triton.jit
def _gate_sums(selection: tl.tensor, gates: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """`selection @ gates` for a matrix of -1, 0 and 1. Tensor cores do this faster than shuffles do a scan."""
    if VARIANT.wide:
        return dot(selection.to(tl.float32), gates, VARIANT)
    else:
        return dot((selection / _GATE_SCALE).to(tl.float16), (gates * _GATE_SCALE).to(tl.float16), VARIANT)


@triton.jit
def _inverse(lower: tl.tensor, i: tl.tensor, j: tl.tensor, VARIANT: tl.constexpr) -> tl.tensor:
    """`(I + lower)^-1`, by merging the inverses of ever larger diagonal blocks.

    A product of matrix powers takes as many steps, but its terms cancel catastrophically on repeated keys.
    """
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    lower = unbiased(lower, VARIANT)
    for level in tl.static_range(1, lower.shape[0].value.bit_length() - 1):
        coupling, blocks = tl.where((i ^ j) >> level == 1, lower, 0.0), unbiased(inverse, VARIANT)
        inverse -= dot(unbiased(dot(blocks, coupling, VARIANT), VARIANT), blocks, VARIANT)
    return inverse


@triton.jit
def _channel_products(
    query: tl.tensor,
    key: tl.tensor,
    eraser: tl.tensor,
    gates: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Some channels' share of `E K^T` and `Q K^T`, right on and below the diagonal for any decay."""
    middle = i // _BLOCK * _BLOCK + _BLOCK // 2
    from_middle = ((j >= middle) & (j <= i)).to(tl.float32) - ((j < middle) & (j > i)).to(tl.float32)
    exponents = _gate_sums(from_middle, at_least(gates, _BLOCK_FLOOR), VARIANT)
    factors, columns = tl.exp2(exponents), scaled(key, tl.exp2(-exponents), VARIANT).T
    erased = dot(scaled(eraser, factors, VARIANT), columns, VARIANT)
    read = dot(scaled(query, factors, VARIANT), columns, VARIANT)
    # Two neighbouring blocks are anchored at the boundary between them, which keeps both factors below 1.
    for level in tl.static_range(3, key.shape[0].value.bit_length() - 1):
        to_boundary = ((i ^ j) >> level == 0) & (((i >> level) & 1 == 1) == (j <= i))
        factors = tl.exp2(_gate_sums(to_boundary.to(tl.float32), gates, VARIANT))
        columns = scaled(key, factors, VARIANT).T
        across = (i ^ j) >> level == 1
        erased = tl.where(across, dot(scaled(eraser, factors, VARIANT), columns, VARIANT), erased)
        read = tl.where(across, dot(scaled(query, factors, VARIANT), columns, VARIANT), read)
    return erased, read


@triton.jit
def prepare_kernel(
    q: tl.tensor,
    k: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    chunks: tl.tensor,
    snapshot_slots: tl.tensor,
    tiles: tl.tensor,
    mixers: tl.tensor,
    weights: tl.tensor,
    stepwise: tl.tensor,
    mailbox: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    g_strides: tl.tuple,
    beta_strides: tl.tuple,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    lower_bound: tl.tensor,
    first_chunk: tl.tensor,
    tolerated: tl.tensor,
    VARIANT: tl.constexpr,
    TILES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    C: tl.constexpr = TILES.chunk
    chunk, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start, length = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if length <= 0:
        return
    tiles, mixers, weights = record_addresses((tiles, mixers, weights), tl.program_id(0), C, VARIANT)
    steps = tl.arange(0, C)
    i, j = steps[:, None], steps[None, :]
    is_token = steps < length

    erased, read = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
    key_squares, query_squares = tl.zeros([C], tl.float32), tl.zeros([C], tl.float32)
    mildest = tl.full([C], -1.0, tl.float32)
    for block in tl.range(0, VARIANT.keys, TILES.size, num_stages=TILES.stages):
        channels = block + tl.arange(0, TILES.size)[None, :]
        mask = is_token[:, None] & within(channels, VARIANT.key_dim, VARIANT.keys)
        query = tl.load(at(q, q_strides, start + i, head // group) + channels, mask, 0.0)
        key = tl.load(at(k, k_strides, start + i, head // group) + channels, mask, 0.0)
        if not VARIANT.channel_decay:  # the scan multiplies by these very values
            query, key = operand(query, VARIANT), operand(key, VARIANT)
        key_squares += sum_of_squares(key)
        query_squares += sum_of_squares(query)
        if VARIANT.channel_decay:
            gates = tl.load(at(g, g_strides, start + i, head) + channels, mask, 0.0)
            gates = tl.where(mask, log2_decay(gates, A_log, dt_bias, lower_bound, head, channels, VARIANT), 0.0)
            mildest = tl.maximum(mildest, tl.max(gates, axis=1))
            eraser = key
            if VARIANT.channel_gates:
                erase = tl.load(at(beta, beta_strides, start + i, head) + channels, mask, 0.0)
                erase = erase_gate(erase, VARIANT)
                eraser = scaled(key, erase, VARIANT) if key.dtype.is_bf16() else key * erase
            from_start = tl.exp2(_gate_sums((j <= i).to(tl.float32), gates, VARIANT))
            to_end = tl.exp2(_gate_sums((j > i).to(tl.float32), gates, VARIANT))
            tile = tiles + i * VARIANT.keys + channels
            tl.store(tile, scaled(eraser, from_start, VARIANT))
            tl.store(tile + C * VARIANT.keys, scaled(query, from_start, VARIANT))
            tl.store(tile + 2 * C * VARIANT.keys, scaled(key, to_end, VARIANT))
            tl.store(weights + 3 * C + channels, tl.exp2(tl.sum(gates, axis=0, keep_dims=True)))
            more_erased, more_read = _channel_products(query, key, eraser, gates, i, j, VARIANT)
            erased += more_erased
            read += more_read
        else:
            erased = dot(key, key.T, VARIANT, erased)
            read = dot(query, key.T, VARIANT, read)

    key_norm = inverse_norm(key_squares, VARIANT)
    query_norm = inverse_norm(query_squares, VARIANT) * scale
    if VARIANT.channel_decay:
        tl.store(weights + steps, key_norm)
        tl.store(weights + C + steps, query_norm)
    else:
        gates = tl.load(at(g, g_strides, start + steps, head), is_token, 0.0)
        gates = tl.where(is_token, log2_decay(gates, A_log, dt_bias, lower_bound, head, None, VARIANT), 0.0)
        mildest = gates
        between = tl.exp2(_gate_sums((j <= i).to(tl.float32), tl.where(i > j, gates[:, None], 0.0), VARIANT))
        erased *= between
        read *= between
        from_start = tl.exp2(tl.sum(tl.where(j <= i, gates[None, :], 0.0), axis=1))
        tl.store(weights + steps, key_norm * from_start)
        tl.store(weights + C + steps, query_norm * from_start)
        tl.store(weights + 2 * C + steps, tl.exp2(tl.sum(tl.where(j > i, gates[None, :], 0.0), axis=1)))
        tl.store(weights + 3 * C, tl.exp2(tl.sum(gates)))

    strength = tl.full([C], 1.0, tl.float32)
    if not VARIANT.channel_gates:
        strength = erase_gate(tl.load(at(beta, beta_strides, start + steps, head), is_token, 0.0), VARIANT)
    if A_log is None and not VARIANT.bounded:
        report(mailbox, tolerated, tl.where(mildest > 0, POSITIVE_DECAY, 0), first_chunk + chunk - start // C)
    is_stepwise = tl.full([], False, tl.int1)
    if VARIANT.may_reflect:
        erasures = tl.sum(tl.where(i == j, erased, 0.0), axis=1) if VARIANT.channel_gates else strength * key_squares
        is_stepwise = reflects(erasures * key_norm * key_norm, 0.0 if VARIANT.channel_decay else mildest)
    if snapshot_slots is not None:
        is_stepwise |= tl.max(tl.load(snapshot_slots + start + steps, steps < length - 1, -1)) >= 0
    if stepwise is not None:
        tl.store(stepwise + head * (tl.num_programs(0) // heads) + chunk, is_stepwise.to(tl.int32))
    lower = tl.where(j < i, erased * (strength * key_norm)[:, None] * key_norm[None, :], 0.0)
    inverse = _inverse(lower, i, j, VARIANT) * key_norm[:, None] * strength[None, :]
    mixer = mixers + i * C + j
    read = tl.where(j <= i, read * query_norm[:, None], 0.0)
    store(mixer, dot(unbiased(read, VARIANT), unbiased(inverse, VARIANT), VARIANT))
    store(mixer + C * C, inverse)
    if not VARIANT.wide:
        tl.store(mixer + 2 * C * C, remainder(inverse))
