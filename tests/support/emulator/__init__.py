"""Runs the sm90 back end on CPU tensors: its CUDA source compiled by g++, and its Triton kernels interpreted."""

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
from flashdelta.backends.sm90 import Sm90Backend, driver, nvrtc
from flashdelta.runtime.plans import planning_afresh

HERE = Path(__file__).parent
COMPILER = shutil.which("g++")
_HOPPER = Device(arch="sm_90")
_TENSOR_MAP = struct.Struct("Q5q80x")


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
            flags += ["-fsanitize=address", "--param=asan-stack=0", "-g1"]
        defines = [f"-DKERNEL_SOURCE=<{source}>"] + [f"-DHAS_MAPS=fused_{Path(source).stem}"] * has_maps
        defines += [f"-D{name}={value}" for name, value in macros]
        subprocess.run([COMPILER, *flags, *defines, HERE / "launch.cpp", "-o", binary], check=True)
        library = ctypes.CDLL(binary)
    library.launch.restype = ctypes.c_bool
    return library


@contextlib.contextmanager
def standing_in(enabled=True):
    """Within this context the sm90 back end takes the CPU for a Hopper card."""
    if enabled and COMPILER is None:
        pytest.skip("the emulator needs g++")
    refusal = Sm90Backend.refusal
    with planning_afresh(), pytest.MonkeyPatch.context() as patch:
        if enabled:
            patch.setattr(Sm90Backend, "refusal", lambda self, request: refusal(self, request._replace(device=_HOPPER)))
            patch.setattr(driver.Launch, "load", _load)
        yield


def _tensor_map(mapped, tokens, addresses):
    if mapped is None:
        return bytes(_TENSOR_MAP.size)
    pointer, shape = mapped
    return _TENSOR_MAP.pack(addresses[pointer.index], tokens, *shape.strides, shape.itemsize, shape.box_tokens)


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
