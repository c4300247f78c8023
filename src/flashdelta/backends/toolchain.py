"""Whether the compilers that are installed can serve a card. Each probe gives the fault and its cure, or `""`."""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_TRITON_PROBE = Path(__file__).parent / "triton" / "probe.py"


@functools.cache
def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


@functools.cache
def probe_triton(arch: str, wave_size: int) -> str:
    """Compile a small kernel in another process. It takes a second or two."""
    with tempfile.TemporaryDirectory() as cache:  # a fault of the user's cache is no fault of the card
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        environment.pop("TRITON_INTERPRET", None)
        command = [sys.executable, "-P", str(_TRITON_PROBE), arch, str(wave_size)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if not process.returncode:
        return ""
    complaints = [line for line in process.stderr.splitlines() if "error" in line.lower() or "fatal" in line]
    cause = " ".join(complaints[-1].split()) if complaints else f"exit status {process.returncode}"
    return f"this Triton cannot compile for {arch} ({cause}); install a newer one"


@functools.cache
def probe_nvrtc(arch: str) -> str:
    """Compile an empty kernel, since cuda-bindings imports without NVRTC, and NVRTC loads without its builtins."""
    try:
        from .cuda import nvrtc, target

        nvrtc.compile_source("empty.cu", (), target.Target(arch, arch))
    except (ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        return f"NVRTC does not work; install cuda-bindings and nvidia-cuda-nvrtc for torch's CUDA version ({cause})"
    return ""


@functools.cache
def probe_driver() -> str:
    """A driver loads the binaries of every NVRTC up to the end of its own major version. Probe NVRTC first."""
    from .cuda import driver, nvrtc

    try:
        supported = driver.version()
    except RuntimeError as error:
        return f"cuda-bindings cannot use the driver ({error})"
    if (needed := nvrtc.version())[0] <= supported[0]:
        return ""
    return (
        f"NVRTC {needed[0]}.{needed[1]} is newer than the driver, which has CUDA {supported[0]}.{supported[1]}; "
        f"update the driver, or install cuda-bindings and NVRTC {supported[0]}"
    )
