"""An all-gather that a failing rank still joins, so that the others raise instead of waiting for it."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

_NOTE_BYTES = 256  # lead each message: why its rank failed, or zeros
_TAG = 0xFD  # keeps these messages apart from the caller's own


class RankError(RuntimeError):
    """Another rank failed, or cannot be reached."""


def exchange(
    work: Callable[[], Tensor | None],
    shape: tuple[int, ...],
    group: dist.ProcessGroup | None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Run `work` and return every rank's result, `[ranks, *shape]`. A result of `None` stands for zeros.

    If `work` raises on any rank, that rank raises its own error, and the others a `RankError` that quotes it.
    """
    uses_nccl = "nccl" in dist.get_backend_config(group)
    size = dist.get_world_size(group), _NOTE_BYTES + math.prod(shape) * dtype.itemsize
    messages = torch.zeros(size, dtype=torch.uint8, device="cuda" if uses_nccl else "cpu")
    notes, results = messages[:, :_NOTE_BYTES], messages[:, _NOTE_BYTES:].view(dtype).view(size[0], *shape)
    rank, gather = dist.get_rank(group), _gather_at_once if uses_nccl else _gather_from_each
    try:
        if (result := work()) is not None:
            results[rank] = result.detach()
    except Exception as error:
        note = f"{type(error).__name__}: {error}".encode()[:_NOTE_BYTES]
        notes[rank, : len(note)] = torch.tensor(list(note), dtype=torch.uint8)
        gather(messages, rank, group)
        raise
    gather(messages, rank, group)
    for sender, text in enumerate(map(bytes, notes.tolist())):
        if reason := text.rstrip(b"\0").decode(errors="ignore"):
            raise RankError(f"rank {sender} failed with {reason}")
    return results


def _gather_at_once(messages: Tensor, rank: int, group: dist.ProcessGroup | None) -> None:
    dist.all_gather_into_tensor(messages.view(-1), messages[rank].clone(), group)


def _gather_from_each(messages: Tensor, rank: int, group: dist.ProcessGroup | None) -> None:
    """gloo's own all-gather is a ring, in which only a dead rank's neighbours notice and the rest wait for them."""
    transfers, lost = [], {}
    for peer in set(range(len(messages))) - {rank}:
        try:
            transfers.append((peer, dist.irecv(messages[peer], group=group, tag=_TAG, group_src=peer)))
            transfers.append((peer, dist.isend(messages[rank], group=group, tag=_TAG, group_dst=peer)))
        except RuntimeError as error:
            lost[peer] = error
    for peer, transfer in transfers:
        try:
            if transfer is not None and peer not in lost:
                transfer.wait()
        except RuntimeError as error:
            lost[peer] = error
    if lost:
        peer, cause = next(iter(lost.items()))
        raise RankError(f"rank {peer} cannot be reached: it died, or did not make this call in time") from cause
