"""Recognises the calls that look like one valid call, apart from how many rows and tokens they have."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.operands import OPERANDS, Operands
from ..spec.problem import Problem
from ..support.extents import Extent
from .placement import compile_placement, distinct
from .validation.core import MAX_TOKENS, most_rows


class _Freedom(NamedTuple):
    """How one tensor may differ from the example's. `None` marks a free size or stride."""

    sizes: list[int | None]
    strides: list[int | None]
    row_bytes: int = 0  # what each further row adds to its span
    token_bytes: int = 0


class Fit(NamedTuple):
    """A pattern at one size."""

    problem: Problem
    matches: Callable[..., bool]  # given the distinct tensors
    spans: Sequence[int]  # of each, in bytes


class Pattern:
    """It holds no tensor. An axis of 0 or 1 may have any stride, so where the example has one, every call must."""

    def __init__(self, x: Operands, problem: Problem) -> None:
        kinds = {index: _kind(x._fields[index], problem) for index, tensor in enumerate(x) if tensor is not None}
        self.problem, self.place = problem, compile_placement(x)
        self._distinct = distinct(x)
        self._by_token = [index for index, kind in kinds.items() if kind == "tokens"]
        self._by_row = [index for index, kind in kinds.items() if kind == "rows" and x._fields[index] != "cu_seqlens"]
        self._most_rows = most_rows(x, problem)
        self._has_any = bool(problem.rows), bool(problem.tokens), bool(problem.row_tokens)
        has_length = problem.token_axes == 2 and x.q is not None and x.q.size(1) > 1
        self._is_folded = has_length and (len(x.q) < 2 or self._folds(x))

        tensors: list[Any] = [x[index] for index in self._distinct]
        self.requires_grad = any(tensor.requires_grad for tensor in tensors)
        roles = [{kind for index, kind in kinds.items() if x[index] is tensor} for tensor in tensors]
        freedoms = list(map(self._freedom, roles, tensors))
        self._resembles = _guard(tensors, [each.sizes for each in freedoms], [each.strides for each in freedoms])
        self._spans = [(Extent.of(tensor).span, *each[2:]) for tensor, each in zip(tensors, freedoms, strict=True)]
        self._no_spans = [0] * len(tensors)

    def fit(self, x: Operands) -> Fit | None:
        """`None` for a call that validation has to see."""
        if not self.place(x, self._resembles, self._no_spans) or (problem := self._counted(x)) is None:
            return None
        rows, tokens = problem.rows - self.problem.rows, problem.tokens - self.problem.tokens
        spans = [span + rows * by_row + tokens * by_token for span, by_row, by_token in self._spans]
        return Fit(problem, _guard([x[index] for index in self._distinct]), spans)

    def _counted(self, x: Any) -> Problem | None:
        example, axes = self.problem, self.problem.token_axes
        lengths = [x[index].size(0) for index in self._by_row]
        shape = (lengths[0], 0) if x.q is None else x.q.shape[:axes]
        batch, length = shape if axes == 2 else (shape[0], 1)
        rows, row_tokens = (batch, length) if x.cu_seqlens is None else (x.cu_seqlens.size(0) - 1, None)
        problem = example.resized(rows, tokens := batch * length, row_tokens)
        for index in self._by_token:
            sizes = x[index].shape
            if sizes[0] != batch or (axes == 2 and sizes[1] != length):
                return None
        is_valid = (
            lengths.count(rows) == len(lengths)
            and rows <= self._most_rows
            and (example.options.phase != "verify" or (row_tokens or 0) <= problem.longest_row)
            and tokens <= MAX_TOKENS
            and (bool(rows), bool(tokens), bool(row_tokens)) == self._has_any
            and (batch < 2 or not self._is_folded or self._folds(x))
        )
        return problem if is_valid else None

    def _folds(self, x: Any) -> bool:
        """Whether one stride walks through both axes of a batch."""
        return all(x[index].stride(0) == x.q.size(1) * x[index].stride(1) for index in self._by_token)

    def _freedom(self, kinds: set[str], tensor: Tensor) -> _Freedom:
        sizes: list[Any] = list(tensor.shape)
        strides: list[Any] = list(tensor.stride())
        first_step = strides[0] * tensor.itemsize if strides else 0
        if kinds == {"rows"} and self.problem.rows > 1:
            return _Freedom([None, *sizes[1:]], strides, row_bytes=first_step)
        if kinds != {"tokens"}:
            return _Freedom(sizes, strides)
        if self._is_folded:
            free = [None if sizes[0] > 1 else sizes[0], None, *sizes[2:]]
            return _Freedom(free, [None, *strides[1:]], token_bytes=strides[1] * tensor.itemsize)
        if sizes[0] < 2:
            return _Freedom(sizes, strides)
        if self.problem.row_tokens is None:
            return _Freedom([None, *sizes[1:]], strides, token_bytes=first_step)
        return _Freedom([None, *sizes[1:]], strides, row_bytes=first_step)


def _kind(name: str, problem: Problem) -> str:
    """Without a pool there is a state for each row."""
    return "rows" if name in ("source", "target") and not problem.options.pooled else OPERANDS[name].kind


def _guard(tensors: Sequence[Any], sizes: Any = None, strides: Any = None) -> Callable[..., bool]:
    """A test of tensors' types, dtypes, devices, sizes, strides and need of gradients. It is `torch.compile`'s own.

    Given `sizes` and `strides` replace the tensors' own, and `None` among them matches any. Reading all this from
    Python takes six times as long, and would be half of a step's host time.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
