"""Compiles a program's launches for a card. It runs in a process of `workers.compilers`."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from ...backends.device import Device
from ...backends.gpu.launch import Step
from ...backends.triton.launch import Launch
from .usage import Usage, read_amd, read_nvidia, static_shared_bytes


def compile_steps(steps: Iterable[Step], device: Device) -> tuple[list[Usage], list[str]]:
    """The distinct kernels that compile, and what keeps any from running on the card."""
    distinct: dict[Any, Any] = {step.binary_key if isinstance(step, Launch) else step.macros: step for step in steps}  # type: ignore[attr-defined]
    usages, faults = [], []
    for launch in distinct.values():
        name = kernel_name(launch)
        try:
            found = [_measure_triton(name, launch, device)] if isinstance(launch, Launch) else _measure_cuda(launch)
        except Exception as error:  # each of Triton's stages raises a type of its own
            faults.append(f"{name} does not compile: {type(error).__name__}: {error}")
            continue
        usages += found
        if (needed := max(usage.shared_bytes for usage in found)) > device.shared_memory:
            faults.append(f"{name} needs {needed} bytes of shared memory, and the card has {device.shared_memory}")
    return usages, faults


def kernel_name(launch: Any) -> str:
    if isinstance(launch, Launch):
        return launch.kernel.__name__.removesuffix("_kernel")
    return f"fused_{Path(launch.source).stem}"


def _measure_triton(name: str, launch: Launch, device: Device) -> Usage:
    if device.is_amd:
        kernel = launch.compile(GPUTarget("hip", device.arch, device.wave_size))
        code = read_amd(kernel.asm["amdgcn"])
    else:
        kernel = launch.compile(GPUTarget("cuda", device.capability, device.wave_size))
        code = read_nvidia(kernel.asm["ptx"], _run_tool("cuobjdump", "-res-usage", kernel.asm["cubin"]))
    return Usage("triton", name, launch.warps, launch.stages, kernel.metadata.shared, code)


def _measure_cuda(launch: Any) -> list[Usage]:
    from ...backends.cuda.nvrtc import cached_binary  # it needs cuda-bindings, which AMD's targets do not

    cubin = cached_binary(launch.source, launch.macros, launch.target)
    resources = _by_function(r"Function (\w+):", _run_tool("cuobjdump", "-res-usage", cubin))
    assembly = _by_function(r"\.section\s+\.text\.(\w+)", _run_tool("nvdisasm", "--print-code", cubin))
    return [
        Usage(
            "sm90" if launch.target.has_clusters else "sm80",
            name,
            threads // 32,
            None,
            shared + static_shared_bytes(resources[name], is_reserved=launch.target.has_clusters),
            read_nvidia(assembly[name], resources[name]),
        )
        for name, (threads, shared) in {kernel.name: kernel[2:4] for kernel in launch.kernels}.items()
    ]


def _by_function(heading: str, text: str) -> dict[str, str]:
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def _run_tool(tool: str, flag: str, cubin: bytes) -> str:
    """One of NVIDIA's, from those that come with Triton."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [getattr(triton.knobs.nvidia, tool).path, flag, path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
