"""Chunks that a prefill runs a token at a time in fp32: those with a checkpoint inside, and those that reflect.

With beta near 2 a step flips the state along its key, and so erases none of the rounding errors of bf16 products.
`csrc/prefill/reflection.cuh` has the same test.
"""

import triton
import triton.language as tl

from .addressing import ROW_BLOCK, at, within
from .arithmetic import store
from .jobs import TRANSITION
from .rule import L2_EPSILON, decayed, erase_gate, inverse_norm, log2_decay, sum_of_squares, write_gate


@triton.jit
def reflects(erasures: tl.tensor, log2_decays: tl.tensor) -> tl.tensor:
    """Whether a chunk's negative eigenvalues come near -1, or fairly near in most of what it writes."""
    survives = tl.maximum(erasures - 1.0, 0.0) * tl.exp2(tl.zeros_like(erasures) + log2_decays)
    fourth = (survives * survives) * (survives * survives)
    sixteenth = (fourth * fourth) * (fourth * fourth)
    return (tl.sum(sixteenth) > 0.5) | (tl.sum(fourth - 0.07 * erasures * erasures) > 0)


@triton.jit
def next_stepwise(flags: tl.tensor, first: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """The first such chunk from `first` on, or else `chunks`."""
    found = chunks
    while first < found:
        chunk = first + tl.arange(0, ROW_BLOCK)
        found = tl.min(tl.where(tl.load(flags + chunk, chunk < chunks, 0) != 0, chunk, chunks))
        first += ROW_BLOCK
    return found


@triton.jit
def run_token(
    state: tl.tensor,
    step: tl.tensor,
    job: tl.tuple,
    place: tl.tuple,
    tensors: tl.tuple,
    strides: tl.tuple,
    w: tl.tensor,
    gates: tl.tuple,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Run one of a job's tokens from the caller's own tensors, which nothing has rounded."""
    kind, start, _, head, _, _, first_output = job[:7]
    _, key_head, values = place
    q, k, v, out = tensors
    q_strides, k_strides, v_strides, w_strides, out_strides = strides
    g, g_strides, beta, beta_strides, A_log, dt_bias, lower_bound, scale = gates
    keys = tl.arange(0, VARIANT.keys)
    is_key, is_value = within(keys, VARIANT.key_dim, VARIANT.keys), within(values, VARIANT.value_dim, values.shape[0])
    is_written = is_value & (kind != TRANSITION)
    token = start + step
    query = tl.load(at(q, q_strides, token, key_head) + keys, is_key, 0.0).to(tl.float32)
    key = tl.load(at(k, k_strides, token, key_head) + keys, is_key, 0.0).to(tl.float32)
    value = tl.load(at(v, v_strides, token, head) + values, is_written, 0.0).to(tl.float32)
    if VARIANT.channel_decay:
        gate = tl.load(at(g, g_strides, token, head) + keys, is_key, 0.0)
    else:
        gate = tl.load(at(g, g_strides, token, head))
    if VARIANT.channel_gates:
        erase = erase_gate(tl.load(at(beta, beta_strides, token, head) + keys, is_key, 0.0), VARIANT)
        write = write_gate(tl.load(at(w, w_strides, token, head) + values, is_written, 0.0), VARIANT)
    else:
        erase = erase_gate(tl.load(at(beta, beta_strides, token, head)), VARIANT)
        write = erase
    state = decayed(state, log2_decay(gate, A_log, dt_bias, lower_bound, head, keys, VARIANT))
    erased, squares = tl.sum(state * (erase * key)[None, :], axis=1), sum_of_squares(key)
    if VARIANT.l2norm:  # an approximate norm would stretch the state the same way at every reflection
        erased = tl.div_rn(erased, squares + L2_EPSILON)
    state += (write * value * inverse_norm(squares, VARIANT) - erased)[:, None] * key[None, :]
    output = tl.sum(state * query[None, :], axis=1) * (inverse_norm(sum_of_squares(query), VARIANT) * scale)
    store(at(out, out_strides, token, head) + values, output, is_value & (token >= first_output))
    return state
