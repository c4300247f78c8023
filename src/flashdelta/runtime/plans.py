"""Validation, dispatch and launch set-up happen once for each distinct set of shapes and strides. A plan keeps them.

Plans are found by what tensors look like, never by which tensors they are, and hold none. So the layers of a model
share them, and so do bound and plain calls.
"""

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.device import Device
from ..backends.interface import Backend, Request
from ..spec.faults import mailbox
from ..spec.operands import BOUND, Operands
from ..spec.pool import memory_layout
from ..spec.problem import Options, Problem, Runner, replace
from .controls import Controls
from .dispatch import BACKENDS, choice_for, slowdown
from .validation.audit import audit
from .validation.core import check_no_gradients, check_tensors, validate
from .validation.overlap import overlap_check

MAX_PLANS = 4096
_bound_operands = operator.itemgetter(*(index for index, name in enumerate(Operands._fields) if name in BOUND))
_other_operands = operator.itemgetter(*(index for index, name in enumerate(Operands._fields) if name not in BOUND))

Observer = Callable[[Operands, Problem, Controls], None]


@dataclass(frozen=True, slots=True)
class _Plan:
    problem: Problem
    check_out: Runner
    run: Runner
    on_host: bool  # its values can be read for free


@dataclass(slots=True, eq=False)
class _Entry:
    """The cache's place for the calls that look alike. It is empty until one of them has been planned."""

    plan: _Plan | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.devices: set[torch.device] = set()
        self.rehearse: Callable[[_Entry, Operands, Problem, Controls], None] | None = None


_thread = _Thread()
_building = threading.RLock()  # racing first calls would each compile, and Triton loads a kernel in unguarded steps


def plan(x: Operands, options: Options, controls: Controls, bound_key: Hashable = None) -> tuple[Operands, Runner]:
    """Return a call's operands, with `out` and `target` allocated, and what runs it. This touches no state.

    A bound call passes what `key_of_bound` gave for it, and its bound operands are then not looked at again.
    """
    given, entry = x, _entry_of(x, options, controls, bound_key)
    if torch.is_grad_enabled():
        check_no_gradients(x)
    if (device := x.q.device) not in _thread.devices:
        _attach_thread(device)

    known = entry.plan
    problem = validate(x, options) if known is None else known.problem
    check_out = overlap_check(x) if known is None else known.check_out
    check_out(x)
    x = allocate(x, problem)
    if _thread.rehearse is not None:
        _thread.rehearse(entry, x, problem, controls)
        return x, _zero_results
    if known is None:
        with _building:
            entry = _entry_of(given, options, controls, bound_key)  # racing first calls may each have made one
            known = entry.plan = entry.plan or _Plan(problem, check_out, *_runner(x, problem, controls))
    if controls.check or known.on_host:
        audit(x, problem, strict=controls.check)
    return x, known.run


def key_of_bound(x: Operands, controls: Controls) -> Hashable:
    """Stands for the looks of the operands that can be bound, and for the back end that is asked for."""
    return _interned(controls.backend, *_looks(x, _bound_operands(x)))


def describe(x: Operands, options: Options, controls: Controls) -> Problem:
    """`validate`, at no cost for a call like one that has run. This allocates and compiles nothing."""
    known = _entry_of(x, options, controls, None).plan
    return validate(x, options) if known is None else known.problem


def allocate(x: Operands, problem: Problem) -> Operands:
    """Fill in the results that the caller did not supply."""
    if x.out is None:
        x = replace(x, out=torch.empty_like(x.v, memory_format=torch.contiguous_format))
    if x.target is None:
        x = replace(x, target=x.v.new_empty(problem.state_shape(problem.rows), dtype=torch.float32))
    return x


def choose(x: Operands, problem: Problem, controls: Controls) -> tuple[Backend, Device]:
    """The back end that serves a call, and its device."""
    device, layout = Device.of(x.q.device), memory_layout(x.target, problem.options.layout)
    sizes = problem.key_dim, problem.value_dim, problem.value_heads // problem.key_heads
    request = Request(problem.options.phase, x.q.dtype, *sizes, layout, x.parents is not None, device)
    choice = choice_for(request, controls)
    if controls.backend == "auto" and (warning := slowdown(choice, device)):
        warnings.warn(warning, stacklevel=7)
    return BACKENDS[choice.backend], device


@contextlib.contextmanager
def rehearsing(observe: Observer) -> Iterator[None]:
    """Within this, the thread's calls are validated and return zeros. `observe` sees one of each kind."""
    seen: set[_Entry] = set()

    def rehearse(entry: _Entry, x: Operands, problem: Problem, controls: Controls) -> None:
        if x.q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("calls must not capture a CUDA graph: it would hold none of flashdelta's kernels")
        if entry not in seen:
            seen.add(entry)
            with _building:
                observe(x, problem, controls)

    outer, _thread.rehearse = _thread.rehearse, rehearse
    try:
        yield
    finally:
        _thread.rehearse = outer


def is_rehearsing() -> bool:
    return _thread.rehearse is not None


def forget_plans() -> None:
    _entry.cache_clear()


@contextlib.contextmanager
def planning_afresh() -> Iterator[None]:
    """A plan keeps the device and the tiles that it was built for, so none crosses either end of this."""
    forget_plans()
    try:
        yield
    finally:
        forget_plans()


def _entry_of(x: Operands, options: Options, controls: Controls, bound_key: Hashable) -> _Entry:
    return _entry(bound_key or key_of_bound(x, controls), options, *_looks(x, _other_operands(x)))


def _looks(x: Operands, tensors: Iterable[Tensor | None]) -> list[Any]:
    try:
        return [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
    except (AttributeError, TypeError):
        check_tensors(x)
        raise


@functools.lru_cache(maxsize=MAX_PLANS)
def _entry(*key: Hashable) -> _Entry:
    return _Entry()


@functools.lru_cache(maxsize=MAX_PLANS)
def _interned(*key: Hashable) -> Hashable:
    """A stand-in for a long key, which takes no time to hash."""
    return object()


def _zero_results(x: Operands) -> None:
    x.out.zero_()
    if x.target is not x.source:
        x.target.zero_()


def _attach_thread(device: torch.device) -> None:
    """Driver calls need a CUDA context, which a new thread lacks until it makes a runtime call that needs one too."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.mem_get_info(device)
    mailbox(device)  # pinned memory cannot be allocated in a capture
    _thread.devices.add(device)


def _runner(x: Operands, problem: Problem, controls: Controls) -> tuple[Runner, bool]:
    """What runs a call, and whether it does so on the host."""
    chosen, device = choose(x, problem, controls)
    run = chosen.build(x, problem, device)

    def run_and_reseed(x: Operands) -> None:
        """A launch of its own, because no block of a step knows that the others have read the seed."""
        run(x)
        assert x.rounding_seed is not None
        x.rounding_seed.add_(1)

    return run if x.rounding_seed is None else run_and_reseed, not chosen.has_kernels and device.arch == "cpu"
