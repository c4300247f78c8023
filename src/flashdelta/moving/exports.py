"""The format of an export, which docs/moving.md describes. Stored ones must stay readable."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..spec.operands import INDEX_DTYPES
from ..spec.pool import FLOAT_DTYPES
from ..spec.problem import MAX_DRAFTS
from .arguments import WIDEST_WINDOW
from .contents import Contents, Tokens
from .heads import Heads

VERSION = 1
_DRAFT_ENTRIES = ("draft_counts", "draft_parents", "draft_keys", "draft_updates", "draft_log2_decays", "draft_inputs")


def pack(contents: Contents, live: Tensor, dtype: torch.dtype, device: torch.device | str) -> dict[str, Tensor]:
    """Drafts are packed end to end, which takes a sync."""
    entries = {"live": live, "states": torch.where(live[:, None, None, None], contents.states_for(dtype), 0.0)}
    if contents.history is not None:
        entries["history"] = torch.where(live[:, None, None], contents.history, 0.0)
    if contents.drafts is not None:
        drafts = contents.drafts._replace(counts=contents.drafts.counts * live)
        real = drafts.is_real().nonzero(as_tuple=True)
        if len(real[0]):
            entries |= {
                "draft_counts": drafts.counts.int(),
                "draft_parents": drafts.parents[real].int(),
                "draft_keys": drafts.keys[real],
                "draft_updates": drafts.updates[real],
                "draft_log2_decays": drafts.log2_decays[real],
            }
            if drafts.inputs is not None:
                entries["draft_inputs"] = drafts.inputs[real]
    version = torch.tensor(VERSION, dtype=torch.int32, device="cpu")  # so that reading it needs no sync
    return {"version": version} | {name: tensor.contiguous().to(device) for name, tensor in entries.items()}


def check_export(exported: Mapping[str, Tensor]) -> None:
    """It may come from a file or another process, so nothing in it is taken on trust."""
    if not isinstance(exported, Mapping):
        raise TypeError(f"exported must be a dict from export_slots, got {type(exported).__name__}")
    version = int(_entry(exported, "version", INDEX_DTYPES))
    if version != VERSION:
        raise ValueError(f"exported has version {version}, and this release of flashdelta reads version {VERSION}")
    rows, heads, value_dim, key_dim = _entry(exported, "states", FLOAT_DTYPES, "N", "HV", "V", "K").shape
    _entry(exported, "live", (torch.bool,), rows)
    history = _entry(exported, "history", FLOAT_DTYPES, rows, "C", "entries") if "history" in exported else None
    if not any(name in exported for name in _DRAFT_ENTRIES):
        return

    counts = _entry(exported, "draft_counts", (torch.int32,), rows).cpu()
    if ((counts < 0) | (counts > MAX_DRAFTS)).any():
        raise ValueError(f"exported['draft_counts'] must be from 0 to {MAX_DRAFTS}")
    total = int(counts.sum())
    parents = _entry(exported, "draft_parents", (torch.int32,), total).cpu()
    position = torch.arange(total, device="cpu") - (counts.cumsum(0) - counts).repeat_interleave(counts)
    if ((parents < -1) | (parents >= position)).any():
        raise ValueError("exported['draft_parents'] has a parent that is neither -1 nor an earlier draft of its row")
    _entry(exported, "draft_keys", (torch.float32,), total, heads, key_dim)
    _entry(exported, "draft_updates", (torch.float32,), total, heads, value_dim)
    if _entry(exported, "draft_log2_decays", (torch.float32,), total, heads, "1 or K").size(2) not in (1, key_dim):
        raise ValueError(f"exported['draft_log2_decays'] must have 1 or {key_dim} decays a head")
    if history is not None or "draft_inputs" in exported:
        channels = _entry(exported, "history", FLOAT_DTYPES, rows, "C", "W - 1").size(1)
        _entry(exported, "draft_inputs", FLOAT_DTYPES, total, channels)
    if history is not None and history.size(2) > WIDEST_WINDOW:
        raise ValueError(f"exported['history'] must have at most {WIDEST_WINDOW} entries beside drafts")


def unpack(exported: Mapping[str, Tensor], heads: Heads, device: torch.device) -> tuple[Contents, Tensor]:
    """A checked export's contents and live rows. Only the chosen heads go to the device."""

    def by_head(name: str) -> Tensor:
        return exported[name][:, heads.values].to(device)

    def by_channel(name: str) -> Tensor | None:
        return heads.take_channels(exported[name], 1).to(device) if name in exported else None

    drafts = None
    if "draft_counts" in exported and len(exported["draft_parents"]):
        token = torch.arange(int(exported["draft_counts"].max()), device=device)
        counts = exported["draft_counts"].to(device).long()
        is_real = token < counts[:, None]
        packed = ((counts.cumsum(0) - counts)[:, None] + token) * is_real
        parents = torch.where(is_real, exported["draft_parents"].to(device).long()[packed], -1)
        keys, updates, decays = (by_head(name)[packed] for name in ("draft_keys", "draft_updates", "draft_log2_decays"))
        inputs = by_channel("draft_inputs")
        drafts = Tokens(counts, parents, keys, updates, decays, None if inputs is None else inputs[packed])
        drafts = drafts.only(is_real)
    return Contents(by_head("states"), by_channel("history"), drafts), exported["live"].to(device)


def _entry(exported: Mapping[str, Tensor], name: str, dtypes: tuple[torch.dtype, ...], *shape: int | str) -> Tensor:
    """A named axis may have any size."""
    if name not in exported:
        raise ValueError(f"exported lacks the entry {name!r}")
    tensor = exported[name]
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        choices = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"exported[{name!r}] must be a tensor of {choices}")
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(isinstance(wanted, int) and size != wanted for size, wanted in sizes):
        raise ValueError(f"exported[{name!r}] must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    return tensor
