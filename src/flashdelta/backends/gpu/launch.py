"""What a kernel launch is made of, whichever compiler built the kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch

from ...spec.operands import Operands

_WIDEST_VECTOR = 8  # elements

# Takes the addresses of a call's operands, then those of its mailbox, its scratch buffers and a 0; a stream; and
# its step's `numbers` at the call's counts.
Launcher = Callable[[Sequence[Any], int, Any], None]


class Pointer(NamedTuple):
    """A buffer whose address comes with each call. `index` counts the operands, the mailbox, then scratch."""

    index: int  # type: ignore[assignment]
    dtype: torch.dtype
    alignment: int  # in bytes


MAILBOX = Pointer(len(Operands._fields), torch.int64, 8)


class Strides(NamedTuple):
    """Strides in elements, each a multiple of `multiple`. They reach the kernel as a tuple of int64."""

    values: tuple[int, ...]
    multiple: int = 1

    @classmethod
    def dense(cls, values: tuple[int, ...], *sizes: int) -> Self:
        """For scratch memory whose rows are made of runs of these sizes."""
        return cls(values, math.gcd(_WIDEST_VECTOR, *sizes))


class Step(Protocol):
    @property
    def numbers(self) -> tuple[Any, ...]:
        """All of a launch that may depend on the counts of rows and tokens."""

    def load(self) -> Launcher:
        """Compile for the current device, or find the binary in a cache."""
