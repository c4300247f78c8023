"""The calls: `copy_slots` on one device, and `export_slots` and `import_slots` for everywhere else."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..spec.faults import Fault, raise_earlier
from ..spec.journal import Journal
from ..spec.pool import StatePool
from .arguments import check_per_row, check_read_slots
from .exports import check_export, pack, unpack
from .heads import Heads
from .place import Place, settled
from .rows import Rows


@torch.no_grad()
def copy_slots(
    state: Journal | StatePool,
    slots: Tensor,
    write_slots: Tensor,
    *,
    to: Journal | StatePool | None = None,
    accepted: Tensor | None = None,
    heads: range | None = None,
    write_heads: range | None = None,
) -> None:
    """Copy sequences, each with its state, its history and its pending tokens. This does not sync.

    Every slot is read before any is written. A row with a null slot on either side is skipped.

    Args:
        state: The source. Only slots that are also destinations change.
        slots: `[N]`, and a slot may repeat. Or a pool's slot table `[N, M]`, with `accepted`.
        write_slots: `[N]`, all different. What was pending in them is dropped.
        to: The destination, by default `state`. It may have another layout, dtype, size or capacity.
        accepted: `[N]`, as in `verify`: the copy gets these drafts folded in, and none pending. Without it, drafts stay
            pending in the copy, so `to` must be a journal with room for them.
        heads: The value heads to read; by default all. The history's q, k and v channels follow them.
        write_heads: The value heads to write; by default all.
    """
    source = Place.of("state", state, "heads", heads)
    destination = Place.of("state" if to is None else "to", state if to is None else to, "write_heads", write_heads)
    raise_earlier(source.device)
    if destination.device != source.device:
        raise ValueError(
            f"to is on device {destination.device}, but state is on {source.device}: use export_slots and import_slots"
        )
    check_read_slots(state, source.pool, slots, accepted)
    check_per_row("write_slots", write_slots, len(slots), source.device)
    source.check_gives(destination, from_table=slots.ndim == 2)

    rows = Rows(len(slots), source.device)
    rows.drop_null(write_slots, destination.pool)
    destination.write(write_slots, Fault.WRITE_SLOT, source.read(slots, accepted, rows), rows)


@torch.no_grad()
def export_slots(
    state: Journal | StatePool,
    slots: Tensor,
    *,
    accepted: Tensor | None = None,
    heads: range | None = None,
    device: torch.device | str | None = None,
) -> dict[str, Tensor]:
    """Return these sequences as new, contiguous tensors, for `import_slots` or for safetensors.

    `state` does not change. The other arguments are as in `copy_slots`. Without `accepted`, a journal's export
    includes its pending drafts, and syncs to count them.

    Args:
        device: Where the tensors go; by default the pool's device. The entry `"version"` is always on the CPU.
    """
    source = Place.of("state", state, "heads", heads)
    raise_earlier(source.device)
    check_read_slots(state, source.pool, slots, accepted)

    rows = Rows(len(slots), source.device)
    contents = source.read(slots, accepted, rows)
    return pack(contents, rows.live, source.pool.tensor.dtype, source.device if device is None else device)


@torch.no_grad()
def import_slots(
    state: Journal | StatePool,
    slots: Tensor,
    exported: Mapping[str, Tensor],
    *,
    accepted: Tensor | None = None,
    heads: range | None = None,
    write_heads: range | None = None,
) -> None:
    """Write an export's sequences to these slots, in place of all that they hold.

    Args:
        slots: `[N]`, one for each row of the export, all different. A null slot skips its row.
        exported: What `export_slots` returned, on any device. It does not change.
        accepted: `[N]`: settles the export's drafts, as in `copy_slots`.
        heads: The export's value heads to read, counted from its first; by default all.
        write_heads: The value heads of `state` to write; by default all.
    """
    destination = Place.of("state", state, "write_heads", write_heads)
    device = destination.device
    raise_earlier(device)
    check_export(exported)
    states, history = exported["states"], exported.get("history")
    check_per_row("slots", slots, len(states), device)
    if accepted is not None:
        check_per_row("accepted", accepted, len(states), device)
    chosen = Heads.of("heads", heads, states, history)
    destination.check_takes("exported", states, history, chosen)
    contents, live = unpack(exported, chosen, device)
    if contents.drafts is not None:
        destination.check_takes_drafts("exported", contents.drafts.log2_decays.size(3))

    rows = Rows(len(slots), device)
    rows.keep(live)
    rows.drop_null(slots, destination.pool)
    destination.write(slots, Fault.SLOT, contents if accepted is None else settled(contents, accepted, rows), rows)
