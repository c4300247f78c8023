"""The calls that a usual model makes, on tensors that have no memory: head size 128, bf16 and an fp32 pool."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..bench.cases import CONV_WIDTH, LOWER_BOUND
from ..call import Operands, Phase, Problem, Rule
from ..fusions import GatedNorm, ShortConv
from ..gates import Gates
from ..gather import add_layer, add_snapshots, gather
from ..plans import allocate
from ..pool import Layout, StatePool
from ..validate import validate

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
    "decode": UsualCall("decode", 128, 1),
    "layer-decode": UsualCall("decode", 128, 1, whole_layer=True),
    "verify": UsualCall("verify", 8, 4),
}


def blank_call(call: UsualCall, rule: Rule, layout: Layout) -> tuple[Operands, Problem]:
    """The call as a back end would receive it."""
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
    offsets = None if call.phase == "decode" else _blank(call.rows + 1, dtype=torch.int32)
    accepted = _blank(call.rows, dtype=torch.int32) if call.phase == "verify" else None
    pool = StatePool(
        _blank(slots.numel(), heads, size, size, dtype=torch.float32),
        layout=layout,
        history=_blank(slots.numel(), CONV_WIDTH - 1, channels).mT if call.whole_layer else None,
    )

    tensors, indices = (q, q, v, g, beta, w, None), (offsets, slots, None, None, accepted)
    gathered = gather(call.phase, tensors, indices, gates, pool, None, None, True)
    if call.whole_layer:
        gathered = add_layer(gathered, pool, ShortConv(_blank(channels, CONV_WIDTH)), GatedNorm(_blank(size), v), None)
    x, options = add_snapshots(gathered, None, None)
    problem = validate(x, options)
    return allocate(x, problem), problem


def _blank(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
