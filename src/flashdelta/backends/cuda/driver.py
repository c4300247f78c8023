"""Loads and launches CUDA kernels, which take a struct that starts with pointers, and then any tensor maps."""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from ..gpu.launch import Launcher, Pointer
from . import nvrtc
from .params import Struct
from .target import Target

_MAP_BYTES = 128
_SWIZZLE_BYTES = 128


class TensorShape(NamedTuple):
    """A `[token, head, channel]` tensor, moved in swizzled boxes of 128 bytes by `box_tokens`."""

    heads: int
    channels: int
    strides: tuple[int, ...]  # by token and by head, in elements
    itemsize: int
    box_tokens: int


class Kernel(NamedTuple):
    name: str
    ctas: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@dataclass(frozen=True, slots=True)
class Launch:
    """Some kernels of one source, which run in order with the same parameters."""

    source: str
    macros: nvrtc.Macros
    target: Target
    kernels: Sequence[Kernel]
    params: Struct
    maps: Sequence[tuple[Pointer, TensorShape] | None] = ()
    tokens: int = 0  # in each mapped tensor

    @property
    def numbers(self) -> tuple[Any, ...]:
        return tuple(kernel.ctas for kernel in self.kernels), tuple(self.params.values), self.tokens

    def load(self) -> Launcher:
        """A launch with the last one's counts only fills in addresses."""
        pointers = self.params.pointers
        head = struct.Struct(f"{_MAP_BYTES}s" * len(self.maps) + f"{len(pointers)}P")
        tail = struct.Struct(self.params.format)
        buffer = ctypes.create_string_buffer(head.size + tail.size + 8)
        start = ctypes.addressof(buffer)
        parameters = (ctypes.c_void_p * 2)(start + len(self.maps) * _MAP_BYTES, start)
        configurations = [_configure(kernel, self.target) for kernel in self.kernels]
        module = _load_module(self.source, self.macros, self.target, torch.cuda.current_device())
        calls = [
            (ctypes.c_void_p(configuration.getPtr()), _function(module, kernel), parameters, None)
            for kernel, configuration in zip(self.kernels, configurations, strict=True)
        ]
        # The last address is always 0, and stands in for absent pointers.
        pick = operator.itemgetter(*(-1 if pointer is None else pointer.index for pointer in pointers))
        mapped = [(each[0].index, _map_encoder(each[1])) if each else (0, None) for each in self.maps]
        launch_kernel, last_numbers, last_stream = _entry_point("cuLaunchKernelEx"), None, 0
        lock = threading.Lock()  # the driver releases the GIL while it reads the buffer

        def launch(addresses: Sequence[int], stream: int, numbers: Any) -> None:
            nonlocal last_numbers, last_stream
            maps = [encode(addresses[at], numbers[2]) if encode else b"" for at, encode in mapped] if mapped else ()
            with lock:
                if numbers is not last_numbers or stream != last_stream:
                    for configuration, ctas in zip(configurations, numbers[0], strict=True):
                        configuration.gridDimX = ctas
                        if stream != last_stream:
                            configuration.hStream = stream
                    tail.pack_into(buffer, head.size, *numbers[1])
                    last_numbers, last_stream = numbers, stream
                head.pack_into(buffer, 0, *maps, *pick(addresses))
                for arguments, ctas in zip(calls, numbers[0], strict=True):
                    if ctas and (status := launch_kernel(*arguments)):
                        _checked((cuda.CUresult(status),))

        return launch


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(_checked(cuda.cuDriverGetVersion()), 1000)
    return major, rest // 10


def _configure(kernel: Kernel, target: Target) -> Any:
    overlap, cluster, names = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
    overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimY = configuration.gridDimZ = 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = kernel.threads, 1, 1
    configuration.sharedMemBytes = kernel.shared_bytes
    configuration.attrs, configuration.numAttrs = [overlap, cluster], target.has_clusters + (kernel.cluster > 1)
    return configuration


@functools.cache
def _load_module(source: str, macros: nvrtc.Macros, target: Target, device_index: int) -> Any:
    """Load a source into the current context, which must be that device's."""
    return _checked(cuda.cuModuleLoadData(nvrtc.cached_binary(source, macros, target)))


def _function(module: Any, kernel: Kernel) -> ctypes.c_void_p:
    function = _checked(cuda.cuModuleGetFunction(module, kernel.name.encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    return ctypes.c_void_p(int(function))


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
