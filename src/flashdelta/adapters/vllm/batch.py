"""Turns vLLM's description of a batch, a `GDNAttentionMetadata`, into calls. It reads nothing from the device.

vLLM sorts a batch's rows into *spec* rows, which verify drafts, and the rest: first decodes, then prefills.
"""

from typing import Any

from ...api import decode, prefill, verify
from ...spec.faults import Fault
from ...spec.snapshots import Checkpoints
from .core import Core, Tokens


def run_batch(core: Core, x: Tokens, batch: Any) -> None:
    """Fill all of `x.out`, with zeros for padding."""
    if not batch.num_spec_decodes:
        _run_plain_rows(core, x, batch)
    elif not batch.num_prefills and not batch.num_decodes:
        _run_spec_rows(core, x, batch)
    elif _spec_rows_lead(batch):
        _run_spec_rows(core, x.between(0, batch.num_spec_decode_tokens), batch)
        _run_plain_rows(core, x.between(batch.num_spec_decode_tokens), batch)
    else:
        # The metadata has each kind's offsets only as they are once its tokens are side by side.
        for run, indices in ((_run_spec_rows, batch.spec_token_indx), (_run_plain_rows, batch.non_spec_token_indx)):
            part = x.gathered(indices)
            run(core, part, batch)
            x.out.index_copy_(0, indices, part.out)
        _zero_from(x, len(batch.spec_token_indx) + len(batch.non_spec_token_indx))


def _spec_rows_lead(batch: Any) -> bool:
    if batch.spec_sequence_masks_cpu is None:  # Kimi-K3's builder works it out itself
        return bool(batch.spec_token_start == 0)
    return bool(batch.spec_sequence_masks_cpu[: batch.num_spec_decodes].all())


def _run_spec_rows(core: Core, x: Tokens, batch: Any) -> None:
    """As in vLLM's own kernel, a row whose count is out of range outputs zeros."""
    table, accepted, offsets = batch.spec_state_indices_tensor, batch.num_accepted_tokens, batch.spec_query_start_loc
    core.run(verify, x, slots=table, accepted=accepted, cu_seqlens=offsets, tolerate=Fault.ACCEPTED)


def _run_plain_rows(core: Core, x: Tokens, batch: Any) -> None:
    # Padding may add tokens without rows, or rows without tokens.
    slots, decodes = batch.non_spec_state_indices_tensor, min(batch.num_decodes, batch.num_decode_tokens)
    if batch.num_prefills:
        # This goes first because it zeroes the output of every other token, the decodes' among them.
        rows = slice(batch.num_decodes, None)
        core.run(
            prefill,
            x,
            slots=slots[rows],
            cu_seqlens=batch.non_spec_query_start_loc[rows],
            has_state=batch.has_initial_state[rows],
            checkpoints=_checkpoints(batch.checkpoint, rows),
        )
    else:
        _zero_from(x, decodes)
    if decodes:
        core.run(decode, x.between(0, decodes), slots=slots[:decodes])


def _checkpoints(wanted: Any, rows: slice) -> Checkpoints | None:
    if wanted is None:
        return None
    return Checkpoints(wanted.state_indices[rows, None], positions=wanted.checkpoint_offsets[rows, None])


def _zero_from(x: Tokens, first: int) -> None:
    if first < len(x.out):
        x.out[first:].zero_()
