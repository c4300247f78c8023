"""Recognises the calls that look like one valid call, apart from how many rows and tokens they have."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec.operands import OPERANDS, Operands
from ..spec.problem import Problem
from ..support.extents import Extent
from .placement import Counting, Counts, Fit, compile_placement, distinct
from .validation.core import MAX_TOKENS, most_rows


class _Freedom(NamedTuple):
    """How one tensor may differ from the example's. `None` marks a free size or stride."""

    sizes: list[int | None]
    strides: list[int | None]
    row_bytes: int = 0  # what each further row adds to its span
    token_bytes: int = 0


class Pattern:
    """It holds no tensor. An axis of 0 or 1 may have any stride, so where the example has one, every call must."""

    def __init__(self, x: Operands, problem: Problem) -> None:
        given: dict[str, Any] = {name: tensor for name, tensor in x._asdict().items() if tensor is not None}
        kinds = {name: _kind(name, problem) for name in given}
        self.problem, self._most_rows = problem, most_rows(x, problem)
        self._has_any = bool(problem.rows), bool(problem.tokens), bool(problem.row_tokens)
        has_length = problem.token_axes == 2 and x.q is not None and x.q.size(1) > 1
        # One stride walks through both axes of such a batch.
        self._is_folded = has_length and all(
            len(tensor) < 2 or tensor.stride(0) == tensor.size(1) * tensor.stride(1)
            for name, tensor in given.items()
            if kinds[name] == "tokens"
        )
        freedoms = {
            name: self._freedom({kinds[other] for other in given if given[other] is tensor}, tensor)
            for name, tensor in given.items()
        }

        tensors, own = zip(*((given[name], freedoms[name]) for name in distinct(x)), strict=True)
        self.requires_grad = any(tensor.requires_grad for tensor in tensors)
        self._spans = [(Extent.of(tensor).span, *each[2:]) for tensor, each in zip(tensors, own, strict=True)]
        resembles = _guard(tensors, [each.sizes for each in own], [each.strides for each in own])
        self.place = compile_placement(x, resembles, self._counting(kinds, freedoms), self._fit)

    def _counting(self, kinds: dict[str, str], freedoms: dict[str, _Freedom]) -> Counting:
        def sizes(names: list[str], axis: int) -> list[str]:
            return [_size(name, freedoms[name].sizes, axis) for name in names]

        by_token = [name for name, kind in kinds.items() if kind == "tokens"]
        by_row = [name for name, kind in kinds.items() if kind == "rows" and name != "cu_seqlens"]
        batches, rows = sizes(by_token, 0), sizes(by_row, 0)
        lengths = ["1"] if self.problem.token_axes == 1 else sizes(by_token, 1) or ["0"]
        if "cu_seqlens" in kinds:
            rows.append(f"{sizes(['cu_seqlens'], 0)[0]} - 1")
        else:
            batches, rows = batches + rows, ["batch"]
        folds = [f"{name}.stride(0) == length * {freedoms[name].strides[1]}" for name in by_token if self._is_folded]
        return Counting(batches, lengths, rows, folds)

    def _fit(self, counts: Counts) -> Fit | None:
        """`None` for a call that validation has to see."""
        (batch, length, rows), example = counts, self.problem
        tokens, row_tokens = batch * length, None if example.row_tokens is None else length
        problem = example.resized(rows, tokens, row_tokens)
        is_valid = (
            0 <= rows <= self._most_rows
            and (example.options.phase != "verify" or (row_tokens or 0) <= problem.longest_row)
            and tokens <= MAX_TOKENS
            and (bool(rows), bool(tokens), bool(row_tokens)) == self._has_any
        )
        if not is_valid:
            return None
        more_rows, more_tokens = rows - example.rows, tokens - example.tokens
        spans = [span + more_rows * by_row + more_tokens * by_token for span, by_row, by_token in self._spans]
        return Fit(counts, problem, spans)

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


def _size(name: str, sizes: list[int | None], axis: int) -> str:
    """An expression for the size of an axis. `numel` takes half the time of `size`."""
    others: list[Any] = sizes[:axis] + sizes[axis + 1 :]
    if sizes[axis] is not None:
        return str(sizes[axis])
    return f"{name}.numel() // {math.prod(others)}" if all(others) else f"{name}.size({axis})"


def _guard(tensors: Sequence[Any], sizes: Any, strides: Any) -> Callable[..., bool]:
    """A test of tensors' types, dtypes, devices, sizes, strides and need of gradients. It is `torch.compile`'s own.

    `None` among the sizes and strides matches any. Reading all this from Python takes six times as long, and would be
    half of a step's host time.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
