"""Kernels read inputs after other programs have written output, so `out` must share no byte with another operand."""

from collections.abc import Callable
from typing import cast

from torch import Tensor

from ...spec.operands import PUBLIC_NAMES, Operands
from ...support.extents import Extent, share_bytes


def overlap_check(x: Operands) -> Callable[[Operands], None]:
    """The check for all calls with these shapes and strides. Tensors whose ranges are apart cost one comparison."""
    if x.out is None or x.out.numel() == 0 or x.out.is_meta:
        return lambda _: None
    out = Extent.of(x.out)
    layouts = {i: Extent.of(t) for i, t in enumerate(x) if t is not None and t.numel() and x._fields[i] != "out"}
    others = [(index, layout, -layout.span) for index, layout in layouts.items()]
    span = out.span

    def check(x: Operands) -> None:
        start, tensors = x.out.data_ptr(), cast("tuple[Tensor, ...]", x)
        for index, layout, nearest in others:
            distance = tensors[index].data_ptr() - start
            if nearest < distance < span and share_bytes(out, layout, distance):
                raise ValueError(f"out must not share memory with {PUBLIC_NAMES[x._fields[index]]}")

    return check
