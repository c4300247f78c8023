"""Turns a GPU back end's program into a runner.

Views that kernels cannot load with wide accesses are staged through dense copies. A copy costs less than narrow loads
would, needs no further kernel variant, and gives the same bits as dense input. A pool is never copied.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.problem import Problem, Runner
from ..device import Device
from .program import Program, aligned
from .views import Views, describe, unloadable

MakeProgram = Callable[[Views, Device], Program]
_log = logging.getLogger("flashdelta")


def build_runner(make_program: MakeProgram, x: Operands, problem: Problem, device: Device) -> Runner:
    views, staged = staged_views(x, problem)
    program = make_program(views, device)
    offsets, needed = {}, program.scratch_bytes
    for name, tensor in staged.items():
        offsets[name], needed = needed, needed + aligned(tensor.nbytes)
    if x.workspace is not None and len(x.workspace) < needed:
        raise ValueError(f"workspace has {len(x.workspace)} bytes, and this call needs {needed}; see workspace_size")
    run = program.load(x.q.device, interpreted=device.interpreted)
    if not staged:
        return run
    _log.info(
        "copying %s on each call: unaligned, strided along the last axis, or with gaps between rows", ", ".join(staged)
    )

    def run_staged(x: Operands) -> None:
        copies = {name: _blank_copy(getattr(x, name), x.workspace, offset) for name, offset in offsets.items()}
        for name, copy in copies.items():
            if name != "out":
                copy.copy_(getattr(x, name))
        run(x._replace(**copies))
        if "out" in copies:
            x.out.copy_(copies["out"])

    return run_staged


def staged_views(x: Operands, problem: Problem) -> tuple[Views, dict[str, Tensor]]:
    """What the kernels will see, and the copies that it takes, without their memory."""
    staged = {
        name: torch.empty_like(getattr(x, name), memory_format=torch.contiguous_format, device="meta")
        for name in unloadable(x, problem)
    }
    return describe(x._replace(**staged), problem), staged


def _blank_copy(tensor: Tensor, workspace: Tensor | None, offset: int) -> Tensor:
    if workspace is None:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)
    return workspace[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
