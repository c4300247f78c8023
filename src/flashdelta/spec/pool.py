"""The recurrent states of many sequences, in one tensor that calls update in place."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, Self

import torch
from torch import Tensor

Layout = Literal["vk", "kv"]
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_layout(layout: str) -> None:
    if layout not in ("vk", "kv"):
        raise ValueError(f"layout must be 'vk' or 'kv', got {layout!r}")


def check_matrices(name: str, states: Tensor) -> None:
    """Each head's matrix is one run of memory, by rows or by columns, and shares none with another."""
    if states.is_contiguous():
        return
    (*counts, rows, columns), (*strides, row_stride, column_stride) = states.shape, states.stride()
    by_rows = (columns == 1 or column_stride == 1) and (rows == 1 or row_stride == columns)
    is_valid, span = by_rows or (row_stride == 1 and column_stride == rows), rows * columns
    for stride, count in sorted(zip(strides, counts, strict=True)):
        is_valid &= count == 1 or stride >= span
        span += stride * (count - 1)
    if not is_valid:
        raise ValueError(
            f"{name} must hold each head's matrix densely and apart from the others, "
            f"got shape {list(states.shape)} with strides {list(states.stride())}"
        )


def is_stored_by_rows(states: Tensor) -> bool:
    return states.stride(-1) == 1 or states.size(-1) == 1


def memory_layout(states: Tensor, layout: Layout) -> Layout:
    """The order of each matrix in memory, which is not that of its axes in a transposed view."""
    return "kv" if is_stored_by_rows(states) == (layout == "kv") else "vk"


def matrix_shape(layout: Layout, key_dim: int, value_dim: int) -> tuple[int, int]:
    return (value_dim, key_dim) if layout == "vk" else (key_dim, value_dim)


def with_own_storage(view: Tensor) -> Tensor:
    """The same memory, as a tensor that PyTorch does not relate to the other views of its buffer.

    torch.compile cannot prove that interleaved views are disjoint, and refuses to mutate them if their dtypes differ.
    """
    is_real = type(view) is Tensor and (view.is_cuda or view.is_cpu) and view.numel() > 0
    return torch.from_dlpack(torch.to_dlpack(view)) if is_real else view


def new_rounding_seed(seed: int | None, device: torch.device) -> Tensor | None:
    if seed is not None and not (isinstance(seed, int) and -(2**63) <= seed < 2**63):
        raise ValueError(f"rounding_seed must be an integer that fits int64, got {seed!r}")
    return None if seed is None else torch.full((), seed, dtype=torch.int64, device=device)


def _check_rounding_seed(seed: Tensor, states: Tensor) -> None:
    if not (isinstance(seed, Tensor) and seed.dtype == torch.int64 and seed.numel() == 1):
        raise TypeError("rounding_seed must be a tensor of one int64, which each step can advance in place")
    if states.dtype == torch.float32:
        raise ValueError("rounding_seed is for bfloat16 and float16 pools, and this one is float32")


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class StatePool:
    """A view of the caller's own state tensor. It is never copied.

    Attributes:
        tensor: `[slots, HV, V, K]`, or `[slots, HV, K, V]` in the `"kv"` layout; fp32, bf16 or fp16.
            Slots and heads may be padded or interleaved with other data.
        layout: The order of the last two axes.
        null_zero: Slot 0 is a null slot, as negative slots always are.
        history: `[slots, C, W - 1]` with any strides: each slot's last inputs to a `ShortConv`, oldest first. Any
            further entries are left alone, unless it is `rolling`.
        rolling: A `verify` over a slot table keeps all its drafts' inputs in the history of the row's first slot, as
            vLLM does. That needs `W - 2 + M` entries. Otherwise each snapshot's slot gets its own window.
        rounding_seed: One int64 on the pool's device. With it, `decode`, `verify` and `commit` round every entry of
            a bf16 or fp16 state stochastically, and add 1 to it. By default only entries that would not move are.
    """

    tensor: Tensor
    _: KW_ONLY
    layout: Layout = "vk"
    null_zero: bool = False
    history: Tensor | None = None
    rolling: bool = False
    rounding_seed: Tensor | None = None

    def __post_init__(self) -> None:
        check_layout(self.layout)
        tensor = self.tensor
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a state pool's tensor must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"a state pool's tensor must be float32, bfloat16 or float16, got {tensor.dtype}")
        if tensor.ndim != 4:
            raise ValueError(f"a state pool's tensor must have 4 axes, got shape {list(tensor.shape)}")
        is_eager = not torch.compiler.is_compiling()
        if is_eager:  # a graph's strides may be symbols, so its operations check them as they run
            check_matrices("a state pool's tensor", tensor)
        if self.rounding_seed is not None:
            _check_rounding_seed(self.rounding_seed, tensor)
        history = self.history
        if history is None:
            return
        if not (isinstance(history, Tensor) and history.ndim == 3 and history.size(0) == tensor.size(0)):
            raise ValueError(f"history must be a tensor of shape [{len(self)}, C, entries]")
        if is_eager and history.untyped_storage() is tensor.untyped_storage():
            object.__setattr__(self, "history", with_own_storage(history))

    @classmethod
    def zeros(
        cls,
        slots: int,
        heads: int,
        *,
        key_dim: int,
        value_dim: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        layout: Layout = "vk",
        null_zero: bool = False,
        rounding_seed: int | None = None,
    ) -> Self:
        """Allocate a pool of zero states for `heads` value heads."""
        tensor = torch.zeros(slots, heads, *matrix_shape(layout, key_dim, value_dim), dtype=dtype, device=device)
        seed = new_rounding_seed(rounding_seed, tensor.device)
        return cls(tensor, layout=layout, null_zero=null_zero, rounding_seed=seed)

    def __len__(self) -> int:
        return self.tensor.shape[0]

    @property
    def key_dim(self) -> int:
        return self.tensor.size(2 + self.layout.index("k"))

    @property
    def value_dim(self) -> int:
        return self.tensor.size(2 + self.layout.index("v"))
