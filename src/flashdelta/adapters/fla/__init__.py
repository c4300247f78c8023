"""The delta-rule calls of flash-linear-attention (FLA) 0.6.0 to 0.6.2, with its arguments, defaults and results.

`q` and `k` are `[B, T, H, K]` and `v` is `[B, T, HV, V]`. States are `[N, HV, K, V]`, or `[N, HV, V, K]` with
`state_v_first`. Each call returns the output, and the fp32 final states if `output_final_state` asks for them. With
`return_intermediate_states`, a prefill also returns the state that enters each chunk of `chunk_size` tokens.

Hints for FLA's own kernels are accepted. Any other option is either served or refused by name.
"""

from .calls import (
    chunk_gated_delta_rule,
    chunk_gdn,
    chunk_gdn2,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
    fused_recurrent_gdn2,
    fused_recurrent_kda,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
]
