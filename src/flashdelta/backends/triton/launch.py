"""Launches whose arguments are worked out once, so that a call only supplies addresses.

Triton's own launcher specialises a kernel on the values it is given (1, multiples of 16), which would recompile for
new lengths and batch sizes. Here a kernel is specialised only on what its arguments declare.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...call import Operands, Runner

INTERPRETED: bool = triton.knobs.runtime.interpret
_SCRATCH_ALIGNMENT = 256
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "u1",
}

# Takes the addresses of a call's operands and scratch buffers, and a stream.
Launcher = Callable[[Sequence[Any], int], None]
_Settings = tuple[int, int, bool]


class Pointer(NamedTuple):
    """A buffer whose address comes with each call. `index` counts the operands, then the scratch buffers."""

    index: int  # type: ignore[assignment]
    dtype: torch.dtype
    alignment: int  # in bytes


class Strides(NamedTuple):
    """Strides in elements, each a multiple of `multiple`. They reach the kernel as a tuple of int64."""

    values: tuple[int, ...]
    multiple: int = 1


class Step(Protocol):
    def load(self) -> Launcher:
        """Compile for the current device, or find the binary in a cache."""


@dataclass(frozen=True, slots=True)
class Launch:
    """A Triton kernel with its grid and arguments.

    Its pointers come first; `None` stands for an absent one. Its last parameter is for `follow_previous_kernel`.
    """

    kernel: Any
    grid: tuple[int, int]
    pointers: Sequence[Pointer | None]
    arguments: Sequence[Any]
    warps: int
    stages: int = 1
    overlap: bool = True  # an early launch places programs wherever there is room first, not evenly

    def compile(self, target: GPUTarget) -> CompiledKernel:
        """Compile for any target. This needs no GPU."""
        return _compile(self.kernel, self._declarations(), self._settings(), target)

    def load(self) -> Launcher:
        values = (*(a.values if isinstance(a, Strides) else a for a in self.arguments), False)
        # An absent pointer is a compile-time constant, so any address may stand in its place.
        pick = operator.itemgetter(*(0 if p is None else p.index for p in self.pointers))
        if INTERPRETED:
            return lambda tensors, _: self.kernel[self.grid](*(p and tensors[p.index] for p in self.pointers), *values)
        kernel = _loaded(self.kernel, self._declarations(), self._settings(), torch.cuda.current_device())
        run, (width, height) = kernel.run, self.grid
        handles = (kernel.function, kernel.packed_metadata, None, None, None)  # no launch hooks
        return lambda addresses, stream: run(width, height, 1, stream, *handles, *pick(addresses), *values)

    def _settings(self) -> _Settings:
        return self.warps, self.stages, self.overlap

    def _declarations(self) -> tuple[tuple[Any, Any], ...]:
        """Each argument's type, with its alignment or, for a constant, its value."""
        return tuple(map(_declare, (*self.pointers, *self.arguments)))


@dataclass(slots=True)
class Program:
    """The launches of one call, in order, and the scratch memory that they share."""

    steps: list[Step] = field(default_factory=list)
    scratch_bytes: int = 0
    _buffers: list[tuple[int, int, torch.dtype]] = field(default_factory=list)

    def scratch(self, dtype: torch.dtype, *shape: int) -> Pointer:
        size = math.prod(shape) * dtype.itemsize
        self._buffers.append((self.scratch_bytes, size, dtype))
        self.scratch_bytes += -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return Pointer(len(Operands._fields) + len(self._buffers) - 1, dtype, 16)

    def load(self, device: torch.device) -> Runner:
        if INTERPRETED:
            return self._interpret
        with torch.cuda.device(device):
            launchers = [step.load() for step in self.steps]
        index, scratch_bytes = device.index, self.scratch_bytes
        offsets = [offset for offset, _, _ in self._buffers]
        current_stream = triton.runtime.driver.active.get_current_stream

        def run(x: Operands) -> None:
            if torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    return run(x)
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in x]
            if scratch_bytes:
                scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
                base = scratch.data_ptr()
                addresses += [base + offset for offset in offsets]
            stream = current_stream(index)
            for launch in launchers:
                launch(addresses, stream)

        return run

    def _interpret(self, x: Operands) -> None:
        # All ones is NaN as a float and -1 as an index, so a read of unwritten scratch shows.
        scratch = torch.full((self.scratch_bytes,), 255, dtype=torch.uint8, device=x.q.device)
        tensors = [t if t is None else t.detach() for t in x]
        tensors += [scratch[offset : offset + size].view(dtype) for offset, size, dtype in self._buffers]
        with numpy.errstate(all="ignore"):  # kernels overflow in lanes that they then discard
            for step in self.steps:
                step.load()(tensors, 0)


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Every kernel's first step. From Hopper on, a kernel is launched while the one before it runs, and waits here."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def settle_cache_keys(*kernels: Any) -> list[str]:
    """Hash kernels in a fixed order.

    Triton's hash of a kernel depends on which of its helpers were hashed before. Left to the order of a program's
    calls, it would miss the disk cache in another process.
    """
    return [] if INTERPRETED else [kernel.cache_key for kernel in kernels]


def _declare(argument: Any) -> tuple[Any, Any]:
    if isinstance(argument, Pointer):
        return "*" + _TYPE_NAMES[argument.dtype], argument.alignment
    if isinstance(argument, Strides):
        return ("i64",) * len(argument.values), argument.multiple
    if type(argument) in (int, float):
        return "i32" if isinstance(argument, int) else "fp32", 1
    return "constexpr", argument


def _compile(
    kernel: Any, declarations: tuple[tuple[Any, Any], ...], settings: _Settings, target: GPUTarget
) -> CompiledKernel:
    warps, stages, overlap = settings
    overlap = overlap and target.backend == "cuda" and target.arch >= 90
    declarations = (*declarations, _declare(overlap))
    signature, constants, hints = {}, {}, {}
    for position, (name, (kind, detail)) in enumerate(zip(kernel.arg_names, declarations, strict=True)):
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = detail
        elif detail > 1:
            paths = [(position, i) for i in range(len(kind))] if isinstance(kind, tuple) else [(position,)]
            hints |= {path: [["tt.divisibility", detail]] for path in paths}
    source = ASTSource(kernel, signature, constants, hints)
    options = {"num_warps": warps, "num_stages": stages} | ({"launch_pdl": True} if overlap else {})
    return triton.compile(source, target=target, options=options)


@functools.cache
def _loaded(
    kernel: Any, declarations: tuple[tuple[Any, Any], ...], settings: _Settings, device_index: int
) -> CompiledKernel:
    return _compile(kernel, declarations, settings, triton.runtime.driver.active.get_current_target())
