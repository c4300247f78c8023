"""Launches whose arguments are worked out once, so that a call only supplies addresses.

Triton's own launcher specialises a kernel on the values it is given (1, multiples of 16), which would recompile for
new lengths and batch sizes. Here a kernel is specialised only on what its arguments declare.
"""

import contextlib
import functools
import logging
import operator
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..gpu.counts import Count
from ..gpu.launch import Launcher, Pointer, Strides
from ..gpu.signals import keeping_signal_actions

INTERPRETED: bool = triton.knobs.runtime.interpret
# These releases' private launchers take the same arguments, and cost less host time than the public one.
_KNOWN_LAUNCHERS = ("3.6.", "3.7.", "3.8.", "3.9.")
_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "u1",
}
_log = logging.getLogger("flashdelta.compile")

_Settings = tuple[int, int, bool, bool]


@dataclass(frozen=True, slots=True)
class Launch:
    """A Triton kernel with its grid and arguments.

    Its pointers come first, one parameter each, or as a single one if they are a named tuple. `None` stands for an
    absent pointer. Its last parameter is for `follow_previous_kernel`.
    """

    kernel: Any
    grid: tuple[int, int]
    pointers: Sequence[Pointer | None]
    arguments: Sequence[Any]
    warps: int
    stages: int = 1
    overlap: bool = True  # an early launch places programs wherever there is room first, not evenly
    avoid_spills: bool = False  # NVIDIA's assembler otherwise accepts a few, to load earlier or fit more blocks

    @property
    def binary_key(self) -> tuple[Any, tuple[Any, ...], _Settings]:
        """Launches that agree in this share a binary."""
        return self.kernel, self._declarations(), self._settings()

    def compile(self, target: GPUTarget) -> CompiledKernel:
        """Compile for any target. This needs no GPU."""
        return _compile(*self.binary_key, target)

    @property
    def numbers(self) -> tuple[Any, ...]:
        return *self.grid, (*map(_value, self.arguments), False)

    def load(self) -> Launcher:
        is_bundle = _is_named(self.pointers)
        if not all(self.grid):
            return lambda addresses, stream, numbers: None
        if INTERPRETED:
            from .interpreter import boolean_comparisons

            def interpret(tensors: Sequence[Any], _: int, numbers: Any) -> None:
                pointers = _like(self.pointers, (p and tensors[p.index] for p in self.pointers))
                with boolean_comparisons():
                    self.kernel[numbers[:2]](*((pointers,) if is_bundle else pointers), *numbers[2])

            return interpret
        # An absent pointer is a compile-time constant, so any address may stand in its place.
        pick = operator.itemgetter(*(0 if p is None else p.index for p in self.pointers))
        with _explaining_needs():
            kernel = _loaded(*self.binary_key, torch.cuda.current_device())
            run = kernel.run  # this builds the launcher and loads the binary
        handles = kernel.function, kernel.packed_metadata, None, None, None  # no launch hooks
        is_known = triton.__version__.startswith(_KNOWN_LAUNCHERS)

        def launch(addresses: Sequence[int], stream: int, numbers: Any) -> None:
            width, height, values = numbers
            pointers = (pick(addresses),) if is_bundle else pick(addresses)
            if is_known:
                run(width, height, 1, stream, *handles, *pointers, *values)
            else:
                kernel[width, height, 1](*pointers, *values, stream=stream)

        return launch

    def _settings(self) -> _Settings:
        return self.warps, self.stages, self.overlap, self.avoid_spills

    def _declarations(self) -> tuple[Any, ...]:
        pointers = (self.pointers,) if _is_named(self.pointers) else self.pointers
        return tuple(map(_declare, (*pointers, *self.arguments)))


@triton.jit
def follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Every kernel's first step. From Hopper on, a kernel is launched while the one before it runs, and waits here."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def settle_cache_keys(*kernels: Any) -> None:
    """Hash kernels in a fixed order.

    Triton's hash of a kernel depends on which of its helpers were hashed before. Left to the order of a program's
    calls, it would miss the disk cache in another process.
    """
    for kernel in () if INTERPRETED else kernels:
        _ = kernel.cache_key


class _Declared(NamedTuple):
    kind: str
    detail: Any  # a divisor of the value, or for a constant the value itself


def _is_named(argument: Any) -> bool:
    return hasattr(argument, "_fields")


def _like(model: Any, items: Iterable[Any]) -> Any:
    return model._make(items) if _is_named(model) else tuple(items)


def _value(argument: Any) -> Any:
    if isinstance(argument, Strides):
        return argument.values
    if not isinstance(argument, tuple):
        return argument
    # Only the interpreter needs the names, and a compiled launcher reads a plain tuple several times faster.
    return _like(argument if INTERPRETED else (), map(_value, argument))


def _declare(argument: Any) -> Any:
    """All that a kernel is specialised on: a `_Declared`, or a tuple of the argument's own shape."""
    if isinstance(argument, Pointer):
        return _Declared("*" + _TYPE_NAMES[argument.dtype], argument.alignment)
    if isinstance(argument, Strides):
        return (_Declared("i64", argument.multiple),) * len(argument.values)
    if isinstance(argument, tuple):
        return _like(argument, map(_declare, argument))
    if type(argument) in (int, Count, float):
        return _Declared("fp32" if isinstance(argument, float) else "i32", 1)
    return _Declared("constexpr", argument.value if isinstance(argument, tl.constexpr) else argument)


def _compile(kernel: Any, declarations: tuple[Any, ...], settings: _Settings, target: GPUTarget) -> CompiledKernel:
    warps, stages, overlap, avoid_spills = settings
    overlap = overlap and target.backend == "cuda" and target.arch >= 90
    constants, hints = {}, {}

    def kind_of(declared: Any, path: tuple[int, ...]) -> Any:
        if not isinstance(declared, _Declared):
            return _like(declared, (kind_of(item, (*path, i)) for i, item in enumerate(declared)))
        if declared.kind == "constexpr":
            constants[path] = declared.detail
        elif declared.detail > 1:
            hints[path] = [["tt.divisibility", declared.detail]]
        return declared.kind

    signature = dict(zip(kernel.arg_names, kind_of((*declarations, _declare(overlap)), ()), strict=True))
    options: dict[str, Any] = {"num_warps": warps, "num_stages": stages} | ({"launch_pdl": True} if overlap else {})
    options["enable_fp_fusion"] = True  # the default follows the environment, and is off from Triton 3.10
    if target.backend == "hip":
        options["matrix_instr_nonkdim"] = 16  # with 32, the waves of a block would repeat each other's products
    elif avoid_spills:
        options |= {"maxnreg": 255, "ptx_options": "--register-usage-level=0"}
    with keeping_signal_actions():
        return triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)


@contextlib.contextmanager
def _explaining_needs() -> Iterator[None]:
    """Triton builds C modules as it starts, and passes every binary through its cache."""
    try:
        yield
    except (OSError, subprocess.CalledProcessError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise RuntimeError(
            "this call runs Triton kernels, which need a C compiler (gcc or clang, or set CC), Python's headers, and "
            f"room to write in {triton.knobs.cache.dir} (or set TRITON_CACHE_DIR). Triton reported: {error}"
        ) from error


@functools.cache
def _loaded(kernel: Any, declarations: tuple[Any, ...], settings: _Settings, device_index: int) -> CompiledKernel:
    _log.info("compiling %s, unless Triton's cache has it", kernel.__name__)
    return _compile(kernel, declarations, settings, triton.runtime.driver.active.get_current_target())
