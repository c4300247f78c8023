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


def has_dense_matrices(states: Tensor) -> bool:
    """Whether each head's matrix is one run of memory, by rows or by columns."""
    rows, columns = states.shape[2:]
    row_stride, column_stride = states.stride()[2:]
    by_rows = (columns == 1 or column_stride == 1) and (rows == 1 or row_stride == columns)
    return by_rows or (row_stride == 1 and column_stride == rows)


@dataclass(frozen=True, slots=True, eq=False)
class StatePool:
    """A view of the caller's own state tensor. It is never copied.

    Attributes:
        tensor: `[slots, HV, V, K]`, or `[slots, HV, K, V]` in the `"kv"` layout; fp32, bf16 or fp16.
            Slots and heads may be padded or interleaved with other data.
        layout: The order of the last two axes.
        null_zero: Slot 0 is a null slot, as negative slots always are.
    """

    tensor: Tensor
    _: KW_ONLY
    layout: Layout = "vk"
    null_zero: bool = False

    def __post_init__(self) -> None:
        check_layout(self.layout)
        tensor = self.tensor
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a state pool's tensor must be a torch.Tensor, got {type(tensor).__name__}")
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"a state pool's tensor must be float32, bfloat16 or float16, got {tensor.dtype}")
        if tensor.ndim != 4:
            raise ValueError(f"a state pool's tensor must have 4 axes, got shape {list(tensor.shape)}")
        if not tensor.is_contiguous() and (not has_dense_matrices(tensor) or _overlaps_itself(tensor)):
            raise ValueError(
                f"a state pool's tensor must hold each head's matrix densely and apart from the others, "
                f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
            )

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
    ) -> Self:
        """Allocate a pool of zero states for `heads` value heads."""
        matrix = (value_dim, key_dim) if layout == "vk" else (key_dim, value_dim)
        return cls(torch.zeros(slots, heads, *matrix, dtype=dtype, device=device), layout=layout, null_zero=null_zero)

    def __len__(self) -> int:
        return self.tensor.shape[0]


def _overlaps_itself(states: Tensor) -> bool:
    span = states.shape[2] * states.shape[3]
    for stride, size in sorted(zip(states.stride()[:2], states.shape[:2], strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False
