"""Loads and launches a CUDA kernel whose parameters are an array of tensor maps and one plain struct."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from . import nvrtc

_MAP_BYTES = 128
_MAX_STRUCT_BYTES = 256
_SWIZZLE_BYTES = 128


class TensorShape(NamedTuple):
    """A `[token, head, channel]` tensor, read in swizzled boxes of 128 bytes by `box_tokens`."""

    sizes: tuple[int, int, int]
    strides: tuple[int, ...]  # by token and by head, in elements
    itemsize: int
    box_tokens: int


# The index of a tensor among a launch's addresses, and its shape.
Mapped = tuple[int, TensorShape]


class Launch:
    """A kernel's grid and parameter buffer. Tensor maps are encoded once, and each launch only readdresses them."""

    def __init__(self, function: Any, blocks: int, threads: int, shared_bytes: int, maps: Sequence[Mapped | None]) -> None:
        self._function = function
        self._configuration = _configure(blocks, threads, shared_bytes)
        self._buffer = ctypes.create_string_buffer((len(maps) + 1) * _MAP_BYTES + _MAX_STRUCT_BYTES)
        first_map = -(-ctypes.addressof(self._buffer) // _MAP_BYTES) * _MAP_BYTES
        self._struct = first_map + len(maps) * _MAP_BYTES
        self._parameters = (ctypes.c_void_p * 2)(first_map, self._struct)
        self._maps = []
        for address, mapped in zip(range(first_map, self._struct, _MAP_BYTES), maps, strict=True):
            if mapped is not None:
                index, shape = mapped
                encoded = _encode(shape, placeholder=_MAP_BYTES << 20)
                ctypes.memmove(address, encoded.getPtr(), _MAP_BYTES)
                self._maps.append((index, cuda.CUtensorMap(_ptr=address)))
        self._lock = threading.Lock()  # the driver releases the GIL while it reads the buffer

    def __call__(self, addresses: Sequence[int], struct: bytes, stream: int) -> None:
        with self._lock:
            for index, tensor_map in self._maps:
                _checked(cuda.cuTensorMapReplaceAddress(tensor_map, addresses[index]))
            ctypes.memmove(self._struct, struct, len(struct))
            self._configuration.hStream = stream
            _checked(cuda.cuLaunchKernelEx(self._configuration, self._function, ctypes.addressof(self._parameters), 0))


def _configure(blocks: int, threads: int, shared_bytes: int) -> Any:
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = blocks, 1, 1
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = threads, 1, 1
    configuration.sharedMemBytes = shared_bytes
    configuration.attrs, configuration.numAttrs = [overlap], 1
    return configuration


@functools.cache
def load_function(source: str, name: str, macros: nvrtc.Macros, shared_bytes: int, device_index: int) -> Any:
    """Load a kernel into the current context, which must be that device's."""
    module = _checked(cuda.cuModuleLoadData(nvrtc.cached_binary(source, macros)))
    function = _checked(cuda.cuModuleGetFunction(module, name.encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@functools.lru_cache(maxsize=64)  # q and k, and both passes of a call, share their shapes
def _encode(shape: TensorShape, placeholder: int) -> Any:
    types = cuda.CUtensorMapDataType
    return _checked(
        cuda.cuTensorMapEncodeTiled(
            types.CU_TENSOR_MAP_DATA_TYPE_UINT16 if shape.itemsize == 2 else types.CU_TENSOR_MAP_DATA_TYPE_UINT32,
            3,
            placeholder,
            [cuda.cuuint64_t(size) for size in reversed(shape.sizes)],
            [cuda.cuuint64_t(stride * shape.itemsize) for stride in reversed(shape.strides)],
            [cuda.cuuint32_t(size) for size in (_SWIZZLE_BYTES // shape.itemsize, 1, shape.box_tokens)],
            [cuda.cuuint32_t(1)] * 3,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]
