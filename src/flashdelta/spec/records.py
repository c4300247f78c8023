"""An engine's own rings of records, which a step uses as it does a journal's."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .problem import MAX_DRAFTS


@dataclass(frozen=True, slots=True, eq=False)
class Records:
    """Rings of R places in the caller's tensors, for a `decode` or `verify` over a pool. The caller moves the cursors.

    A record takes a K x V state S to `diag(exp(decay)) S + key update^T`. Row n resumes from its slot's state and the
    `counts[n]` records from place `starts[n]` on, and its tokens go to the places after those, modulo R.

    A `verify` first writes the resumed state to the slot if its tokens would exceed `capacity`. A `decode` whose
    tokens would reach it writes its final state, and records nothing. Both also write for a row that `flush` marks, or
    whose `has_state` is false.

    Attributes:
        updates: `[S, HV, R, V]` in fp32, bf16 or fp16. The first three axes of each tensor may have any strides.
        keys: `[S, H, R, K]` or `[S, HV, R, K]`, after the norm, in the dtype of `updates`.
        decays: Natural logarithms in fp32: `[S, HV, R]` for GDN, and otherwise `[S, HV, R, K]`.
        rows: `[N]`. Row n uses the rings at index `rows[n]`, by default at its slot.
        counts: `[N]`, from 0 to `capacity`. Without it no record is read and no state is written.
        starts: `[N]`, from 0 to R - 1; by default 0.
        capacity: With `counts`, from 1 to 64; by default R. A `verify` needs its tokens' places beyond these.
        cumulative: A GDN record holds the sum of the log decays since the stored state, and not its own alone.
        history: `[S, R, C, W - 1]`. Without `counts`, it gets the convolution's window after each token.
    """

    updates: Tensor
    keys: Tensor
    decays: Tensor
    _: KW_ONLY
    rows: Tensor | None = None
    counts: Tensor | None = None
    starts: Tensor | None = None
    capacity: int | None = None
    cumulative: bool = False
    history: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("updates", "keys", "decays"):
            if not isinstance(tensor := getattr(self, name), Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        if self.counts is None and not (self.starts is None and self.capacity is None):
            raise ValueError("starts and capacity need counts")
        if self.counts is not None and self.history is not None:
            raise ValueError("history cannot be combined with counts; give the pool a rolling history")
        if self.capacity is not None and not (isinstance(self.capacity, int) and 1 <= self.capacity <= MAX_DRAFTS):
            raise ValueError(f"capacity must be from 1 to {MAX_DRAFTS}, got {self.capacity!r}")
