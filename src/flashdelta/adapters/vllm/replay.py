"""A batch under `--use-replayssm`. Each page has rings of records after its state, and vLLM moves their cursors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api import decode
from ...spec.records import Records
from ..engine import Core, Tokens
from .batch import count_decodes, has_plain_rows, run_as_prompts, run_plain_rows, run_spec_rows


class Replay(NamedTuple):
    rings: Sequence[Tensor]  # updates, keys and decays
    capacity: int
    cursors: Tensor | None = None  # with speculation: each slot's start and count, which move after sampling
    counts: Tensor | None = None  # without it: each slot's count, in the one layer that moves them for its cache group


def run_replay_batch(core: Core, x: Tokens, batch: Any, replay: Replay) -> None:
    """Fill all of `x.out`. A prefill takes no records, so a mixed batch is two calls."""
    if replay.cursors is None:
        _run_without_speculation(core, x, batch, replay)
    elif not batch.num_spec_decodes:
        run_plain_rows(core, x, batch)  # decodes too write their states, since vLLM then empties these rows' rings
    elif not has_plain_rows(batch):
        _run_drafts(core, x, batch, replay)
    elif batch.spec_sequence_masks_cpu[: batch.num_spec_decodes].all():
        _run_drafts(core, x.between(0, batch.num_spec_decode_tokens), batch, replay)
        run_plain_rows(core, x.between(batch.num_spec_decode_tokens), batch)
    else:
        # Each call zeroes the tokens of the other, so the two kinds cannot stay interleaved.
        drafts, plain = x.gathered(batch.spec_token_indx), x.gathered(batch.non_spec_token_indx)
        _run_drafts(core, drafts, batch, replay)
        run_plain_rows(core, plain, batch)
        x.out.index_copy_(0, batch.spec_token_indx, drafts.out).index_copy_(0, batch.non_spec_token_indx, plain.out)
        x.zero_from(len(drafts.out) + len(plain.out))


def _run_drafts(core: Core, x: Tokens, batch: Any, replay: Replay) -> None:
    assert replay.cursors is not None
    slots = batch.spec_state_indices_tensor[:, 0]
    starts, counts = replay.cursors.index_select(0, slots).unbind(1)
    records = Records(*replay.rings, starts=starts, counts=counts, capacity=replay.capacity, cumulative=True)
    run_spec_rows(core, x, batch, slots=slots, records=records)


def _run_without_speculation(core: Core, x: Tokens, batch: Any, replay: Replay) -> None:
    slots, decodes = batch.non_spec_state_indices_tensor, count_decodes(batch)
    if batch.num_prefills:
        run_as_prompts(core, x, batch, first_row=batch.num_decodes)  # first, because it zeroes the decodes' output
        if replay.counts is not None:
            replay.counts.index_fill_(0, slots[batch.num_decodes :].long(), 0)
    else:
        x.zero_from(decodes)
    if decodes:
        slots = slots[:decodes]
        if replay.counts is not None:
            _plan_step(batch, slots, replay)
        records = Records(*replay.rings, counts=batch.write_pos_d[:decodes])
        flush = batch.is_flush_d[:decodes].view(torch.bool)
        core.run(decode, x.between(0, decodes), slots=slots, records=records, flush=flush)


def _plan_step(batch: Any, slots: Tensor, replay: Replay) -> None:
    """vLLM's own kernel fills in each row's count and flush, which the prefix cache has a say in."""
    from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

    plan_replayssm_decode(
        replay.counts,
        slots,
        batch.write_pos_d,
        batch.is_flush_d,
        buffer_len=replay.capacity,
        seq_lens=batch.replayssm_seq_lens_d,
        align_block_size=batch.replayssm_align_block_size,
    )
