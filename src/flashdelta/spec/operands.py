"""Every tensor of a call, declared once. Validation, the torch operations and the kernels' parameters follow this."""

import functools
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

from .pool import FLOAT_DTYPES

Kind = Literal[
    "tokens",  # [..., head] or [..., head, channel], after the axes that count tokens
    "parameter",  # a layer's weight, which kernels read as a flat array
    "states",  # [slot, head, ...], or [row, column, head, ...] in a side buffer
    "history",  # [slot, channel, entry], or [row, column, channel, entry] in a side buffer
    "records",  # [ring, head, place] or [ring, head, place, channel]
    "rows",  # [row] or [row, column]
    "buffer",  # dense, in a layout of our own
]
INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True, slots=True)
class Operand:
    kind: Kind
    public_name: str = ""  # what an error calls it, if not by its field
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES
    is_written: bool = False
    is_bound: bool = False  # it stays the same from call to call, so `bind` can fix it


_TOKENS, _INDICES = Operand("tokens"), Operand("rows", dtypes=INDEX_DTYPES)
_weight = functools.partial(Operand, "parameter", is_bound=True)
_of_pool = functools.partial(Operand, is_written=True, is_bound=True)


class Operands(NamedTuple):
    """The tensors as the caller gave them.

    With a pool, `source` and `target` are both its tensor. Without one, `source` holds the initial states, if
    any, and `target` is a fresh fp32 tensor. Only validation sees `target` and `out` before they are allocated. A
    commit has no tokens, so all from `q` to `out` are `None`.

    States saved from inside a row go to `snapshots`, and their convolution windows to `snapshot_history`. These are a
    pool's tensors, indexed by the table `snapshot_slots`, or else a side buffer with an axis for rows and one for
    tokens, and then `snapshot_slots` is each sequence's row, if given.

    The three rings of records are a journal's, whose `marks` are their cursors, or else the caller's. Those
    may have a `snapshot_history` too, with an axis for rings and one for places.
    """

    q: Annotated[Tensor, _TOKENS]
    k: Annotated[Tensor, _TOKENS]
    v: Annotated[Tensor, _TOKENS]
    g: Annotated[Tensor, _TOKENS]
    beta: Annotated[Tensor, _TOKENS]
    w: Annotated[Tensor | None, _TOKENS]
    out: Annotated[Tensor, Operand("tokens", is_written=True)]
    source: Annotated[Tensor | None, Operand("states", "state", is_bound=True)]
    target: Annotated[Tensor, _of_pool("states", "state")]
    A_log: Annotated[Tensor | None, _weight()]
    dt_bias: Annotated[Tensor | None, _weight()]
    cu_seqlens: Annotated[Tensor | None, _INDICES]
    slots: Annotated[Tensor | None, _INDICES]
    write_slots: Annotated[Tensor | None, _INDICES]
    has_state: Annotated[Tensor | None, Operand("rows", dtypes=(torch.bool,))]
    accepted: Annotated[Tensor | None, _INDICES] = None
    parents: Annotated[Tensor | None, _INDICES] = None
    is_draft: Annotated[Tensor | None, Operand("rows", dtypes=(torch.bool,))] = None
    conv_weight: Annotated[Tensor | None, _weight("conv.weight")] = None
    conv_bias: Annotated[Tensor | None, _weight("conv.bias")] = None
    history: Annotated[Tensor | None, _of_pool("history", "state.history")] = None
    norm_weight: Annotated[Tensor | None, _weight("norm.weight")] = None
    norm_gate: Annotated[Tensor | None, Operand("tokens", "norm.gate")] = None
    snapshots: Annotated[
        Tensor | None, Operand("states", "the states of snapshots or checkpoints", is_written=True)
    ] = None
    snapshot_history: Annotated[
        Tensor | None, Operand("history", "the history of snapshots, checkpoints or records", is_written=True)
    ] = None
    snapshot_slots: Annotated[Tensor | None, Operand("rows", "snapshots.rows or checkpoints.slots", INDEX_DTYPES)] = (
        None
    )
    snapshot_positions: Annotated[Tensor | None, Operand("rows", "checkpoints.positions", INDEX_DTYPES)] = None
    flush: Annotated[Tensor | None, Operand("rows", dtypes=(torch.bool,))] = None
    record_rows: Annotated[Tensor | None, Operand("rows", "records.rows", INDEX_DTYPES)] = None
    record_starts: Annotated[Tensor | None, Operand("rows", "records.starts", INDEX_DTYPES)] = None
    record_counts: Annotated[Tensor | None, Operand("rows", "records.counts", INDEX_DTYPES)] = None
    record_keys: Annotated[Tensor | None, _of_pool("records", "records.keys")] = None
    record_updates: Annotated[Tensor | None, _of_pool("records", "records.updates")] = None
    record_decays: Annotated[Tensor | None, _of_pool("records", "records.decays", (torch.float32,))] = None
    marks: Annotated[Tensor | None, _of_pool("buffer", dtypes=(torch.int64,))] = None
    journal_inputs: Annotated[Tensor | None, _of_pool("buffer")] = None
    rounding_seed: Annotated[Tensor | None, _of_pool("buffer", "state.rounding_seed", (torch.int64,))] = None
    workspace: Annotated[Tensor | None, Operand("buffer", dtypes=(torch.uint8,), is_written=True)] = None

    def saves_to_own_pool(self) -> bool:
        return self.snapshots is not None and self.snapshots.data_ptr() == self.target.data_ptr()

    def has_cursors(self) -> bool:
        """Whether rows resume through records, and so may flush them."""
        return self.marks is not None or self.record_counts is not None


def addresses_of(x: Operands) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in x]


OPERANDS: dict[str, Operand] = {
    name: get_args(hint)[1] for name, hint in get_type_hints(Operands, include_extras=True).items()
}
PUBLIC_NAMES = {name: operand.public_name or name for name, operand in OPERANDS.items()}
WRITTEN = tuple(name for name, operand in OPERANDS.items() if operand.is_written)
BOUND = tuple(name for name, operand in OPERANDS.items() if operand.is_bound)
JOURNAL = ("record_keys", "record_updates", "record_decays", "marks", "journal_inputs")
