"""A call's rows as kernels take them: sizes at run time, and a form at compile time."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from .views import Views


class Sizes(NamedTuple):
    rows: int
    tokens: int
    row_length: int
    longest_row: int
    key_heads: int
    heads: int
    first_live_slot: int
    slot_count: int
    table_width: int
    snapshots: int
    snapshot_every: int
    first_snapshot_slot: int
    snapshot_slot_count: int
    capacity: int
    scale: float
    lower_bound: float
    norm_eps: float

    @classmethod
    def of(cls, views: Views) -> Self:
        problem, options = views.problem, views.problem.options
        return cls(
            *(problem.rows, problem.tokens, problem.row_tokens or 0, problem.longest_row),
            *(problem.key_heads, problem.value_heads, int(options.null_zero), views.slot_count, problem.table_width),
            *(problem.snapshots, options.snapshot_every, *views.snapshot_range, problem.capacity),
            *(problem.scale, float(options.lower_bound or 0), options.norm_eps),
        )


@dataclass(frozen=True, slots=True)
class Form:
    """How a call uses its rows. Which tensors are present says the rest."""

    verifies: bool
    pooled: bool
    one_token: bool
    has_table: bool
    rolling: bool
    newest_first: bool
    staged: bool  # snapshots go to scratch memory, by row and column
    window: int  # of the convolution: its width less one

    @classmethod
    def of(cls, views: Views) -> Self:
        problem, options = views.problem, views.problem.options
        return cls(
            verifies=options.phase == "verify",
            pooled=options.pooled,
            one_token=problem.row_tokens == 1,
            has_table=problem.table_width > 0,
            rolling=options.rolling and problem.table_width > 0,
            newest_first=options.newest_first,
            staged=not options.fuse_snapshots,
            window=max(problem.conv_width - 1, 0),
        )
