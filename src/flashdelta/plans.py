"""Readies a call. Validation, dispatch and launch set-up happen once for each distinct set of shapes and strides."""

import importlib
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .audit import audit
from .call import Operands, Options, Problem, Runner
from .device import Device
from .dispatch import requested_backend, select_backend
from .pool import is_stored_by_rows
from .validate import check_no_gradients, check_tensors, state_shape, validate

CHECK_VARIABLE = "FLASHDELTA_CHECK"
_MAX_PLANS = 4096
_OUT = Operands._fields.index("out")  # `source` and `target` follow it


@dataclass(frozen=True, slots=True)
class _Plan:
    problem: Problem
    run: Runner


# Keyed by what tensors look like, never by which tensors they are; it holds no tensor.
_plans: dict[tuple[Any, ...], _Plan] = {}


def plan(x: Operands, options: Options, backend: str, check: bool) -> tuple[Operands, Runner]:
    """Return a call's operands, with `out` and `target` allocated, and what runs it. This touches no state."""
    try:
        signature = (
            options,
            requested_backend(backend),
            x.q.device,
            *[t if t is None else (t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() & 15) for t in x],
        )
    except (AttributeError, TypeError):
        check_tensors(x)
        raise
    if torch.is_grad_enabled():
        check_no_gradients(x)

    known = _plans.get(signature)
    problem = validate(x, options) if known is None else known.problem
    x = allocate(x, problem)
    if known is None:
        known = _Plan(problem, _runner(x, problem, backend))
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[signature] = known
    if check or os.environ.get(CHECK_VARIABLE) == "1":
        audit(x, problem)
    return x, known.run


def allocate(x: Operands, problem: Problem) -> Operands:
    """Fill in the results that the caller did not supply."""
    target: Tensor | None = x.target
    out: Tensor | None = x.out
    if target is not None and out is not None:
        return x
    if target is None:
        target = x.v.new_empty(state_shape(problem, problem.rows), dtype=torch.float32)
    if out is None:
        out = torch.empty_like(x.v, memory_format=torch.contiguous_format)
    return Operands._make((*x[:_OUT], out, x.source, target, *x[_OUT + 3 :]))


def _runner(x: Operands, problem: Problem, backend: str) -> Runner:
    device = Device.of(x.q.device)
    choice = select_backend(
        problem.options.phase,
        device=device,
        dtype=x.q.dtype,
        key_dim=problem.key_dim,
        value_dim=problem.value_dim,
        group=problem.value_heads // problem.key_heads,
        layout="kv" if is_stored_by_rows(x.target) == (problem.options.layout == "kv") else "vk",
        tree=x.parents is not None,
        backend=backend,
    )
    if device.is_gpu and choice.backend == "torch" and requested_backend(backend) == "auto":
        warnings.warn(
            f"flashdelta is using its slow torch back end on a GPU: {choice.refusals['triton']}", stacklevel=4
        )
    # Back ends load on first use, so importing flashdelta needs neither Triton nor a GPU.
    return importlib.import_module(f".backends.{choice.backend}", __package__).build(x, problem, device)
