"""Recognises the calls that look like one valid call, apart from how many rows and tokens they have."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.operands import OPERANDS, PUBLIC_NAMES, Operands
from ..spec.problem import Problem
from ..support.extents import Extent, share_bytes
from .validation.core import MAX_TOKENS, most_rows

_OUT, _OFFSETS = map(Operands._fields.index, ("out", "cu_seqlens"))


class _Freedom(NamedTuple):
    """How one tensor may differ from the example's. `None` marks a free size or stride."""

    sizes: list[int | None]
    strides: list[int | None]
    row_bytes: int = 0  # what each further row adds to its span
    token_bytes: int = 0


class Fit(NamedTuple):
    """A pattern at one size."""

    problem: Problem
    matches: Callable[..., bool]  # given the tensors that are present
    out_span: int
    reaches: list[tuple[int, int]]  # each other operand's index, and its span negated

    def check_out(self, x: Operands, addresses: list[int]) -> None:
        """Kernels read inputs after other programs have written output, so `out` may share no byte with them."""
        start, span = addresses[_OUT], self.out_span
        for index, nearest in self.reaches:
            if nearest < addresses[index] - start < span:
                other: Any = x[index]
                if share_bytes(Extent.of(x.out), Extent.of(other), addresses[index] - start):
                    raise ValueError(f"out must not share memory with {PUBLIC_NAMES[x._fields[index]]}")


class Pattern:
    """It holds no tensor. An axis of 0 or 1 may have any stride, so where the example has one, every call must."""

    def __init__(self, x: Operands, problem: Problem, addresses: list[int]) -> None:
        # A guard takes each tensor once. A pool is two operands, and callers may repeat others.
        firsts: dict[int, int] = {}
        originals = {i: firsts.setdefault(id(tensor), i) for i, tensor in enumerate(x) if tensor is not None}
        self._repeats = [(index, first) for index, first in originals.items() if index != first]
        tensors: dict[int, Any] = {index: x[index] for index in firsts.values()}
        kinds = {index: _kind(x._fields[index], problem) for index in originals}
        self.problem, self.present = problem, _picker(list(tensors))
        self.requires_grad = any(tensor.requires_grad for tensor in tensors.values())

        self._vectors = _picker(list({originals[index] for index in kinds if kinds[index] != "rows"}))
        self._misalignments = [address & 15 for address in self._vectors(addresses)]
        self._by_token = _picker([index for index in kinds if kinds[index] == "tokens"])
        self._by_row = _picker([i for i in kinds if kinds[i] in ("rows", "row states") and i != _OFFSETS])
        self._most_rows = most_rows(x, problem)
        self._has_any = bool(problem.rows), bool(problem.tokens), bool(problem.row_tokens)
        has_length = problem.token_axes == 2 and x.q is not None and x.q.size(1) > 1
        self._is_folded = has_length and (len(x.q) < 2 or all(map(_folds, self._by_token(x))))

        freedoms = {index: self._freedom(kinds[index], tensor) for index, tensor in tensors.items()}
        for index, first in self._repeats:
            if kinds[index] != kinds[first]:
                freedoms[first] = self._freedom("fixed", tensors[first])
        sizes, strides = [each.sizes for each in freedoms.values()], [each.strides for each in freedoms.values()]
        self._resembles = _guard(self.present(x), sizes, strides)
        checked = [] if x.out is None or not x.out.numel() or x.out.is_meta else originals
        extents = {i: Extent.of(tensors[originals[i]]) for i in checked}
        self._spans = [(i, each.span, *freedoms[originals[i]][2:]) for i, each in extents.items() if all(each.shape)]

    def is_placed_alike(self, x: Operands, addresses: list[int]) -> bool:
        """Whether the same operands repeat, and all are aligned as the example's."""
        for index, first in self._repeats:
            if x[index] is not x[first]:
                return False
        return [address & 15 for address in self._vectors(addresses)] == self._misalignments

    def fit(self, x: Operands) -> Fit | None:
        """`None` for a call that validation has to see. The operands that are present must be the example's."""
        tensors = self.present(x)
        if not self._resembles(*tensors) or (problem := self._counted(x)) is None:
            return None
        rows, tokens = problem.rows - self.problem.rows, problem.tokens - self.problem.tokens
        spans = {i: -span - rows * by_row - tokens * by_token for i, span, by_row, by_token in self._spans}
        return Fit(problem, _guard(tensors), -spans.pop(_OUT, 0), list(spans.items()))

    def _counted(self, x: Operands) -> Problem | None:
        example, by_token = self.problem, self._by_token(x)
        leading = {tensor.shape[: example.token_axes] for tensor in by_token}
        lengths = [tensor.size(0) for tensor in self._by_row(x)]
        if len(leading) > 1:
            return None
        shape = leading.pop() if leading else (lengths[0], 0)  # a commit has no tokens
        batch, length = shape if len(shape) == 2 else (shape[0], 1)
        rows, row_tokens = (batch, length) if x.cu_seqlens is None else (x.cu_seqlens.size(0) - 1, None)
        problem = example.resized(rows, tokens := batch * length, row_tokens)
        is_valid = (
            lengths.count(rows) == len(lengths)
            and rows <= self._most_rows
            and (example.options.phase != "verify" or (row_tokens or 0) <= problem.longest_row)
            and tokens <= MAX_TOKENS
            and (bool(rows), bool(tokens), bool(row_tokens)) == self._has_any
            and (batch < 2 or not self._is_folded or all(map(_folds, by_token)))
        )
        return problem if is_valid else None

    def _freedom(self, kind: str, tensor: Tensor) -> _Freedom:
        sizes: list[Any] = list(tensor.shape)
        strides: list[Any] = list(tensor.stride())
        first_step = strides[0] * tensor.itemsize if strides else 0
        if kind in ("rows", "row states") and self.problem.rows > 1:
            return _Freedom([None, *sizes[1:]], strides, row_bytes=first_step)
        if kind != "tokens":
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
    return "row states" if name in ("source", "target") and not problem.options.pooled else OPERANDS[name].kind


def _folds(tensor: Tensor) -> bool:
    """Whether one stride walks through both axes of a batch."""
    return tensor.stride(0) == tensor.size(1) * tensor.stride(1)


def _picker(indices: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: [items[index] for index in indices]


def _guard(tensors: Sequence[Tensor], sizes: Any = None, strides: Any = None) -> Callable[..., bool]:
    """A test of tensors' types, dtypes, devices, sizes, strides and need of gradients. It is `torch.compile`'s own.

    Given `sizes` and `strides` replace the tensors' own, and `None` among them matches any. Reading all this from
    Python takes six times as long, and would be half of a step's host time.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
