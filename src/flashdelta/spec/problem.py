"""A call as the back ends see it: its options, and the shape that they and its tensors describe."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from .drafts import DraftMode
from .operands import Operands
from .pool import Layout, matrix_shape

Phase = Literal["prefill", "decode", "verify", "commit"]
Rule = Literal["gdn", "kda", "gdn2"]

RULES: tuple[Rule, ...] = get_args(Rule)
MAX_KEY_DIM, MAX_VALUE_DIM = 256, 512
MAX_DRAFTS = 64
L2_EPSILON = 1e-6
# exp(A_log) is held between these powers of e, so that no product of it is inf x 0. Below the least, nothing decays.
# Above the most, only a gate in softplus's exponential tail leaves anything, and there the excess can join the gate.
LOG_RATES = (-80.0, 64.0)


def check_rule(rule: str) -> None:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")


class Options(NamedTuple):
    """Every argument of a call that is not a tensor."""

    phase: Phase
    scale: float | None
    l2norm: bool
    lower_bound: float | None
    raw_beta: bool
    allow_neg_eigval: bool
    layout: Layout
    pooled: bool
    null_zero: bool
    rolling: bool
    tolerated: int  # the bits of a `Fault`
    allow_tf32: bool
    batch_invariant: bool
    norm_eps: float
    norm_silu: bool
    fuse_conv: bool | None  # None leaves it to the back end
    fuse_norm: bool | None
    commit_rule: Rule | Literal[""]  # of the journal that a commit, or a prefill before it starts, settles
    # These come with a call's checkpoints or snapshots.
    snapshot_every: int = 0  # or 0 where positions are given
    snapshot_null_zero: bool = False
    newest_first: bool = False
    fuse_snapshots: bool = True
    # And these with its records.
    record_capacity: int = 0  # or 0 for the whole ring
    cumulative: bool = False

    @property
    def stores_before_tokens(self) -> bool:
        """A verify and a commit store the state that they resume, if any. Other calls store the one they end with."""
        return self.phase in ("verify", "commit")


_Fields = TypeVar("_Fields", Operands, Options)
_POSITIONS = {name: index for kind in (Operands, Options) for index, name in enumerate(kind._fields)}


def replace(fields: _Fields, **changes: Any) -> _Fields:
    """`_replace`, in less host time: that looks up every field, and this only those that change."""
    values = list(fields)
    for name, value in changes.items():
        values[_POSITIONS[name]] = value
    return tuple.__new__(type(fields), values)


class Rings(NamedTuple):
    """The shape of a call's records. It is all zeros without any."""

    rings: int = 0
    places: int = 0  # in each
    capacity: int = 0  # the most records that are pending, or 0 if none are ever read
    group: int = 0  # the value heads that share each key that the call records


class Problem(NamedTuple):
    """What validation learned about a call. Back ends see its tokens as one packed run."""

    rows: int
    tokens: int
    row_tokens: int | None  # None where cu_seqlens gives the lengths
    longest_row: int  # a longer row is null
    options: Options
    rule: Rule
    token_axes: int  # leading axes of q that count tokens: 1 or 2
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    scale: float
    conv_width: int  # 0 without a convolution
    drafts: DraftMode
    table_width: int  # the columns of a slot table, or 0 where each row has one slot
    snapshots: int  # the most that one row saves
    records: Rings
    longest_draft: int = 0  # of a prefill with `is_draft`

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def any_state_is_stored(self) -> bool:
        """Whether a prefill must treat each chunk as if it were its row's last."""
        return self.options.batch_invariant or self.snapshots > 0

    @property
    def may_hand_over_decodes(self) -> bool:
        """Not if each one-token row saves a checkpoint, or may be the end of an invariant prompt."""
        options = self.options
        return options.phase == "prefill" and not options.batch_invariant and options.snapshot_every != 1

    @property
    def defers_decodes(self) -> bool:
        """Whether this is a mixed batch whose one-token rows go to their journal, unless they save a checkpoint."""
        return self.may_hand_over_decodes and self.longest_draft > 0 and self.records.capacity > 0

    @property
    def may_reflect(self) -> bool:
        """Whether a token can erase more than its key holds. See "Beta near 2" in docs/numerics.md."""
        return self.options.allow_neg_eigval or not (self.options.raw_beta and self.options.l2norm)

    def resized(self, rows: int, tokens: int, row_tokens: int | None) -> "Problem":
        longest_row = self.longest_row if self.options.phase == "verify" else tokens
        return tuple.__new__(Problem, (rows, tokens, row_tokens, longest_row, *self[4:]))

    def as_step(self, phase: Literal["decode", "verify"]) -> "Problem":
        """The call that runs some rows of this prefill. It fuses all that it can."""
        saves = {"snapshot_every": 0, "snapshot_null_zero": self.options.null_zero}
        options = replace(self.options, phase=phase, fuse_conv=True, fuse_norm=True, **saves)
        longest_row, snapshots = (self.longest_draft, self.table_width) if phase == "verify" else (1, 0)
        return self._replace(options=options, longest_row=longest_row, snapshots=snapshots, longest_draft=0)

    def state_shape(self, *leading: int) -> tuple[int, ...]:
        return *leading, self.value_heads, *matrix_shape(self.options.layout, self.key_dim, self.value_dim)


# Runs a call, given its operands and their addresses. It may append to that list.
Runner = Callable[[Operands, list[int]], None]
# Gives the runner of calls with this one's counts of rows and tokens.
Sizer = Callable[[Operands, Problem], Runner]
