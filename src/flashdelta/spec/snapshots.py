"""Where a call writes states from inside its sequences."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .pool import StatePool


@dataclass(frozen=True, slots=True, eq=False)
class Checkpoints:
    """States that `prefill` saves on its way, for prefix caching.

    Attributes:
        slots: `[N, M]`. Row n's checkpoint m goes to slot `slots[n, m]`. A null slot skips it.
        every: Checkpoint m is the state after `(m + 1) * every` of the row's tokens, if it has them.
        positions: `[N, M]` token counts to use instead. A 0 skips the checkpoint.
        pool: The pool that receives them, if not the call's own. It has the same layout.
    """

    slots: Tensor
    _: KW_ONLY
    every: int = 16
    positions: Tensor | None = None
    pool: StatePool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or not 0 < self.every < 2**31:
            raise ValueError(f"every must be a positive 32-bit integer, got {self.every!r}")
        if not isinstance(self.pool, StatePool | None):
            raise TypeError(f"pool must be a flashdelta.StatePool, got {type(self.pool).__name__}")


@dataclass(frozen=True, slots=True, eq=False)
class Snapshots:
    """A side buffer for the state after each draft token of a `verify`. The pool is then left untouched.

    Attributes:
        states: `[R, M, HV, V, K]`, in the pool's layout. The first three axes may have any strides.
        history: `[R, M, C, W - 1]`, for the convolution's window after each token.
        rows: `[N]`. Sequence n writes to `states[rows[n]]`, by default `states[n]`. A negative one writes nothing.
        newest_first: Column m gets the state m tokens before the last, so rows may be longer than M. Otherwise it
            gets the state after token m.
    """

    states: Tensor
    _: KW_ONLY
    history: Tensor | None = None
    rows: Tensor | None = None
    newest_first: bool = False
