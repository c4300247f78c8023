"""Whether two strided views share a byte."""

import functools
from types import SimpleNamespace
from typing import NamedTuple, Self

import numpy
from torch import Tensor

_ANY_ADDRESS = 1 << 56


class Extent(NamedTuple):
    """In bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tuple(stride * tensor.itemsize for stride in tensor.stride()), tensor.itemsize)

    @property
    def span(self) -> int:
        return self.itemsize + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def at(self, address: int) -> numpy.ndarray:
        """An array that must never be read."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": f"V{self.itemsize}"}
        return numpy.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address, True)}))


@functools.lru_cache(maxsize=1024)
def share_bytes(first: Extent, second: Extent, distance: int) -> bool:
    """`second` starts `distance` bytes after `first`."""
    return numpy.shares_memory(first.at(_ANY_ADDRESS), second.at(_ANY_ADDRESS + distance))
