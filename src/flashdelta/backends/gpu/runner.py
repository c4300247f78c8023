"""Turns a GPU back end's programs into a plan's runners.

Views that kernels cannot load with wide accesses are staged through dense copies. A copy costs less than narrow loads
would, needs no further kernel variant, and gives the same bits as dense input. A pool is never copied.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...spec.operands import OPERANDS, Operands, addresses_of
from ...spec.problem import Problem, Runner
from ..device import Device
from ..interface import BUILDING
from .counts import Trace
from .program import Program, aligned
from .views import Views, describe, unloadable

MakeProgram = Callable[[Views, Device], Program]
_log = logging.getLogger("flashdelta")


class Programs:
    """The programs of one plan. Counts that need other kernels, such as those of a split, get another program."""

    def __init__(self, make_program: MakeProgram, x: Operands, problem: Problem, device: Device) -> None:
        self._make_program, self._device = make_program, device
        self._views, self._staged = staged_views(x, problem)
        self._traced: list[tuple[Callable[..., Any], Callable[..., None]]] = []
        if self._staged:
            causes = "unaligned, strided along the last axis, or with gaps between rows"
            _log.info("copying %s on each call: %s", ", ".join(self._staged), causes)

    def __call__(self, x: Operands, problem: Problem) -> Runner:
        if not (known := self._known(problem)):
            with BUILDING:
                if not (known := self._known(problem)):
                    self._traced.append(self._trace(x, problem))
                    return self(x, problem)
        run, (numbers, offsets, needed) = known
        if x.workspace is not None and len(x.workspace) < needed:
            raise ValueError(
                f"workspace has {len(x.workspace)} bytes, and this call needs {needed}; see workspace_size"
            )
        run = functools.partial(run, numbers)
        return functools.partial(_run_staged, run, dict(zip(self._staged, offsets, strict=True))) if offsets else run

    def _known(self, problem: Problem) -> tuple[Callable[..., None], Any] | None:
        for numbers_of, run in self._traced:
            if numbers := numbers_of(problem.rows, problem.tokens, problem.row_tokens):
                return run, numbers
        return None

    def _trace(self, x: Operands, problem: Problem) -> tuple[Callable[..., Any], Callable[..., None]]:
        trace = Trace()
        rows, tokens = trace.input("rows", problem.rows), trace.input("tokens", problem.tokens)
        row_tokens = trace.input("row_tokens", problem.row_tokens or 0)
        problem = problem.resized(rows, tokens, None if problem.row_tokens is None else row_tokens)
        program = self._make_program(self._views.of(problem), self._device)
        offsets, needed = staging_offsets(program, self._staged, problem)
        run = program.load(x.target.device, interpreted=self._device.interpreted)
        return trace.compile((program.numbers, offsets, needed)), run


def staged_views(x: Operands, problem: Problem) -> tuple[Views, dict[str, Tensor]]:
    """What the kernels will see, and the copies that it takes, without their memory."""
    staged = {
        name: torch.empty_like(getattr(x, name), memory_format=torch.contiguous_format, device="meta")
        for name in unloadable(x, problem)
    }
    return describe(x._replace(**staged), problem), staged


def staging_offsets(program: Program, staged: dict[str, Tensor], problem: Problem) -> tuple[tuple[int, ...], int]:
    """Where each copy lies in a workspace, and where the last one ends."""
    offsets, end = [], program.scratch_bytes
    for name, tensor in staged.items():
        offsets.append(end)
        end += aligned(_elements(name, tensor, problem) * tensor.itemsize)
    return tuple(offsets), end


def _elements(name: str, example: Tensor, problem: Problem) -> int:
    if OPERANDS[name].kind == "tokens":
        return problem.tokens * math.prod(example.shape[problem.token_axes :])
    return problem.rows * math.prod(example.shape[1:]) if name == "source" else example.numel()


def _run_staged(run: Runner, offsets: dict[str, int], x: Operands, _: list[int]) -> None:
    copies = {name: _blank_copy(getattr(x, name), x.workspace, offset) for name, offset in offsets.items()}
    for name, copy in copies.items():
        if name != "out":
            copy.copy_(getattr(x, name))
    dense = x._replace(**copies)
    run(dense, addresses_of(dense))
    if "out" in copies:
        x.out.copy_(copies["out"])


def _blank_copy(tensor: Tensor, workspace: Tensor | None, offset: int) -> Tensor:
    if workspace is None:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)
    return workspace[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
