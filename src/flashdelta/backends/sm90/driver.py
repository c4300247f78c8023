"""Loads and launches a CUDA kernel, which takes its tensor maps, if any, and a struct that starts with pointers."""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from ..gpu.launch import Launcher, Pointer
from . import nvrtc

_MAP_BYTES = 128
_SWIZZLE_BYTES = 128


class TensorShape(NamedTuple):
    """A `[token, head, channel]` tensor, moved in swizzled boxes of 128 bytes by `box_tokens`."""

    sizes: tuple[int, int, int]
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
    pointers: Sequence[Pointer | None]
    constants: bytes  # the rest of the struct
    maps: Sequence[tuple[Pointer, TensorShape] | None] = ()
    shared_bytes: int = 0
    cluster: int = 1

    def load(self) -> Launcher:
        """Everything is encoded here, so that a launch only fills in addresses."""
        function = _load_function(self.source, self.macros, self.shared_bytes, torch.cuda.current_device())
        configuration, head = self._configure(), struct.Struct(f"{len(self.pointers)}Q")
        # The last address is always 0, and stands in for absent pointers.
        pick = operator.itemgetter(*(-1 if pointer is None else pointer.index for pointer in self.pointers))
        buffer = ctypes.create_string_buffer((len(self.maps) + 2) * _MAP_BYTES + head.size + len(self.constants))
        first_map = -(-ctypes.addressof(buffer) // _MAP_BYTES) * _MAP_BYTES
        params = first_map + len(self.maps) * _MAP_BYTES
        ctypes.memmove(params + head.size, self.constants, len(self.constants))
        parameters = (ctypes.c_void_p * 2)(first_map, params)  # without maps, the first is the struct
        maps = [
            (mapped[0].index, _place_map(mapped[1], address))
            for address, mapped in zip(range(first_map, params, _MAP_BYTES), self.maps, strict=True)
            if mapped is not None
        ]
        offset, last_stream = params - ctypes.addressof(buffer), 0
        mapped_addresses = [0] * len(maps)
        lock = threading.Lock()  # the driver releases the GIL while it reads the buffer

        def launch(addresses: Sequence[int], stream: int) -> None:
            nonlocal last_stream
            with lock:
                for position, (index, tensor_map) in enumerate(maps):
                    if mapped_addresses[position] != addresses[index]:
                        _checked(cuda.cuTensorMapReplaceAddress(tensor_map, addresses[index]))
                        mapped_addresses[position] = addresses[index]
                head.pack_into(buffer, offset, *pick(addresses))
                if stream != last_stream:
                    configuration.hStream = last_stream = stream
                _checked(cuda.cuLaunchKernelEx(configuration, function, ctypes.addressof(parameters), 0))

        return launch

    def _configure(self) -> Any:
        overlap, cluster, names = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
        overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = self.cluster, 1, 1
        configuration = cuda.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = self.grid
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


def _place_map(shape: TensorShape, address: int) -> Any:
    types, placeholder = cuda.CUtensorMapDataType, _MAP_BYTES << 20
    encoded = _checked(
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
    ctypes.memmove(address, encoded.getPtr(), _MAP_BYTES)
    return cuda.CUtensorMap(_ptr=address)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name}")
    return result[-1]
