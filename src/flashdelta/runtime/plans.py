"""Validation, dispatch and launch set-up happen once for each pattern of shapes and strides. A plan keeps them.

Plans are found by what tensors look like, never by which tensors they are, and hold none. So the layers of a model
share them, and so do bound and plain calls. The counts of rows and tokens are arguments of a plan, and no part of its
key.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..backends.device import Device
from ..backends.interface import BUILDING, Backend, Request
from ..spec.faults import mailbox
from ..spec.operands import Operands
from ..spec.problem import Options, Problem, Runner, Sizer, replace
from .controls import Controls
from .dispatch import BACKENDS, choice_for, slowdown
from .pattern import Pattern
from .placement import Fit
from .validation.audit import audit
from .validation.core import check_no_gradients, validate

MAX_KINDS, MAX_PLANS_OF_A_KIND = 256, 64
_OUT, _TARGET = map(Operands._fields.index, ("out", "target"))

# Its last argument builds the call's plan, as running it would.
Observer = Callable[[Operands, Problem, Controls, Callable[[], Sizer]], None]


@dataclass(slots=True, eq=False)
class _Plan:
    pattern: Pattern
    runner_for: Sizer
    device: torch.device
    on_host: bool  # its values can be read for free
    latest: tuple[Fit, Runner | None]  # at the counts of its last call


# A call's plan, its fit, its runner if the plan has one for these counts, and its addresses.
_Found = tuple[_Plan, Fit, Runner | None, list[int]]


@dataclass(slots=True, eq=False)
class _Kind:
    """The calls that have the same options."""

    plans: tuple[_Plan, ...] = ()  # the most recently used first

    def find(self, x: Operands) -> _Found | None:
        for known in (plans := self.plans):
            latest, run = known.latest
            if placed := known.pattern.place(x, latest):
                if known is not plans[0]:
                    self.use(known)
                fit, addresses = placed
                return known, fit, run if fit is latest else None, addresses
        return None

    def use(self, known: _Plan) -> None:
        self.plans = (known, *(other for other in self.plans if other is not known))[:MAX_PLANS_OF_A_KIND]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.devices: set[torch.device] = set()
        self.rehearse: Callable[[_Kind, Operands, Options, Controls], Operands] | None = None


_thread = _Thread()


def plan(x: Operands, options: Options, controls: Controls) -> tuple[Operands, Runner, list[int]]:
    """A call's operands, with `out` and `target` allocated, its runner and its addresses. This touches no state."""
    kind = _kind(options, controls.backend)
    if _thread.rehearse is not None:
        return _thread.rehearse(kind, x, options, controls), _zero_results, []
    known, fit, run, addresses = kind.find(x) or _add_plan(x, options, controls)
    if known.pattern.requires_grad and torch.is_grad_enabled():
        check_no_gradients(x)
    if known.device not in _thread.devices:
        _attach_thread(known.device)
    if x.out is None or x.target is None:
        x = allocate(x, fit.problem)
        addresses[_OUT], addresses[_TARGET] = 0 if x.out is None else x.out.data_ptr(), x.target.data_ptr()
    if run is None:
        known.latest = fit, (run := known.runner_for(x, fit.problem))
    if controls.check or known.on_host:
        audit(x, fit.problem, strict=controls.check)
    return x, run, addresses


def describe(x: Operands, options: Options, controls: Controls) -> Problem:
    """Check a call, at little cost if one like it has run. This allocates and compiles nothing."""
    return (_kind(options, controls.backend).find(x) or _new_pattern(x, options))[1].problem


def allocate(x: Operands, problem: Problem) -> Operands:
    """Fill in the results that the caller did not supply."""
    if x.out is None and x.v is not None:
        x = replace(x, out=torch.empty_like(x.v, memory_format=torch.contiguous_format))
    if x.target is None:
        x = replace(x, target=x.v.new_empty(problem.state_shape(problem.rows), dtype=torch.float32))
    return x


def choose(x: Operands, problem: Problem, controls: Controls) -> tuple[Backend, Device]:
    """The back end that serves a call, and its device."""
    device, dtype = Device.of(x.target.device), torch.float32 if x.q is None else x.q.dtype
    request = Request(problem.options.phase, dtype, problem.key_dim, problem.value_dim, device)
    choice = choice_for(request, controls)
    if controls.backend == "auto" and (warning := slowdown(choice, request)):
        warnings.warn(warning, stacklevel=8)
    return BACKENDS[choice.backend], device


@contextlib.contextmanager
def rehearsing(observe: Observer) -> Iterator[None]:
    """Within this, the thread's calls are validated and return zeros. `observe` sees one of each pattern."""
    seen: dict[_Kind, list[Pattern]] = {}

    def rehearse(kind: _Kind, x: Operands, options: Options, controls: Controls) -> Operands:
        pattern, *_, allocated = _admit(x, options)
        if allocated.target.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("calls must not capture a CUDA graph: it would hold none of flashdelta's kernels")
        if not any(earlier.place(x, None) for earlier in seen.setdefault(kind, [])):
            seen[kind].append(pattern)
            with BUILDING:
                observe(allocated, pattern.problem, controls, lambda: _add_plan(x, options, controls)[0].runner_for)
        return allocated

    outer, _thread.rehearse = _thread.rehearse, rehearse
    try:
        yield
    finally:
        _thread.rehearse = outer


def is_rehearsing() -> bool:
    return _thread.rehearse is not None


def forget_plans() -> None:
    _kind.cache_clear()


@contextlib.contextmanager
def planning_afresh() -> Iterator[None]:
    """A plan keeps the device and the tiles that it was built for, so none crosses either end of this."""
    forget_plans()
    try:
        yield
    finally:
        forget_plans()


@functools.lru_cache(maxsize=MAX_KINDS)
def _kind(options: Options, backend: str) -> _Kind:
    return _Kind()


def _new_pattern(x: Operands, options: Options) -> tuple[Pattern, Fit, list[int]]:
    pattern = Pattern(x, validate(x, options))
    placed = pattern.place(x, None)
    assert placed is not None
    return pattern, *placed


def _admit(x: Operands, options: Options) -> tuple[Pattern, Fit, list[int], Operands]:
    """Check a call of a new pattern, and allocate its results."""
    pattern, fit, addresses = _new_pattern(x, options)
    if torch.is_grad_enabled():
        check_no_gradients(x)
    x = allocate(x, fit.problem)
    if x.target.device not in _thread.devices:
        _attach_thread(x.target.device)
    return pattern, fit, addresses, x


def _add_plan(x: Operands, options: Options, controls: Controls) -> _Found:
    with BUILDING:
        kind = _kind(options, controls.backend)  # racing first calls may each have made one
        if found := kind.find(x):
            return found
        pattern, fit, addresses, allocated = _admit(x, options)
        runner_for, on_host = _build(allocated, fit.problem, controls)
        kind.use(known := _Plan(pattern, runner_for, allocated.target.device, on_host, (fit, None)))
        return known, fit, None, addresses


def _zero_results(x: Operands, _: list[int]) -> None:
    if x.out is not None:
        x.out.zero_()
    if x.target is not x.source:
        x.target.zero_()


def _attach_thread(device: torch.device) -> None:
    """Driver calls need a CUDA context, which a new thread lacks until it makes a runtime call that needs one too."""
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.mem_get_info(device)
    mailbox(device)  # pinned memory cannot be allocated in a capture
    _thread.devices.add(device)


def _build(x: Operands, problem: Problem, controls: Controls) -> tuple[Sizer, bool]:
    """What gives a plan's runners, and whether they run on the host."""
    chosen, device = choose(x, problem, controls)
    runner_for, on_host = chosen.build(x, problem, device), not chosen.has_kernels and device.arch == "cpu"
    if x.rounding_seed is None:
        return runner_for, on_host
    return lambda x, problem: functools.partial(_run_and_reseed, runner_for(x, problem)), on_host


def _run_and_reseed(run: Runner, x: Operands, addresses: list[int]) -> None:
    """A launch of its own, because no block of a step knows that the others have read the seed."""
    run(x, addresses)
    assert x.rounding_seed is not None
    x.rounding_seed.add_(1)
