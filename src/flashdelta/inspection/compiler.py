"""Compiles a call's launches for a card. It needs Triton, imported without `TRITON_INTERPRET`."""

import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from ..backends.triton import prefill_program, step_program
from ..backends.triton.launch import Launch
from ..backends.triton.views import describe
from ..call import Operands, Problem
from ..device import Device
from .usage import Usage, read_amd, read_nvidia


def compile_call(x: Operands, problem: Problem, device: Device) -> tuple[list[Usage], list[str]]:
    """The kernels that compile, and the errors of those that do not."""
    build = prefill_program if problem.options.phase == "prefill" else step_program
    usages, errors = [], []
    for launch in build(describe(x, problem), device).steps:
        assert isinstance(launch, Launch)
        name = launch.kernel.__name__.removesuffix("_kernel").replace("recurrence", problem.options.phase)
        try:
            usages.append(_measure(name, launch, device))
        except Exception as error:  # each of Triton's stages raises a type of its own
            errors.append(f"{name} does not compile: {type(error).__name__}: {error}")
    return usages, errors


def _measure(name: str, launch: Launch, device: Device) -> Usage:
    if device.arch.startswith("gfx"):
        kernel = launch.compile(GPUTarget("hip", device.arch, device.wave_size))
        code = read_amd(kernel.asm["amdgcn"])
    else:
        kernel = launch.compile(GPUTarget("cuda", int(device.arch.removeprefix("sm_")), device.wave_size))
        code = read_nvidia(kernel.asm["ptx"], _resource_usage(kernel.asm["cubin"]))
    return Usage(name, kernel.hash, launch.warps, launch.stages, kernel.metadata.shared, code)


def _resource_usage(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
