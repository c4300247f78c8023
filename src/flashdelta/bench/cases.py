"""What a benchmark case is: its shape, its name and the bytes that it must move."""

from dataclasses import dataclass
from typing import Literal

import torch

from ..call import MAX_HEAD_DIM, Rule

Kind = Literal["prefill", "decode", "accuracy"]
KINDS: tuple[Kind, ...] = ("prefill", "decode", "accuracy")
RULES: dict[Rule, str] = {"gdn": "GDN", "kda": "KDA", "gdn2": "GDN-2"}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FLAVOURS = ("normal", "repeated", "strong", "nodecay")
LOWER_BOUND = -5.0


@dataclass(frozen=True)
class Case:
    """One call. An accuracy case is a prefill that is compared with float64 and not timed.

    Attributes:
        lengths: The tokens of each sequence; all ones for decode.
        bounded: The decay gate is the bounded sigmoid, not the softplus.
        flavour: `strong` has fast decay only, `nodecay` almost none, and `repeated` adds near-equal keys to that.
        packed: Sequences are passed with `cu_seqlens`, not as a `[B, T]` batch.
        state_dtype: The dtype of a decode pool. Prefill reads and writes fp32 states.
        model: The model that has this geometry, if the case stands for one.
    """

    kind: Kind
    rule: Rule
    lengths: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128
    bounded: bool = False
    neg_eigval: bool = False
    flavour: str = "normal"
    packed: bool = True
    dtype: str = "bfloat16"
    state_dtype: str = "float32"
    model: str = ""

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads are not a multiple of {self.key_heads} key heads")
        if max(self.key_dim, self.value_dim) > MAX_HEAD_DIM:
            raise ValueError(f"a head size can be at most {MAX_HEAD_DIM}")

    @property
    def rows(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def name(self) -> str:
        heads = f"h{self.key_heads}:{self.value_heads}"
        size = f"d{self.key_dim}" if self.key_dim == self.value_dim else f"d{self.key_dim}:{self.value_dim}"
        gate = "-bounded" if self.bounded else "" if self.rule == "gdn" or self.kind == "decode" else "-softplus"
        if self.kind == "decode":
            shape = [f"b{self.rows}", "w1", heads, "" if size == "d128" else size, self.state_dtype]
        else:
            shape = [f"mixed{self.tokens}" if self.ragged else f"{self.rows}x{self.lengths[0]}", heads, size]
        flavour = "" if self.flavour == "normal" else self.flavour
        dtype = "" if self.dtype == "bfloat16" else f"{self.dtype}-in"
        return "/".join(filter(None, [self.rule + gate, *shape, flavour, dtype, self.model]))

    @property
    def state_bytes(self) -> int:
        return self.rows * self.value_heads * self.key_dim * self.value_dim * DTYPES[self.state_dtype].itemsize

    @property
    def floor_bytes(self) -> int:
        """Each input read once and each output written once. Decode counts only its states."""
        if self.kind == "decode":
            return 2 * self.state_bytes
        gates = {"gdn": 2, "kda": self.key_dim + 1, "gdn2": 2 * self.key_dim + self.value_dim}[self.rule]
        per_token = 2 * self.key_heads * self.key_dim + self.value_heads * (2 * self.value_dim + gates)
        return self.tokens * per_token * DTYPES[self.dtype].itemsize + 2 * self.state_bytes

    @property
    def tolerance(self) -> float:
        """The relative error above which a result is wrong. Near-equal keys amplify every kernel's rounding."""
        return 1e-1 if self.flavour == "repeated" else 1e-2
