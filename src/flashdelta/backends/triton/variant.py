"""The rule and the options that kernels are specialised on."""

from dataclasses import dataclass
from typing import Self

import torch

from ..device import Device
from ..gpu.views import Views
from .tiling.setting import family, padded


@dataclass(frozen=True, slots=True)
class Variant:
    """The rule and its options. Head counts, lengths and strides are run-time values and never appear here."""

    channel_decay: bool  # KDA and GDN-2
    channel_gates: bool  # GDN-2
    bounded: bool
    raw_beta: bool
    doubled_beta: bool
    l2norm: bool
    may_reflect: bool
    key_dim: int
    value_dim: int
    keys: int  # key_dim, padded to a tile
    key_major: bool
    wide: bool  # matrix products take fp32 operands, not bf16
    precision: str  # how products of fp32 operands are computed
    coarse_states: bool  # the large products, with a state, take three in bf16, at half the cost of three in tf32
    loads_in_turn: bool  # a scan has registers for only one of a chunk's tiles at a time

    @classmethod
    def of(cls, views: Views, device: Device) -> Self:
        problem, options = views.problem, views.problem.options
        wide = views.dtype("q") == torch.float32
        is_exact = wide and not options.allow_tf32
        return cls(
            channel_decay=problem.rule != "gdn",
            channel_gates=problem.rule == "gdn2",
            bounded=options.lower_bound is not None,
            raw_beta=options.raw_beta,
            doubled_beta=options.allow_neg_eigval,
            l2norm=options.l2norm,
            may_reflect=problem.may_reflect,
            key_dim=problem.key_dim,
            value_dim=problem.value_dim,
            keys=padded(problem.key_dim),
            key_major=views.key_major,
            wide=wide,
            precision=dot_precision(device, exact=is_exact),
            coarse_states=is_exact and not device.is_amd,
            loads_in_turn=family(device) == "rdna",
        )


def dot_precision(device: Device, *, exact: bool) -> str:
    """Few AMD cards have tf32. Three bf16 products are finer, and still run on their matrix cores."""
    if device.is_amd:
        return "ieee" if exact else "bf16x3"
    if not device.is_gpu:
        return "ieee"
    return "tf32x3" if exact else "tf32"
