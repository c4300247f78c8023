"""Runs the CUDA back ends on CPU tensors: their source compiled by g++, and their Triton kernels interpreted."""

import contextlib
import ctypes
import functools
import os
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from flashdelta import Device
from flashdelta.backends.cuda import CudaBackend, Sm80Backend, Sm90Backend, driver, nvrtc
from flashdelta.runtime.plans import planning_afresh

HERE = Path(__file__).parent
COMPILER = shutil.which("g++")
_HOPPER = Device(arch="sm_90")
_TENSOR_MAP = struct.Struct("Q6q72x")


@functools.cache
def _library(source, macros, has_maps):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.so")
        flags = [
            "-std=c++20",
            "-O1",
            "-fno-strict-aliasing",
            "-fno-gnu-unique",
            "-fcf-protection=none",
            "-Wno-psabi",
            "-shared",
            "-fPIC",
            f"-I{HERE}",
            f"-I{nvrtc.SOURCES}",
        ]
        if "libasan" in os.environ.get("LD_PRELOAD", ""):  # see sanitize.py; it cannot follow the stacks of fibers
            flags += ["-fsanitize=address,alignment", "-fno-sanitize-recover", "--param=asan-stack=0", "-g1"]
        defines = [f"-DKERNEL_SOURCE=<{source}>"] + [f"-DHAS_MAPS=fused_{Path(source).stem}"] * has_maps
        defines += [f"-D{name}={value}" for name, value in macros]
        command = [COMPILER, *flags, *defines, HERE / "launch.cpp", "-o", binary]
        subprocess.run(command, env=os.environ | {"LD_PRELOAD": ""}, check=True)
        library = ctypes.CDLL(binary)
    library.launch.restype = ctypes.c_bool
    return library


@contextlib.contextmanager
def standing_in(enabled=True):
    """Within this context the CUDA back ends take the CPU for a Hopper card."""
    if enabled and COMPILER is None:
        pytest.skip("the emulator needs g++")
    refusal = CudaBackend.refusal
    with planning_afresh(), pytest.MonkeyPatch.context() as patch:
        if enabled:
            patch.setattr(CudaBackend, "refusal", lambda self, request: refusal(self, request._replace(device=_HOPPER)))
            for backend in (Sm80Backend, Sm90Backend):
                patch.setattr(backend, "target", lambda self, _, target=backend.target: target(self, _HOPPER))
            patch.setattr(driver.Launch, "load", _load)
        yield


def _tensor_map(mapped, tokens, addresses):
    if mapped is None:
        return bytes(_TENSOR_MAP.size)
    pointer, shape = mapped
    return _TENSOR_MAP.pack(addresses[pointer.index], tokens, shape.channels, *shape.strides, *shape[-2:])


def _load(launch):
    library = _library(launch.source, launch.macros, bool(launch.maps))

    def run(tensors, _stream, numbers):
        grids, values, tokens = numbers
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        maps = b"".join(_tensor_map(mapped, tokens, addresses) for mapped in launch.maps)
        params = b"".join(struct.pack("Q", addresses[p.index] if p else 0) for p in launch.params.pointers)
        params += struct.pack(launch.params.format, *values)
        params += bytes(-len(params) % 8)
        assert len(params) == library.params_size(), "the host's parameters are not the kernel's"
        for kernel, ctas in zip(launch.kernels, grids, strict=True):
            function = getattr(library, kernel.name)
            assert library.launch(function, maps, params, ctas, kernel.threads, kernel.cluster), "the kernel deadlocked"

    return run
