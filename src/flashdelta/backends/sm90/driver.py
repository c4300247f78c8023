"""Loads and launches a CUDA kernel, which takes its tensor maps, if any, and a struct that starts with pointers."""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from ..gpu.launch import Launcher, Pointer
from . import nvrtc
from .params import Struct

_MAP_BYTES = 128
_SWIZZLE_BYTES = 128


class TensorShape(NamedTuple):
    """A `[token, head, channel]` tensor, moved in swizzled boxes of 128 bytes by `box_tokens`."""

    heads: int
    channels: int
    strides: tuple[int, ...]  # by token and by head, in elements
    itemsize: int
    box_tokens: int


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel, `fused_NAME` in the source `NAME.cu`, with its grid and parameters."""

    source: str
    macros: nvrtc.Macros
    grid: tuple[int, int, int]
    threads: int
    params: Struct
    maps: Sequence[tuple[Pointer, TensorShape] | None] = ()
    tokens: int = 0  # in each mapped tensor
    shared_bytes: int = 0
    cluster: int = 1

    @property
    def numbers(self) -> tuple[Any, ...]:
        return self.grid, tuple(self.params.values), self.tokens

    def load(self) -> Launcher:
        """A launch with the last one's counts only fills in addresses."""
        function = _load_function(self.source, self.macros, self.shared_bytes, torch.cuda.current_device())
        configuration, pointers = self._configure(), self.params.pointers
        head = struct.Struct(f"{_MAP_BYTES}s" * len(self.maps) + f"{len(pointers)}P")
        tail = struct.Struct(self.params.format)
        buffer = ctypes.create_string_buffer(head.size + tail.size + 8)
        start = ctypes.addressof(buffer)
        # Without maps, the first is the struct.
        parameters = (ctypes.c_void_p * 2)(start, start + len(self.maps) * _MAP_BYTES)
        # The last address is always 0, and stands in for absent pointers.
        pick = operator.itemgetter(*(-1 if pointer is None else pointer.index for pointer in pointers))
        mapped = [(each[0].index, _map_encoder(each[1])) if each else (0, None) for each in self.maps]
        launch_kernel = _entry_point("cuLaunchKernelEx")
        arguments = ctypes.c_void_p(configuration.getPtr()), ctypes.c_void_p(int(function)), parameters, None
        last_numbers, last_stream = None, 0
        lock = threading.Lock()  # the driver releases the GIL while it reads the buffer

        def launch(addresses: Sequence[int], stream: int, numbers: Any) -> None:
            nonlocal last_numbers, last_stream
            maps = (
                [encode(addresses[index], numbers[2]) if encode else b"" for index, encode in mapped] if mapped else ()
            )
            with lock:
                if numbers is not last_numbers:
                    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = numbers[0]
                    tail.pack_into(buffer, head.size, *numbers[1])
                    last_numbers = numbers
                if stream != last_stream:
                    configuration.hStream = last_stream = stream
                head.pack_into(buffer, 0, *maps, *pick(addresses))
                if status := launch_kernel(*arguments):
                    _checked((cuda.CUresult(status),))

        return launch

    def _configure(self) -> Any:
        overlap, cluster, names = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
        overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = self.cluster, 1, 1
        configuration = cuda.CUlaunchConfig()
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = self.threads, 1, 1
        configuration.sharedMemBytes = self.shared_bytes
        configuration.attrs, configuration.numAttrs = [overlap, cluster], 1 + (self.cluster > 1)
        return configuration


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(_checked(cuda.cuDriverGetVersion()), 1000)
    return major, rest // 10


@functools.cache
def _load_function(source: str, macros: nvrtc.Macros, shared_bytes: int, device_index: int) -> Any:
    """Load a kernel into the current context, which must be that device's."""
    module = _checked(cuda.cuModuleLoadData(nvrtc.cached_binary(source, macros)))
    function = _checked(cuda.cuModuleGetFunction(module, f"fused_{Path(source).stem}".encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@functools.lru_cache(maxsize=256)
def _map_encoder(shape: TensorShape) -> Callable[[int, int], bytes]:
    """Gives the map of a tensor, from its address and its tokens."""
    types = cuda.CUtensorMapDataType
    encode, lock = _entry_point("cuTensorMapEncodeTiled"), threading.Lock()
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    start, sizes = ctypes.c_void_p(), (ctypes.c_uint64 * 3)(shape.channels, shape.heads)
    arguments = (
        encoded,
        int(types.CU_TENSOR_MAP_DATA_TYPE_UINT16 if shape.itemsize == 2 else types.CU_TENSOR_MAP_DATA_TYPE_UINT32),
        *(len(sizes), start, sizes),
        (ctypes.c_uint64 * 2)(*(stride * shape.itemsize for stride in reversed(shape.strides))),
        (ctypes.c_uint32 * 3)(_SWIZZLE_BYTES // shape.itemsize, 1, shape.box_tokens),
        (ctypes.c_uint32 * 3)(1, 1, 1),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )

    @functools.lru_cache(maxsize=256)
    def tensor_map(address: int, tokens: int) -> bytes:
        with lock:
            start.value, sizes[2] = address, tokens
            if status := encode(*arguments):
                _checked((cuda.CUresult(status),))
            return encoded.raw

    return tensor_map


def _entry_point(name: str) -> Callable[..., int]:
    """For the calls that every launch makes. The binding converts their arguments anew each time."""
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(_checked(cuda.cuGetProcAddress(name.encode(), 12000, 0)[:2])))


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]
