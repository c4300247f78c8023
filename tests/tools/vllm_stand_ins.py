"""CPU functions with the signatures of vLLM 0.36's kernels. They compute, and refuse the layouts that those refuse."""

import itertools
from types import SimpleNamespace

import torch
from torch.nn.functional import rms_norm, silu, softplus

HEAD = 128
FLA_OPS = "vllm.third_party.flash_linear_attention.ops"
MAMBA_OPS = "vllm.model_executor.layers.mamba.ops"


def expect(tensor, dtype, *shape):
    assert (tensor.dtype, tensor.shape, tensor.is_contiguous()) == (dtype, shape, True)


def spans(offsets):
    return [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]


def unit(x):
    return x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def heads_of(packed, value_heads, key_dim=HEAD, value_dim=HEAD):
    keys, v = packed.tensor_split([-value_heads * value_dim], dim=1)
    return *keys.unflatten(1, (2, -1, key_dim)).unbind(1), v.unflatten(1, (value_heads, value_dim))


def log_decay(raw, A_log, dt_bias, lower_bound=None):
    rate, biased = A_log.exp().view(-1, *[1] * (raw.ndim - 2)), raw.float() + dt_bias.view(raw.shape[1:])
    return -rate * softplus(biased) if lower_bound is None else lower_bound * (rate * biased).sigmoid()


def convolve(x, weight, history, offsets, slots, resumes=None):
    assert slots.dtype == offsets.dtype == torch.int32 and slots.min() > 0
    out = []
    for row, (span, slot) in enumerate(zip(spans(offsets), slots, strict=True)):
        stream = torch.cat([history[slot] * (resumes is None or resumes[row]), x[span].T], dim=1)
        out.append(silu((stream.float().unfold(1, 4, 1) * weight[:, None]).sum(-1)).T)
        history[slot] = stream[:, -3:]
    return torch.cat(out).to(x.dtype)


def one_token_rows(count):
    return torch.arange(count + 1, dtype=torch.int32)


def recur(q, k, v, decay, beta, offsets, states):
    """`states` is `[rows, HV, V, K]`."""
    q, k = (t.float().repeat_interleave(v.size(1) // t.size(1), dim=1) for t in (q, k))
    out, final = torch.empty(v.shape), states.to(torch.float32, copy=True)
    for span, state in zip(spans(offsets), final, strict=True):
        for t in range(span.start, span.stop):
            state *= decay[t].view(len(state), 1, -1)
            update = beta[t, :, None] * (v[t] - torch.einsum("hvk,hk->hv", state, k[t]))
            state += update[:, :, None] * k[t, :, None]
            out[t] = torch.einsum("hvk,hk->hv", state, q[t])
    return out, final


def step(packed, decay, beta, pool, slots, scale):
    q, k, v = heads_of(packed, pool.size(1), pool.size(3), pool.size(2))
    out, final = recur(unit(q) * scale, unit(k), v, decay, beta.float().sigmoid(), one_token_rows(len(q)), pool[slots])
    pool[slots] = final.to(pool.dtype)
    return out


def rmsnorm_fn(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True, activation="swish"):
    assert bias is None and group_size is None and norm_before_gate and z.shape == x.shape
    gate = {"swish": silu, "silu": silu, "sigmoid": torch.sigmoid}[activation](z.float())
    return (rms_norm(x.float(), x.shape[-1:], weight, eps) * gate).to(x.dtype)


def causal_conv1d_update(
    x, conv_state, weight, bias=None, activation=None, conv_state_indices=None, *, out=None, enable_pdl=False
):
    assert bias is None and activation == "silu"
    return (x if out is None else out).copy_(
        convolve(x, weight, conv_state, one_token_rows(len(x)), conv_state_indices)
    )


def compute_causal_conv1d_metadata(query_start_loc_p_cpu, *, device):
    return {"offsets": query_start_loc_p_cpu.tolist()}, "rows", "chunks"


def causal_conv1d_fn(
    x, weight, bias, conv_states, query_start_loc, cache_indices=None, has_initial_state=None, *, metadata=None
):
    plan = metadata.nums_dict, metadata.batch_ptr, metadata.token_chunk_offset_ptr
    assert plan == compute_causal_conv1d_metadata(query_start_loc, device=x.device)
    assert bias is None and x.stride(0) == 1
    result = convolve(x.T, weight, conv_states, query_start_loc, cache_indices, has_initial_state)
    return torch.empty_like(x).copy_(result.T)


def gather_initial_states(state, indices, has_initial_state, dtype=None):
    expect(has_initial_state, torch.bool, len(indices))
    return state[indices] * has_initial_state.view(-1, 1, 1, 1)


def gdn_prefill_conv(
    x,
    weight,
    conv_states,
    query_start_loc,
    cache_indices,
    has_initial_state,
    a,
    b,
    A_log,
    dt_bias,
    num_k_heads,
    head_dim,
    output_g_exp=False,
    beta_scale=1.0,
):
    expect(weight, torch.bfloat16, (2 * num_k_heads + len(A_log)) * head_dim, 4)
    expect(has_initial_state, torch.bool, len(cache_indices))
    q, k, v = heads_of(convolve(x, weight, conv_states, query_start_loc, cache_indices, has_initial_state), len(A_log))
    g = log_decay(a, A_log, dt_bias)
    return unit(q).bfloat16(), unit(k).bfloat16(), v, g.exp() if output_g_exp else g, beta_scale * b.float().sigmoid()


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state, output_final_state, cu_seqlens, output, output_state, state_indices, **tuning
):
    """FlashInfer's."""
    assert output_final_state and tuning.keys() <= {"max_seqlen", "use_cp"}
    assert tuning["max_seqlen"] >= cu_seqlens.diff().max()
    out, output_state[state_indices] = recur(
        q.float() * HEAD**-0.5, k, v, g, beta, cu_seqlens, initial_state[state_indices]
    )
    return output.copy_(out), output_state


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out, ssm_state_indices, use_qk_l2norm_in_kernel=False
):
    assert use_qk_l2norm_in_kernel
    expect(out, mixed_qkv.dtype, len(mixed_qkv), 1, *initial_state.shape[1:3])
    out[:, 0] = step(mixed_qkv, log_decay(a, A_log, dt_bias).exp(), b, initial_state, ssm_state_indices, scale)
    return out, initial_state


def fused_gdn_decode_post_conv_mtp(
    mixed_qkv,
    a,
    b,
    A_log,
    dt_bias,
    state_indices,
    cu_seqlens,
    num_accepted_tokens,
    state,
    output_gate,
    norm_weight,
    out=None,
    scale=HEAD**-0.5,
    norm_eps=1e-5,
    output_gate_activation="silu",
    enable_pdl=False,
):
    """For rows of one width."""
    rows, width = len(state_indices), len(mixed_qkv) // len(state_indices)
    expect(state_indices, torch.int32, rows, width)
    assert cu_seqlens.tolist() == list(range(0, rows * width + 1, width))
    assert all(1 <= count <= width for count in num_accepted_tokens.tolist())
    decay, plain = log_decay(a, A_log, dt_bias).exp(), torch.empty(out.shape)
    previous = state_indices[range(rows), num_accepted_tokens - 1]
    for t, slots in enumerate(state_indices.T):
        state[slots], previous = state[previous], slots
        plain[t::width] = step(mixed_qkv[t::width], decay[t::width], b[t::width], state, slots, scale)
    return out.copy_(rmsnorm_fn(plain, norm_weight, None, output_gate, norm_eps, activation=output_gate_activation))


def fused_kda_decode(
    x,
    weight,
    bias,
    conv_state,
    raw_g,
    raw_beta,
    A_log,
    dt_bias,
    state_indices,
    state,
    out=None,
    lower_bound=None,
    output_gate=None,
    norm_weight=None,
    norm_eps=1e-5,
):
    rows, heads = len(x), len(A_log)
    assert bias is None and heads in (12, 24, 48, 96)
    expect(weight, torch.float32, 3, 4, heads * HEAD)
    expect(raw_g, torch.bfloat16, 1, rows, heads, HEAD)
    expect(raw_beta, torch.bfloat16, 1, rows, heads)
    expect(out, torch.bfloat16, *raw_g.shape)
    expect(norm_weight, torch.float32, HEAD)
    packed = convolve(x, weight.mT.flatten(0, 1), conv_state, one_token_rows(rows), state_indices)
    decay = log_decay(raw_g[0], A_log, dt_bias, lower_bound).exp()
    plain = step(packed, decay, raw_beta[0], state, state_indices, HEAD**-0.5)
    return out.copy_(rmsnorm_fn(plain, norm_weight, None, output_gate, norm_eps, activation="sigmoid"))


def replayed(state, rings, slot, places, *, cumulative):
    """A slot's state after the records at these places."""
    state, earlier = state[slot].to(torch.float32, copy=True), 0
    for place in places:
        update, key, decay = (ring[slot, :, place].float() for ring in rings)
        key = key.repeat_interleave(len(update) // len(key), dim=0)
        state = state * (decay - earlier).exp()[:, None, None] + update[:, :, None] * key[:, None]
        earlier = decay * cumulative
    return state


def recorded_step(state, packed, decay, beta, scale):
    """The state after one token, its output, and its update and key."""
    q, k, v = heads_of(packed[None], len(state), state.size(2), state.size(1))
    state, key = state * decay.exp()[:, None, None], unit(k[0])
    keys, queries = (t.repeat_interleave(len(state) // len(key), dim=0) for t in (key, unit(q[0]) * scale))
    update = beta.float().sigmoid()[:, None] * (v[0] - torch.einsum("hvk,hk->hv", state, keys))
    state = state + update[:, :, None] * keys[:, None]
    return state, torch.einsum("hvk,hk->hv", state, queries), update, key


def fused_recurrent_gated_delta_rule_replayssm(
    mixed_qkv, a, b, A_log, dt_bias, scale, pool, d_cache, k_cache, g_cache, out, slots, write_pos, is_flush, l2norm
):
    expect(write_pos, torch.int32, len(slots))
    expect(is_flush, torch.int8, len(slots))
    assert l2norm and d_cache.dtype == k_cache.dtype == pool.dtype
    rings, decays = (d_cache, k_cache, g_cache), log_decay(a, A_log, dt_bias)
    for row, (slot, place) in enumerate(zip(slots.tolist(), write_pos.tolist(), strict=True)):
        state = replayed(pool, rings, slot, range(place), cumulative=False)
        state, out[row, 0], *record = recorded_step(state, mixed_qkv[row], decays[row], b[row], scale)
        if is_flush[row]:
            pool[slot] = state
        else:
            d_cache[slot, :, place], k_cache[slot, :, place], g_cache[slot, :, place] = *record, decays[row]


def gdn_replayssm_verify(
    mixed_qkv, a, b, A_log, dt_bias, pool, d_cache, k_cache, g_cache, starts, counts, slots, offsets, out, **sizes
):
    places, window = d_cache.size(2), sizes["logical_window"]
    assert sizes["max_query_len"] <= 8 and window + sizes["max_query_len"] <= places
    assert starts.shape == counts.shape == (len(pool),)
    rings, decays = (d_cache, k_cache, g_cache), log_decay(a, A_log, dt_bias)
    for slot, span in zip(slots.tolist(), spans(offsets), strict=True):
        start, count = int(starts[slot]), int(counts[slot])
        state = replayed(pool, rings, slot, [(start + j) % places for j in range(count)], cumulative=True)
        total = g_cache[slot, :, (start + count - 1) % places] * (count > 0)
        if count + span.stop - span.start > window:
            pool[slot], total = state, 0
        for offset, token in enumerate(range(span.start, span.stop), start + count):
            state, out[token], *record = recorded_step(state, mixed_qkv[token], decays[token], b[token], sizes["scale"])
            place, total = offset % places, total + decays[token]
            d_cache[slot, :, place], k_cache[slot, :, place], g_cache[slot, :, place] = *record, total


def get_workspace_size(T_total, H, N=1):
    return (T_total + 16 * N) * H


def fwd(
    q, k, v, g, beta, scale, out, workspace, A_log, dt_bias, lower_bound, *, cu_seqlens, initial_state, final_state
):
    """FlashKDA's. The order of its last arguments depends on the release."""
    (_, tokens, heads), rows = beta.shape, len(initial_state)
    for tensor in (q, k, v, g, out):
        expect(tensor, torch.bfloat16, 1, tokens, heads, HEAD)
    for tensor in (initial_state, final_state):
        expect(tensor, torch.float32, rows, heads, HEAD, HEAD)
    expect(dt_bias, torch.float32, heads, HEAD)
    expect(cu_seqlens, torch.int32, rows + 1)
    expect(workspace, torch.uint8, get_workspace_size(tokens, heads, rows))
    decay, strength = log_decay(g[0], A_log, dt_bias, lower_bound).exp(), beta[0].float().sigmoid()
    out[0], final_state[:] = recur(unit(q[0]) * scale, unit(k[0]), v[0], decay, strength, cu_seqlens, initial_state)


FLASHKDA = SimpleNamespace(get_workspace_size=get_workspace_size, fwd=fwd)
MODULES = {
    "vllm._flashkda_C": [],
    "vllm._custom_ops": [fused_gdn_decode_post_conv_mtp, fused_kda_decode],
    "vllm.v1.attention.backends.utils": [compute_causal_conv1d_metadata],
    f"{MAMBA_OPS}.causal_conv1d": [causal_conv1d_fn, causal_conv1d_update],
    f"{MAMBA_OPS}.gather_initial_states": [gather_initial_states],
    f"{MAMBA_OPS}.gdn_prefill_conv": [gdn_prefill_conv],
    f"{FLA_OPS}.fused_recurrent": [fused_recurrent_gated_delta_rule_packed_decode],
    f"{MAMBA_OPS}.gdn_replayssm": [gdn_replayssm_verify],
    f"{FLA_OPS}.fused_recurrent_replayssm": [fused_recurrent_gated_delta_rule_replayssm],
    f"{FLA_OPS}.layernorm_guard": [rmsnorm_fn],
    "flashinfer.gdn_prefill": [chunk_gated_delta_rule],
}
