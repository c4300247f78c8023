"""The calls that stand for each class of work, on scratch data."""

import dataclasses
import functools

from ...api import prefill
from ...backends.triton.tiling.setting import Use
from ..bench.contenders import Call, fusion_arms
from ..bench.inputs import Inputs
from ..bench.workloads import FUSIONS, Kind, Workload

_VALUE_HEADS = 32
_PROMPTS = ((1, 4096), (8, 1024), (48, 256))  # rows and their tokens, in each of `WORK_CLASSES`
_DRAFTS = 4


def sample_workloads(use: Use) -> list[Workload]:
    kind: Kind = "prefill" if use.is_prefill else "decode" if use.kernel.endswith("decode") else "verify"
    is_layer = use.kernel.startswith("layer")
    return [
        Workload(
            kind,
            use.rule,
            lengths=({"prefill": tokens, "decode": 1, "verify": _DRAFTS}[kind],) * rows,
            key_heads=_VALUE_HEADS // 2 if use.rule == "gdn" else _VALUE_HEADS,
            value_heads=_VALUE_HEADS,
            key_dim=use.key_dim,
            value_dim=use.value_dim,
            bounded=use.rule == "kda",
            dtype=use.dtype,
            layout=use.layout,
            conv=is_layer,
            norm=is_layer,
        )
        for rows, tokens in _PROMPTS
    ]


def _prefill_in_place(x: Inputs) -> Call:
    """Into buffers that last, so that a kernel which writes nothing cannot pass on what the last one left in memory."""
    call = functools.partial(prefill, *x.activations, gates=x.gates, state=x.pool, cu_seqlens=x.offsets())
    return functools.partial(call, out=x.v.new_empty(x.v.shape), backend="triton")


TRITON = dataclasses.replace(fusion_arms("triton", FUSIONS)[0], prefill=_prefill_in_place)
