"""Lets a cache that records its past be cropped across masked tokens.

Its record of the convolution's inputs has them first, so that the window is always its end. The record carries a note
of where they really lay. transformers replaces that tensor whenever it changes, so no note outlives its record.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def masked_so_far(entry: Any) -> Tensor | None:
    """`[B, T]`: which of the latest recorded tokens were masked, if any may have been."""
    if entry is None or not (entry.record_past and entry.has_previous_state[0]):
        return None
    return getattr(entry.conv_states[0], "flashdelta_masked", None)


def note_masked(entry: Any, earlier: Tensor | None, keep: Tensor | None, length: int) -> None:
    """After a call of `length` tokens. `earlier` is what `masked_so_far` gave before it."""
    if entry is None or not entry.record_past:
        return
    if keep is not None:
        entry.conv_states[0].flashdelta_masked = ~keep if earlier is None else torch.cat((earlier, ~keep), 1)
    elif earlier is not None:
        entry.conv_states[0].flashdelta_masked = pad(earlier, (0, length))


def crop_of_kept_tokens(stock: Callable[..., None]) -> Callable[..., None]:
    def crop(entry: Any, tokens_to_remove: int) -> None:
        if tokens_to_remove < 0 and (masked := masked_so_far(entry)) is not None:
            # Each masked token that goes spares one input at the end of its row.
            record, spared = entry.conv_states[0], masked[:, tokens_to_remove:].sum(1)[:, None, None]
            columns = (torch.arange(record.size(2), device=record.device) + spared).clamp_max(record.size(2) - 1)
            entry.conv_states[0] = record.gather(2, columns.expand_as(record))
        stock(entry, tokens_to_remove)

    return crop
