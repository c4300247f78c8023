"""Validation, dispatch and launch set-up happen once for each distinct set of shapes and strides. A plan keeps them."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..backends.device import Device
from ..backends.interface import Backend
from ..backends.proved import PROVED
from ..spec.faults import mailbox
from ..spec.operands import Operands
from ..spec.pool import memory_layout
from ..spec.problem import Options, Problem, Runner, replace
from ..support.environment import is_switched_on
from .dispatch import BACKENDS, requested_backend, select_backend, slowdown
from .validation.audit import audit
from .validation.core import check_no_gradients, check_tensors, validate
from .validation.overlap import overlap_check

CHECK_VARIABLE = "FLASHDELTA_CHECK"
_MAX_PLANS = 4096


@dataclass(frozen=True, slots=True)
class _Plan:
    problem: Problem
    check_out: Runner
    run: Runner
    on_host: bool  # its values can be read for free


# Takes a call's operands, its problem and its `backend` argument.
Observer = Callable[[Operands, Problem, str], None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.devices: set[torch.device] = set()
        self.rehearse: Callable[[tuple[Any, ...], Operands, Problem, str], None] | None = None


_thread = _Thread()
_building = threading.RLock()  # racing first calls would each compile, and Triton loads a kernel in unguarded steps
# Keyed by what tensors look like, never by which tensors they are; it holds no tensor.
_plans: dict[tuple[Any, ...], _Plan] = {}


def plan(x: Operands, options: Options, backend: str, check: bool) -> tuple[Operands, Runner]:
    """Return a call's operands, with `out` and `target` allocated, and what runs it. This touches no state."""
    signature = _signature(x, options, backend)
    if torch.is_grad_enabled():
        check_no_gradients(x)
    if signature[0] not in _thread.devices:
        _attach_thread(signature[0])

    known = _plans.get(signature)
    problem = validate(x, options) if known is None else known.problem
    check_out = overlap_check(x) if known is None else known.check_out
    check_out(x)
    x = allocate(x, problem)
    if _thread.rehearse is not None:
        _thread.rehearse(signature, x, problem, backend)
        return x, _zero_results
    if known is None:
        known = _build(signature, x, problem, backend, check_out)
    check = check or is_checking()
    if check or known.on_host:
        audit(x, problem, strict=check)
    return x, known.run


@contextlib.contextmanager
def rehearsing(observe: Observer) -> Iterator[None]:
    """Within this, the thread's calls are validated and return zeros. `observe` sees one of each kind."""
    seen: set[tuple[Any, ...]] = set()

    def rehearse(signature: tuple[Any, ...], x: Operands, problem: Problem, backend: str) -> None:
        if x.q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("calls must not capture a CUDA graph: it would hold none of flashdelta's kernels")
        if signature not in seen:
            seen.add(signature)
            with _building:
                observe(x, problem, backend)

    outer, _thread.rehearse = _thread.rehearse, rehearse
    try:
        yield
    finally:
        _thread.rehearse = outer


def is_checking() -> bool:
    return is_switched_on(CHECK_VARIABLE, default=False)


def is_rehearsing() -> bool:
    return _thread.rehearse is not None


def forget_plans() -> None:
    _plans.clear()


@contextlib.contextmanager
def planning_afresh() -> Iterator[None]:
    """A plan keeps the device and the tiles that it was built for, so none crosses either end of this."""
    forget_plans()
    try:
        yield
    finally:
        forget_plans()


def describe(x: Operands, options: Options, backend: str = "auto") -> Problem:
    """`validate`, at no cost for a call like one that has run. This allocates and compiles nothing."""
    known = _plans.get(_signature(x, options, backend))
    return validate(x, options) if known is None else known.problem


def allocate(x: Operands, problem: Problem) -> Operands:
    """Fill in the results that the caller did not supply."""
    if x.out is None:
        x = replace(x, out=torch.empty_like(x.v, memory_format=torch.contiguous_format))
    if x.target is None:
        x = replace(x, target=x.v.new_empty(problem.state_shape(problem.rows), dtype=torch.float32))
    return x


def _zero_results(x: Operands) -> None:
    x.out.zero_()
    if x.target is not x.source:
        x.target.zero_()


def _signature(x: Operands, options: Options, backend: str) -> tuple[Any, ...]:
    try:
        return (
            x.q.device,
            options,
            backend,
            requested_backend(backend),
            *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in x],
        )
    except (AttributeError, TypeError):
        check_tensors(x)
        raise


def _attach_thread(device: torch.device) -> None:
    """Driver calls need a CUDA context, which a new thread lacks until it makes a runtime call that needs one too."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.mem_get_info(device)
    mailbox(device)  # pinned memory cannot be allocated in a capture
    _thread.devices.add(device)


def _build(signature: tuple[Any, ...], x: Operands, problem: Problem, backend: str, check_out: Runner) -> _Plan:
    with _building:
        if signature not in _plans:
            if len(_plans) >= _MAX_PLANS:
                _plans.clear()
            _plans[signature] = _Plan(problem, check_out, *_runner(x, problem, backend))
        return _plans[signature]


def _runner(x: Operands, problem: Problem, backend: str) -> tuple[Runner, bool]:
    """What runs a call, and whether it does so on the host."""
    chosen, device = choose(x, problem, backend)
    run = chosen.build(x, problem, device)

    def run_and_reseed(x: Operands) -> None:
        """A launch of its own, because no block of a step knows that the others have read the seed."""
        run(x)
        assert x.rounding_seed is not None
        x.rounding_seed.add_(1)

    return run if x.rounding_seed is None else run_and_reseed, not chosen.has_kernels and device.arch == "cpu"


def choose(x: Operands, problem: Problem, backend: str) -> tuple[Backend, Device]:
    """The back end that serves a call, and its device."""
    device = Device.of(x.q.device)
    choice = select_backend(
        problem.options.phase,
        device=device,
        dtype=x.q.dtype,
        key_dim=problem.key_dim,
        value_dim=problem.value_dim,
        group=problem.value_heads // problem.key_heads,
        layout=memory_layout(x.target, problem.options.layout),
        tree=x.parents is not None,
        backend=backend,
    )
    if requested_backend(backend) != "auto":
        return BACKENDS[choice.backend], device
    if warning := slowdown(choice, device):
        warnings.warn(warning, stacklevel=8)
    return PROVED.get(choice.backend) or BACKENDS[choice.backend], device
