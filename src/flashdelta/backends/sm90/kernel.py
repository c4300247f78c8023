"""The host side of `csrc/prefill.cu`: its compile-time variant and its arguments, as `csrc/params.cuh` declares them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...call import Problem
from ...device import Device
from ..triton.jobs import Jobs
from ..triton.launch import Launcher, Pointer
from ..triton.views import Views
from . import driver, nvrtc

THREADS = 512
SHARED_BYTES = 227 * 1024

_MAPPED = ("q", "k", "v", "g", "beta", "w", "out")
_UNMAPPED_BY_RULE = {"gdn": ("g", "beta", "w"), "kda": ("beta", "w"), "gdn2": ()}
_POINTERS = struct.Struct("11Q")
_SCALARS = struct.Struct("12q5i3f")
_C_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", None: "f32"}
_TYPE_MACROS = {"INPUT": "q", "GATE": "g", "BETA": "beta", "WRITE": "w", "RATE": "A_log", "BIAS": "dt_bias", "OUTPUT": "out", "SOURCE": "source", "TARGET": "target", "SNAPSHOT": "snapshots"}
TUNE = {"UNROLL": 1, "SCAN_REGISTERS": "(CHUNK==32?168:152)", "EXP": 0}


def chunk_length(problem: Problem) -> int:
    """Longer chunks halve the scan's fixed costs, but per-channel decay would need more anchors and shared memory."""
    return problem.longest_chunk(32 if problem.rule == "gdn" else 16)


@dataclass(frozen=True, slots=True)
class FusedLaunch:
    """One pass of the fused kernel over a table of jobs."""

    views: Views
    device: Device
    snapshot_slots: Pointer | None
    jobs: Jobs
    carries: Pointer
    source: str = "prefill.cu"

    @property
    def blocks(self) -> int:
        return min(self.jobs.count, self.device.multiprocessors)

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
            "ALIGNED_STATES": all(p is None or p.alignment == 16 for p in views.pointers("source target snapshots")),
            "SNAPSHOTS": views.problem.snapshots > 0,
            "CHUNK": chunk_length(views.problem),
        }
        return (*types.items(), *((macro, str(int(flag))) for macro, flag in flags.items()), *((m, str(v)) for m, v in TUNE.items()))

    def tensor_maps(self) -> list[driver.Mapped | None]:
        """The members of `Maps`, or None for those that this call does not use."""
        problem = self.views.problem

        def mapped(name: str) -> driver.Mapped | None:
            pointer, heads = self.views.pointer[name], problem.key_heads if name in ("q", "k") else problem.value_heads
            if pointer is None or name in _UNMAPPED_BY_RULE[problem.rule] or not problem.tokens:
                return None
            sizes, strides = (problem.tokens, heads, problem.key_dim), self.views.strides[name].values
            return pointer.index, driver.TensorShape(sizes, strides, pointer.dtype.itemsize, chunk_length(problem))

        return [mapped(name) for name in _MAPPED]

    def params(self) -> "Params":
        problem = self.views.problem
        pointers = self.views.pointers("g beta A_log dt_bias out source target snapshots")
        pointers += [self.jobs.table, self.carries, self.snapshot_slots]
        scalars = _SCALARS.pack(
            *(stride for strides in self.views.strides_of("g beta out source target snapshots") for stride in strides.values),
            *(self.jobs.count, problem.value_heads, problem.value_heads // problem.key_heads),
            *(problem.options.l2norm, problem.any_state_is_stored),
            *(problem.scale, problem.options.lower_bound or 0, 2 if problem.options.allow_neg_eigval else 1),
        )
        return Params(pointers, scalars)

    def load(self) -> Launcher:
        function = driver.load_function(self.source, "fused_prefill", self.macros(), SHARED_BYTES, torch.cuda.current_device())
        params = self.params()
        launch = driver.Launch(function, self.blocks, THREADS, SHARED_BYTES, self.tensor_maps())
        return lambda addresses, stream: launch(addresses, params.pack(addresses), stream)


@dataclass(frozen=True, slots=True)
class Params:
    pointers: list[Pointer | None]
    scalars: bytes

    def pack(self, addresses: Sequence[int]) -> bytes:
        return _POINTERS.pack(*[0 if p is None else addresses[p.index] for p in self.pointers]) + self.scalars
