"""The macros and scalars that both kernels take, as `csrc/variant.cuh` declares them."""

import struct

import torch

from ....spec.problem import Problem
from ...gpu.views import Views
from ...sm90.nvrtc import Macros

_C_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.int32: "i32", torch.int64: "i64"}
_TYPES = {
    "INPUT": "q",
    "GATE": "g",
    "BETA": "beta",
    "WRITE": "w",
    "RATE": "A_log",
    "BIAS": "dt_bias",
    "OUTPUT": "out",
    "SOURCE": "source",
    "TARGET": "target",
    "SNAPSHOT": "snapshots",
}


def c_type(views: Views, name: str, absent: str) -> str:
    dtype = views.dtype(name)
    return absent if dtype is None else _C_TYPES[dtype]


def macros(views: Views, types: dict[str, str], numbers: dict[str, int]) -> Macros:
    """The shared macros and a kernel's own."""
    rule, options = views.problem.rule, views.problem.options
    numbers = numbers | {
        "CHANNEL_DECAY": rule != "gdn",
        "CHANNEL_GATES": rule == "gdn2",
        "BOUNDED": options.lower_bound is not None,
        "SOFTPLUS": options.lower_bound is None and views.pointer["A_log"] is not None,
        "RAW_BETA": options.raw_beta,
        "ALIGNED_STATES": all(p is None or p.alignment == 16 for p in views.pointers("source target snapshots")),
        "SNAPSHOTS": views.problem.snapshots > 0,
    }
    return (
        *((macro, c_type(views, name, "f32")) for macro, name in _TYPES.items()),
        *types.items(),
        *((macro, str(int(number))) for macro, number in numbers.items()),
    )


def scalars(problem: Problem) -> bytes:
    options = problem.options
    return struct.pack("i3f", options.l2norm, problem.scale, options.lower_bound or 0, 1 + options.allow_neg_eigval)
