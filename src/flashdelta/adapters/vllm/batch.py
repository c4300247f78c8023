"""Turns vLLM's description of a batch, a `GDNAttentionMetadata`, into one call. It reads nothing from the device.

vLLM sorts a batch's rows into *spec* rows, which verify drafts, and *plain* rows: first decodes, then prefills.
"""

from typing import Any

from ...api import decode, prefill, verify
from ...spec.snapshots import Checkpoints
from ..engine import Core, Tokens
from .mixed import rows_in_order


def run_batch(core: Core, x: Tokens, batch: Any) -> None:
    """Fill all of `x.out`, with zeros for padding."""
    if not batch.num_spec_decodes:
        run_plain_rows(core, x, batch)
    elif has_plain_rows(batch):
        core.run(prefill, x, **rows_in_order(batch))
    else:
        run_spec_rows(core, x, batch, slots=batch.spec_state_indices_tensor)


def run_spec_rows(core: Core, x: Tokens, batch: Any, **cache: Any) -> None:
    accepted, offsets = batch.num_accepted_tokens, batch.spec_query_start_loc
    core.run(verify, x, accepted=accepted, cu_seqlens=offsets, **cache)


def run_plain_rows(core: Core, x: Tokens, batch: Any) -> None:
    # Only a prefill promises invariant bits. And vLLM also calls a prompt's last token a decode, if it comes alone.
    if batch.num_prefills or core.batch_invariant:
        run_as_prompts(core, x, batch)
    else:
        decodes = count_decodes(batch)
        x.zero_from(decodes)
        core.run(decode, x.between(0, decodes), slots=batch.non_spec_state_indices_tensor[:decodes])


def run_as_prompts(core: Core, x: Tokens, batch: Any, first_row: int = 0) -> None:
    """The plain rows from this one on. Every other token outputs zeros."""
    rows, wanted = slice(first_row, None), batch.checkpoint
    core.run(
        prefill,
        x,
        slots=batch.non_spec_state_indices_tensor[rows],
        cu_seqlens=batch.non_spec_query_start_loc[rows],
        has_state=batch.has_initial_state[rows] if batch.num_prefills else None,
        checkpoints=wanted
        and Checkpoints(wanted.state_indices[rows, None], positions=wanted.checkpoint_offsets[rows, None]),
    )


def has_plain_rows(batch: Any) -> bool:
    return bool(batch.num_prefills or batch.num_decodes)


def count_decodes(batch: Any) -> int:
    """Padding may add tokens without rows, or rows without tokens."""
    return int(min(batch.num_decodes, batch.num_decode_tokens))
