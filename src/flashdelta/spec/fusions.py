"""The work around the recurrence that a call can take on, and the switches that keep it in the same launch."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from torch import Tensor

from ..support.environment import read_switch

MAX_CONV_WIDTH = 4
# By the names that models give them.
ACTIVATIONS: dict[str, Literal["silu", "sigmoid"]] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}
FUSE_VARIABLES = {part: f"FLASHDELTA_FUSE_{part.upper()}" for part in ("conv", "norm", "snapshots")}


@dataclass(frozen=True, slots=True, eq=False)
class ShortConv:
    """A causal depthwise convolution and SiLU, applied to `q`, `k` and `v` first.

    Its C channels are those of a packed `mixed_qkv`: all of q, then k, then v. Earlier inputs come from the pool's
    `history`, which the call updates.

    Attributes:
        weight: `[C, W]` or `[C, 1, W]`, with W from 2 to 4. The last tap multiplies the current token.
        bias: `[C]`.
    """

    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, slots=True, eq=False)
class GatedNorm:
    """`out * rsqrt(mean(out ** 2) + eps) * weight * activation(gate)` over each head, applied last.

    Attributes:
        weight: `[V]`.
        gate: Shaped like `v`. It is left out for `bind`, and then comes with each call.
    """

    weight: Tensor
    gate: Tensor | None = None
    _: KW_ONLY
    eps: float = 1e-6
    activation: Literal["silu", "sigmoid"] = "silu"

    def __post_init__(self) -> None:
        if self.activation not in ("silu", "sigmoid"):
            raise ValueError(f"activation must be 'silu' or 'sigmoid', got {self.activation!r}")
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, got {self.eps}")


@dataclass(frozen=True, kw_only=True, slots=True)
class Fusions:
    """Which parts of a GPU call share the recurrence's launch. A part that is switched off gets a kernel of its own.

    A switch left at `None` follows `FLASHDELTA_FUSE_CONV`, `FLASHDELTA_FUSE_NORM` or `FLASHDELTA_FUSE_SNAPSHOTS`
    (`0` or `1`). By default the back end does whichever is faster.

    Attributes:
        snapshots: Write snapshots straight to the cache. Otherwise they go to scratch memory and are copied.
    """

    conv: bool | None = None
    norm: bool | None = None
    snapshots: bool | None = None

    def switch(self, part: str) -> bool | None:
        chosen: bool | None = getattr(self, part)
        return read_switch(FUSE_VARIABLES[part]) if chosen is None else chosen


DEFAULT_FUSIONS = Fusions()
