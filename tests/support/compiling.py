"""Compiles test cases for cards that are not here. The `compile_` functions run in the process of `compiler`."""

import contextlib
import functools
import os
import tempfile
from unittest import mock

import flashdelta as fd
from flashdelta.backends.gpu.runner import staged_views
from flashdelta.backends.gpu.sizes import every_size
from flashdelta.backends.triton.tiling.table import TABLES_VARIABLE
from flashdelta.runtime.dispatch import BACKENDS
from flashdelta.tools.inspection.calls import launches, received
from flashdelta.tools.workers import compilers


@contextlib.contextmanager
def compiler():
    """One that does not see the user's tables."""
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, {TABLES_VARIABLE: empty}),
        compilers() as process,
    ):
        yield process


def operands_of(make, options):
    phase, case = make(**options)
    return received(functools.partial(getattr(fd, phase), **case))


def views_of(phase, case, **options):
    """A case's operands, with its results allocated, and the kernels' view of them. Nothing runs."""
    from flashdelta.backends.gpu.views import describe

    x, problem = received(functools.partial(getattr(fd, phase), **case | options))
    return x, describe(x, problem)


def compile_case(arch, make, options, backend="triton", kernels=None):
    device = fd.Device.named(arch)
    return _compile(launches(*operands_of(make, options), backend, device), device, kernels)


def compile_every_size(arch, make, options, kernels=None):
    """All that warm-up would compile for the case."""
    device, (x, problem) = fd.Device.named(arch), operands_of(make, options)
    views, _ = staged_views(x, problem)
    steps = [
        step
        for each in every_size(problem, device)
        for step in BACKENDS["triton"].program(views.of(each), device).steps
    ]
    return _compile(steps, device, kernels)


def _compile(steps, device, kernels):
    from flashdelta.tools.inspection.compiler import compile_steps, kernel_name

    return compile_steps([step for step in steps if kernels is None or kernel_name(step) in kernels], device)
