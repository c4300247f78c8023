"""Mends Triton's interpreter for the length of a launch.

It labels the result of a comparison with its operands' type. A scalar one that is broadcast, as in the mask
`(rows < n) & (slot >= 0)`, then turns into integers, which loads and stores refuse from Triton 3.9 on.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_builder


@contextlib.contextmanager
def boolean_comparisons() -> Iterator[None]:
    original = interpreter_builder.binary_op

    def labelled(*operands: Any) -> Any:
        result = original(*operands)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    interpreter_builder.binary_op = labelled
    try:
        yield
    finally:
        interpreter_builder.binary_op = original
