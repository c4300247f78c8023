"""The calls that a usual model makes, on tensors that have no memory: head size 128, bf16 and an fp32 pool."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import api
from ...backends.device import Device
from ...backends.gpu.backend import GpuBackend
from ...backends.gpu.launch import Step
from ...backends.gpu.runner import staged_views
from ...runtime.dispatch import BACKENDS
from ...runtime.plans import rehearsing
from ...spec.fusions import Fusions
from ...spec.operands import Operands
from ...spec.pool import Layout
from ...spec.problem import Phase, Problem, Rule
from ..bench.workloads import CONV_WIDTH
from ..checking.cases import make_case, slot_table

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
    options: dict[str, Any] = {"shape": (call.rows,)}
    if call.phase != "decode":
        options = {"lengths": [call.row_tokens] * call.rows}
    if call.phase == "verify":
        options.update(slots=slot_table(call.rows, call.row_tokens, first=0), accepted=[1] * call.rows)
    if call.phase != "prefill":
        options.update(fusions=Fusions(conv=True, norm=True, snapshots=True))
    if call.whole_layer:
        options.update(conv=CONV_WIDTH, bias=False, norm="silu")
    case = make_case(
        rule,
        heads=(_VALUE_HEADS // 2 if rule == "gdn" else _VALUE_HEADS, _VALUE_HEADS),
        dims=(HEAD_SIZE, HEAD_SIZE),
        gates="initial_bounded" if rule == "kda" else "initial",
        gate_dtype=torch.bfloat16,
        layout=layout,
        pool_slots=call.rows * (call.row_tokens if call.phase == "verify" else 1),
        dense=True,
        device="meta",
        **options,
    )
    return functools.partial(getattr(api, call.phase), **case)


def received(call: Callable[[], object]) -> tuple[Operands, Problem]:
    """A call as a back end would receive it. It does not run."""
    seen = []
    with rehearsing(lambda x, problem, *_: seen.append((x, problem))):
        call()
    return seen[0]


def launches(x: Operands, problem: Problem, backend: str | GpuBackend, device: Device) -> list[Step]:
    """What a GPU back end would launch on a card. This imports Triton."""
    chosen = BACKENDS[backend] if isinstance(backend, str) else backend
    assert isinstance(chosen, GpuBackend)
    return chosen.program(staged_views(x, problem)[0], device).steps
