"""Kernels read inputs after other programs have written output, so `out` must share no byte with another operand."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple, Self, cast

import numpy
from torch import Tensor

from ..call import Operands
from .core import PUBLIC_NAMES

_ANY_ADDRESS = 1 << 56


class _Layout(NamedTuple):
    """In bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tuple(stride * tensor.itemsize for stride in tensor.stride()), tensor.itemsize)

    @property
    def extent(self) -> int:
        return self.itemsize + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def at(self, address: int) -> numpy.ndarray:
        """An array that must never be read."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"V{self.itemsize}"}
        return numpy.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address, True)}))


def overlap_check(x: Operands) -> Callable[[Operands], None]:
    """The check for all calls with these shapes and strides. Tensors whose ranges are apart cost one comparison."""
    if x.out is None or x.out.numel() == 0 or x.out.is_meta:
        return lambda _: None
    out = _Layout.of(x.out)
    layouts = {i: _Layout.of(t) for i, t in enumerate(x) if t is not None and t.numel() and x._fields[i] != "out"}
    others = [(index, layout, -layout.extent) for index, layout in layouts.items()]
    extent = out.extent

    def check(x: Operands) -> None:
        start, tensors = x.out.data_ptr(), cast("tuple[Tensor, ...]", x)
        for index, layout, nearest in others:
            distance = tensors[index].data_ptr() - start
            if nearest < distance < extent and _share_bytes(out, layout, distance):
                field = x._fields[index]
                raise ValueError(f"out must not share memory with {PUBLIC_NAMES.get(field, field)}")

    return check


@functools.lru_cache(maxsize=1024)
def _share_bytes(first: _Layout, second: _Layout, distance: int) -> bool:
    return numpy.shares_memory(first.at(_ANY_ADDRESS), second.at(_ANY_ADDRESS + distance))
