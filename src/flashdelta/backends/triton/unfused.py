"""Puts the parts that a call does not fuse into kernels of their own, before and after its core."""

from collections.abc import Callable

import torch

from ..device import Device
from ..gpu.backend import Part
from ..gpu.launch import Step, Strides
from ..gpu.program import Program
from ..gpu.views import Views
from . import kernels  # noqa: F401 - every program with a Triton kernel is built here
from .claims import claims_launch
from .conv import conv_launch
from .norm import norm_launch
from .scatter import scatter_launch

AddCore = Callable[[Program, Views, Device], None]
_CONV_TENSORS = ("conv_weight", "conv_bias", "history", "snapshot_history", "journal_inputs")


def surround(program: Program, add_core: AddCore, unfused: frozenset[Part], views: Views, device: Device) -> None:
    """`add_core` sees only what it has to do itself."""
    problem = views.problem
    is_prefill = problem.options.phase == "prefill"
    after: list[Step] = []

    if views.pointer["claims"] is not None and not views.route:
        program.steps.append(claims_launch(views))
    if "conv" in unfused:
        views = _convolve_first(program, views, device, views.dtype("q") if is_prefill else torch.float32)
    if "norm" in unfused:
        views = with_unnormed(program, views)
        after.append(norm_launch(views))
        views = views.replaced(out=views.tensor("unnormed"), unnormed=None, norm_weight=None, norm_gate=None)
    if "snapshots" in unfused and (dtype := views.dtype("snapshots")):
        matrix = problem.key_dim * problem.value_dim
        column = problem.value_heads * matrix
        pointer = program.scratch(dtype, problem.rows, problem.snapshots, column)
        staged = pointer, Strides.dense((problem.snapshots * column, matrix, column), matrix)
        after.append(scatter_launch(views.replaced(staged=staged)))
        views = views.replaced(snapshots=staged)

    add_core(program, views, device)
    program.steps += after


def with_unnormed(program: Program, views: Views) -> Views:
    """Find room for the output before its norm. Only a bf16 prefill may round it; in fp16 it could overflow."""
    problem, dtype = views.problem, views.dtype("out")
    if not views.route and (dtype == torch.float32 or (dtype == torch.bfloat16 and problem.options.phase == "prefill")):
        return views.replaced(unnormed=views.tensor("out"))
    pointer = program.scratch(torch.float32, *views.unnormed_shape)
    strides = Strides.dense((problem.value_heads * problem.value_dim, problem.value_dim), problem.value_dim)
    return views.replaced(unnormed=(pointer, strides))


def _convolve_first(program: Program, views: Views, device: Device, dtype: torch.dtype | None) -> Views:
    assert dtype is not None
    problem, channels = views.problem, views.problem.channels
    pointer = program.scratch(dtype, problem.tokens, channels)
    dims = problem.key_dim, problem.value_dim
    if problem.rows:
        program.steps.append(
            conv_launch(views.replaced(convolved=(pointer, Strides.dense((channels,), *dims))), device)
        )
    keys = problem.key_heads * problem.key_dim
    parts = {
        name: (program.part(pointer, first, *dims), Strides.dense((channels, dim), *dims))
        for name, first, dim in (("q", 0, dims[0]), ("k", keys, dims[0]), ("v", 2 * keys, dims[1]))
    }
    return views.replaced(**parts, **dict.fromkeys(_CONV_TENSORS))
