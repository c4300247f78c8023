"""The host side of `csrc/prefill.cu`: its compile-time variant and its arguments, as `csrc/params.cuh` declares them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...device import Device
from ..triton.launch import Launcher, Pointer
from ..triton.schedule import Pass
from ..triton.views import Views
from . import driver, nvrtc

CHUNK = 16
THREADS = 512
SHARED_BYTES = 227 * 1024

_MAPPED = ("q", "k", "v", "g", "beta", "w")
_MAPPED_BY_RULE = {"gdn": _MAPPED[:3], "kda": _MAPPED[:4], "gdn2": _MAPPED}
_POINTERS = struct.Struct("9Q")
_SCALARS = struct.Struct("10q4i3f4x")
_C_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", None: "f32"}
_TYPE_MACROS = {"INPUT": "q", "GATE": "g", "BETA": "beta", "WRITE": "w", "RATE": "A_log", "BIAS": "dt_bias", "OUTPUT": "out", "TARGET": "target"}
TUNE = {"UNROLL": 1, "SCAN_REGISTERS": 152, "EXP": 0}


@dataclass(frozen=True, slots=True)
class FusedLaunch:
    """One pass of the fused kernel over a table of pieces."""

    views: Views
    device: Device
    work: Pass
    carries: Pointer
    source: str = "prefill.cu"

    @property
    def jobs(self) -> int:
        return self.work.pieces * self.views.problem.value_heads

    @property
    def blocks(self) -> int:
        return min(self.jobs, self.device.multiprocessors)

    def macros(self) -> nvrtc.Macros:
        views, rule, options = self.views, self.views.problem.rule, self.views.problem.options
        types = {macro: _C_TYPES[views.dtype(name)] for macro, name in _TYPE_MACROS.items()}
        flags = {
            "CHANNEL_DECAY": rule != "gdn",
            "CHANNEL_GATES": rule == "gdn2",
            "BOUNDED": options.lower_bound is not None,
            "SOFTPLUS": options.lower_bound is None and views.pointer["A_log"] is not None,
            "RAW_BETA": options.raw_beta,
            "KEY_MAJOR": views.key_major,
            "ALIGNED_STATES": all(p is None or p.alignment == 16 for p in views.pointers("source target")),
        }
        types["SOURCE"] = _C_TYPES[views.dtype("source")]
        return (*types.items(), *((macro, str(int(flag))) for macro, flag in (flags | TUNE).items()))

    def tensor_maps(self) -> dict[int, driver.TensorShape]:
        """The tensors that TMA reads, by their index among the operands, which is also their place in `Maps`."""
        problem, shapes = self.views.problem, {}
        for name in _MAPPED_BY_RULE[problem.rule] if problem.tokens else ():
            pointer, heads = self.views.pointer[name], problem.key_heads if name in ("q", "k") else problem.value_heads
            assert pointer is not None
            sizes = (problem.tokens, heads, problem.key_dim)
            shapes[pointer.index] = driver.TensorShape(sizes, self.views.strides[name].values, pointer.dtype.itemsize, CHUNK)
        return shapes

    def params(self) -> "Params":
        problem = self.views.problem
        pointers = [*self.views.pointers("g beta A_log dt_bias out source target"), self.work.table, self.carries]
        scalars = _SCALARS.pack(
            *(stride for strides in self.views.strides_of("g beta out source target") for stride in strides.values),
            *(self.jobs, problem.value_heads, problem.value_heads // problem.key_heads, problem.options.l2norm),
            *(problem.scale, problem.options.lower_bound or 0, 2 if problem.options.allow_neg_eigval else 1),
        )
        return Params(pointers, scalars)

    def load(self) -> Launcher:
        function = driver.load_function(self.source, "fused_prefill", self.macros(), SHARED_BYTES, torch.cuda.current_device())
        params = self.params()
        launch = driver.Launch(function, self.blocks, THREADS, SHARED_BYTES, self.tensor_maps(), len(_MAPPED))
        return lambda addresses, stream: launch(addresses, params.pack(addresses), stream)


@dataclass(frozen=True, slots=True)
class Params:
    pointers: list[Pointer | None]
    scalars: bytes

    def pack(self, addresses: Sequence[int]) -> bytes:
        return _POINTERS.pack(*[0 if p is None else addresses[p.index] for p in self.pointers]) + self.scalars
