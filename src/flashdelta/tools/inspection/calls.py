"""The calls that a usual model makes, on tensors that have no memory: head size 128, bf16 and an fp32 pool."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import api
from ...backends.device import Device
from ...backends.gpu.backend import GpuBackend
from ...backends.gpu.launch import Step
from ...backends.gpu.runner import staged_views
from ...runtime.dispatch import BACKENDS
from ...runtime.plans import rehearsing
from ...spec.fusions import Fusions, GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.operands import Operands
from ...spec.pool import Layout, StatePool
from ...spec.problem import Phase, Problem, Rule
from ..bench.workloads import CONV_WIDTH, LOWER_BOUND

HEAD_SIZE = 128
_VALUE_HEADS = 32


class UsualCall(NamedTuple):
    phase: Phase
    rows: int
    row_tokens: int
    whole_layer: bool = False  # with the convolution and the gated norm


CALLS = {
    "prefill": UsualCall("prefill", 8, 1024),
    "long-prefill": UsualCall("prefill", 1, 32768),
    "layer-prefill": UsualCall("prefill", 8, 1024, whole_layer=True),
    "decode": UsualCall("decode", 128, 1),
    "layer-decode": UsualCall("decode", 128, 1, whole_layer=True),
    "verify": UsualCall("verify", 8, 4),
}


def blank_call(call: UsualCall, rule: Rule, layout: Layout) -> Callable[[], object]:
    tokens, heads, size = call.rows * call.row_tokens, _VALUE_HEADS, HEAD_SIZE
    key_heads = heads // 2 if rule == "gdn" else heads
    channels, decays = (2 * key_heads + heads) * size, (heads,) if rule == "gdn" else (heads, size)

    q, v, g = _blank(tokens, key_heads, size), _blank(tokens, heads, size), _blank(tokens, *decays)
    beta, w = (g, v) if rule == "gdn2" else (_blank(tokens, heads), None)
    gates = Gates(
        A_log=_blank(heads, dtype=torch.float32),
        dt_bias=_blank(*decays, dtype=torch.float32),
        lower_bound=LOWER_BOUND if rule == "kda" else None,
    )
    table = (call.rows, call.row_tokens) if call.phase == "verify" else (call.rows,)
    slots = _blank(*table, dtype=torch.int32)
    pool = StatePool(
        _blank(slots.numel(), heads, size, size, dtype=torch.float32),
        layout=layout,
        history=_blank(slots.numel(), CONV_WIDTH - 1, channels).mT if call.whole_layer else None,
    )

    options: dict[str, Any] = {"gates": gates, "state": pool, "slots": slots}
    if call.phase != "decode":
        options["cu_seqlens"] = _blank(call.rows + 1, dtype=torch.int32)
    if call.phase == "verify":
        options["accepted"] = _blank(call.rows, dtype=torch.int32)
    if call.phase != "prefill":
        options["fusions"] = Fusions(conv=True, norm=True, snapshots=True)
    if call.whole_layer:
        options.update(conv=ShortConv(_blank(channels, CONV_WIDTH)), norm=GatedNorm(_blank(size), v))
    return functools.partial(getattr(api, call.phase), q, q, v, g, beta, w, **options)


def received(call: Callable[[], object]) -> tuple[Operands, Problem]:
    """A call as a back end would receive it. It does not run."""
    seen = []
    with rehearsing(lambda x, problem, _: seen.append((x, problem))):
        call()
    return seen[0]


def launches(x: Operands, problem: Problem, backend: str | GpuBackend, device: Device) -> list[Step]:
    """What a GPU back end would launch on a card. This imports Triton."""
    chosen = BACKENDS[backend] if isinstance(backend, str) else backend
    assert isinstance(chosen, GpuBackend)
    return chosen.program(staged_views(x, problem)[0], device).steps


def _blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
