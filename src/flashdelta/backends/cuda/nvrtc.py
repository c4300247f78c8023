"""Compiles CUDA sources at first use, and keeps the binaries on disk. Neither step needs a GPU."""

import contextlib
import functools
import hashlib
import logging
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from ...support.files import write_atomically
from ..gpu.signals import keeping_signal_actions
from .target import HOPPER, Target

SOURCES = Path(__file__).with_name("csrc")
CACHE_VARIABLE = "FLASHDELTA_CACHE_DIR"
_FORMAT = b"flashdelta cubin 1\n"  # then the SHA-256 of the binary, then the binary
_FLAGS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--diag-suppress=128",
    "--generate-line-info",
    "--ptxas-options=-v",
)
_log = logging.getLogger("flashdelta.compile")

Macros = tuple[tuple[str, str], ...]


class Compiled(NamedTuple):
    binary: bytes
    ptx: str
    log: str  # has the assembler's count of registers and spills


def compile_source(source: str, macros: Macros, target: Target = HOPPER) -> Compiled:
    """Compile a file, named by an absolute path or within the package's own sources."""
    path = SOURCES / source
    flags = [*_FLAGS, f"--gpu-architecture={target.source}", f"--include-path={SOURCES}"]
    flags += [f"-D{name}={value}" for name, value in macros]
    if target.card != target.source:
        flags.append(f"--ptxas-options=--gpu-name={target.card}")
    program = _checked(nvrtc.nvrtcCreateProgram(path.read_bytes(), os.fsencode(path), 0, [], []))
    try:
        with keeping_signal_actions():
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {path.name}:\n{text}")
        binary = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, binary))
        ptx = bytes(_checked(nvrtc.nvrtcGetPTXSize(program)))
        _checked(nvrtc.nvrtcGetPTX(program, ptx))
        return Compiled(binary, ptx.rstrip(b"\0").decode(), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_binary(source: str, macros: Macros, target: Target = HOPPER) -> bytes:
    """The binary from the disk cache, compiled and stored first if its entry is missing or damaged."""
    key = repr((_sources_digest(), (SOURCES / source).read_bytes(), macros, target, _FLAGS, version()))
    entry = cache_directory() / f"{Path(source).stem}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        binary = stored[len(_header(b"")) :]
        if stored.startswith(_header(binary)):
            return binary
    _log.info("compiling %s into %s", source, entry)
    binary = compile_source(source, macros, target).binary
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, _header(binary) + binary)
    except OSError as error:
        cause = f"{entry.parent}: {error.strerror}"  # the same for every kernel, so it is shown once
        warnings.warn(f"flashdelta cannot cache its kernels ({cause}); set {CACHE_VARIABLE}", stacklevel=1)
    return binary


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def cache_directory() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "flashdelta")


def _header(binary: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(binary).digest()


@functools.cache
def _sources_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.cuh")))).hexdigest()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC reported {result[0].name}")
    return result[-1]
