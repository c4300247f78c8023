"""SGLang's linear-attention calls, made with the native API on SGLang's own tensors. Copy what you need.

`pool` is `fd.StatePool(ssm_states)`, where slot 0 is live and -1 pads. For a fused convolution, give it
`history=conv_states` (GDN's `[slots, C, W - 1]`) or `history=conv_states.mT` (KDA's `[slots, W - 1, C]`).

`inputs` are q, k, v, g and beta, each `[1, T, ...]`. `layer` is any of `gates`, `conv` and `norm`: raw gates need the
first, and activated ones must not have it. No function waits for the device.
"""

import itertools

import torch

import flashdelta as fd

CHUNK = 64


def decode(*inputs, pool, cache_indices, query_start_loc, **layer):
    """One token for each request."""
    return fd.decode(*inputs, state=pool, slots=cache_indices, cu_seqlens=query_start_loc, **layer).out


def extend(*inputs, pool, cache_indices, query_start_loc, seq_lens_cpu, **layer):
    """A prefill, and a pool of the states at which its chunks start, request by request: `h` is its `tensor[None]`.

    A padding request's part of that pool means nothing.
    """
    counts = [-(-length // CHUNK) for length in seq_lens_cpu]
    *firsts, total = itertools.accumulate(counts, initial=0)
    history = pool.history.new_empty(total, *pool.history.shape[1:]) if "conv" in layer else None
    starts = fd.StatePool(pool.tensor.new_empty(total, *pool.tensor.shape[1:]), history=history)

    # Column 0 is for the state that a request comes with. Column m is for the one after m chunks.
    columns = range(max(*counts, 2))
    table = [[first + m if m < count else -1 for m in columns] for first, count in zip(firsts, counts, strict=True)]
    table = _upload(table, cache_indices)
    rows = _upload([row for row, count in enumerate(counts) if count], cache_indices)
    starts.tensor[table[rows, 0]] = pool.tensor[cache_indices[rows]]
    if history is not None:
        history[table[rows, 0]] = pool.history[cache_indices[rows]]

    saves = fd.Checkpoints(table[:, 1:], every=CHUNK, pool=starts)
    result = fd.prefill(
        *inputs, state=pool, slots=cache_indices, cu_seqlens=query_start_loc, checkpoints=saves, **layer
    )
    return result.out, starts


def extend_and_track(*inputs, pool, cache_indices, query_start_loc, track_indices, track_lens, **layer):
    """A prefill with no `h`: the last chunk boundary within `track_lens` goes straight to the radix cache's slot."""
    saves = fd.Checkpoints(track_indices[:, None], positions=(track_lens // CHUNK * CHUNK)[:, None])
    return fd.prefill(
        *inputs, state=pool, slots=cache_indices, cu_seqlens=query_start_loc, checkpoints=saves, **layer
    ).out


def target_verify(
    *inputs,
    pool,
    cache_indices,
    query_start_loc,
    intermediate_states_buffer,
    intermediate_state_indices,
    intermediate_conv_window=None,
    retrieve_parent_token=None,
    **layer,
):
    """Chains or trees of drafts. Each draft's state goes to the side buffer, and the pool is untouched."""
    buffer = fd.Snapshots(intermediate_states_buffer, history=intermediate_conv_window, rows=intermediate_state_indices)
    return fd.verify(
        *inputs,
        state=pool,
        slots=cache_indices,
        cu_seqlens=query_start_loc,
        snapshots=buffer,
        parents=retrieve_parent_token,
        **layer,
    )


def _upload(values, like):
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)
