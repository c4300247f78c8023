"""What a benchmark case runs: its shape, its name and the bytes that it must move."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from ...spec.pool import Layout
from ...spec.problem import MAX_DRAFTS, MAX_KEY_DIM, MAX_VALUE_DIM, Rule

Kind = Literal["prefill", "decode", "verify", "accuracy"]
TIMED_KINDS: tuple[Kind, ...] = ("prefill", "decode", "verify")
RULES: dict[Rule, str] = {"gdn": "GDN", "kda": "KDA", "gdn2": "GDN-2"}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FLAVOURS = ("normal", "repeated", "strong", "nodecay", "trained")
CONV_WIDTH = 4
FUSIONS = ("conv", "norm", "snapshots")


@dataclass(frozen=True)
class Workload:
    """One call. An accuracy case is a prefill that is compared with float64 and not timed.

    Decode and verify cases are *steps*, which update a pool. A verify accepts every draft of the one before it.

    Attributes:
        lengths: The tokens of each sequence; all ones for decode.
        bounded: The decay gate is the bounded sigmoid, not the softplus.
        flavour: `strong` has fast decay only, `nodecay` almost none, and `repeated` adds near-equal keys to that.
            `trained` spreads the heads' decays as a checkpoint does.
        packed: Sequences are passed with `cu_seqlens`, not as a `[B, T]` batch.
        state_dtype: The dtype of a step's pool. Prefill reads and writes fp32 states.
        layout: The order of the states in memory.
        conv: The call begins with the short convolution.
        norm: The call ends with the gated norm.
        layer: A prefill or a decode as an engine makes it: with both of those, over a pool, and after other work.
        spare_tokens: Tokens of a layer's prefill that follow its last row, as in a graph's buffer.
        spare_rows: Empty rows of a layer's prefill, which follow the others and have the null slot.
        journal: The capacity of our journal, or 0 for none. Most rivals have none, and write every state.
        staggered: Rows stand at random places in their rings, and so flush at different steps.
        tree: The drafts are a tree in which each node has two children, and not a chain.
        model: The model that has this geometry, if the case stands for one.
        batch: A name for the `lengths`.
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
    layout: Layout = "vk"
    conv: bool = False
    norm: bool = False
    layer: bool = False
    spare_tokens: int = 0
    spare_rows: int = 0
    journal: int = 0
    staggered: bool = False
    tree: bool = False
    model: str = ""
    batch: str = ""

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads are not a multiple of {self.key_heads} key heads")
        if self.key_dim > MAX_KEY_DIM or self.value_dim > MAX_VALUE_DIM:
            raise ValueError(f"a head size can be at most {MAX_KEY_DIM} for keys and {MAX_VALUE_DIM} for values")
        if self.journal > MAX_DRAFTS:
            raise ValueError(f"a journal holds at most {MAX_DRAFTS} tokens")
        if self.kind == "verify" and (self.ragged or self.width > (self.journal or MAX_DRAFTS)):
            raise ValueError(f"a verify case has rows of one length, at most {self.journal or MAX_DRAFTS} tokens")
        if self.tree and not self.snapshots:
            raise ValueError("a tree case is a verify with snapshots")

    def as_layer(self) -> Self:
        return replace(self, layer=True, conv=True, norm=True)

    @property
    def is_step(self) -> bool:
        return self.kind in ("decode", "verify")

    @property
    def pooled(self) -> bool:
        return self.is_step or self.layer

    @property
    def width(self) -> int:
        """The tokens of each row of a step."""
        return self.lengths[0]

    @property
    def snapshots(self) -> bool:
        return self.kind == "verify" and not self.journal

    @property
    def rolling(self) -> bool:
        """The convolution keeps all its drafts' inputs in one history, as vLLM's does for a chain."""
        return self.conv and self.snapshots and not self.tree

    @property
    def period(self) -> int:
        """The steps from one write of a slot's state to the next."""
        return self.journal // self.width if self.is_step and self.journal else 1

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
        gate = "-bounded" if self.bounded else "" if self.rule == "gdn" or self.is_step else "-softplus"
        if self.is_step:
            parts = {"conv": self.conv, "norm": self.norm, f"journal{self.journal}": self.journal}
            parts |= {"staggered": self.staggered, "tree": self.tree, "kv": self.layout == "kv"}
            shape = [f"b{self.rows}", f"w{self.width}", heads, "" if size == "d128" else size, self.state_dtype]
            shape.append("" if self.layer else "+".join(part for part, present in parts.items() if present))
        else:
            batch = self.batch or (f"mixed{self.tokens}" if self.ragged else f"{self.rows}x{self.lengths[0]}")
            batch += f"-in-{self.tokens + self.spare_tokens}" if self.spare_tokens else ""
            batch += f"+{self.spare_rows}empty" if self.spare_rows else ""
            shape = [batch, heads, size]
        flavour = "" if self.flavour == "normal" else self.flavour
        dtype = "" if self.dtype == "bfloat16" else f"{self.dtype}-in"
        return "/".join(filter(None, [self.rule + gate, *shape, "layer" * self.layer, flavour, dtype, self.model]))

    @property
    def state_bytes(self) -> int:
        return self.rows * self.value_heads * self.key_dim * self.value_dim * DTYPES[self.state_dtype].itemsize

    @property
    def floor_bytes(self) -> int:
        """Each input read once and each output written once. Only a layer's step counts more than its states."""
        if self.is_step and not self.layer:
            return self.state_bytes + self.state_bytes * (self.width if self.snapshots else 1) // self.period
        gates = {"gdn": 2, "kda": self.key_dim + 1, "gdn2": 2 * self.key_dim + self.value_dim}[self.rule]
        per_token = 2 * self.key_heads * self.key_dim + self.value_heads * (2 * self.value_dim + gates)
        elements = self.tokens * per_token
        if self.layer:
            norm_gates = self.tokens * self.value_heads * self.value_dim
            channels = 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
            elements += norm_gates + 2 * self.rows * channels * (CONV_WIDTH - 1)
        return elements * DTYPES[self.dtype].itemsize + 2 * self.state_bytes

    @property
    def tolerance(self) -> float:
        """The relative error above which a result is wrong. Near-equal keys amplify every kernel's rounding."""
        return 1e-1 if self.flavour == "repeated" else 1e-2
