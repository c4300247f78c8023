"""The host side of `csrc/step.cu`. The parameters follow `csrc/step/params.cuh`."""

import struct

from ...device import Device
from ...dispatch import LARGEST_CLUSTER
from ..triton.launch import Program
from ..triton.locate import Form, Sizes
from ..triton.views import Views
from . import variant
from .driver import Launch

_GRID_AXIS = 65535
_POINTERS = (
    "q k v g beta w out source target A_log dt_bias cu_seqlens slots write_slots accepted snapshot_slots has_state "
    "conv_weight conv_bias history norm_weight norm_gate snapshots snapshot_history records marks journal_inputs"
)
_TYPES = {
    "TAP": "conv_weight",
    "CONV_BIAS": "conv_bias",
    "HISTORY": "history",
    "SAVED_HISTORY": "snapshot_history",
    "NORM_WEIGHT": "norm_weight",
    "NORM_GATE": "norm_gate",
}
TUNE = {}


def add_step(program: Program, views: Views, device: Device) -> None:
    problem, form = views.problem, Form.of(views)
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    if not spans:
        return
    has_conv, has_norm, has_journal = (p is not None for p in views.pointers("conv_weight norm_weight records"))
    group = problem.value_heads // problem.key_heads if has_conv else 1
    shares, warps = _block_shape(views, device, most_shares=LARGEST_CLUSTER // group)
    numbers = {
        "VERIFY": form.verifies,
        "ONE_TOKEN": form.one_token,
        "JOURNAL": has_journal,
        "NORM": has_norm,
        "CONV_WIDTH": problem.conv_width * has_conv,
        "SHARES": shares,
        "WARPS": warps,
        "RESIDENT": TUNE.get("resident", 16),
        "HINT": TUNE.get("hint", 1),
    }
    layers = -(-spans // _GRID_AXIS)
    launch = Launch(
        "step.cu",
        variant.macros(views, _TYPES, numbers),
        grid=(problem.value_heads * shares, -(-spans // layers), layers),
        threads=32 * warps,
        pointers=views.pointers(_POINTERS),
        constants=_constants(views, form),
        cluster=group * shares if has_conv or has_norm or has_journal else 1,
    )
    program.steps.append(launch)


def _block_shape(views: Views, device: Device, most_shares: int) -> tuple[int, int]:
    """The blocks that share a head, and the warps of each."""
    problem = views.problem
    wanted = 4 if problem.rows * problem.value_heads < device.multiprocessors else 2
    shares = min(TUNE.get("shares", wanted), 1 << most_shares.bit_length() - 1)
    return shares, TUNE.get("warps", 8 if shares == 1 else 4)


def _constants(views: Views, form: Form) -> bytes:
    def strides(name: str, count: int) -> tuple[int, ...]:
        return (*views.strides[name].values, 0, 0)[:count]

    def layout(name: str) -> tuple[int, ...]:
        itemsize = dtype.itemsize if (dtype := views.dtype(name)) else 0
        return *(stride * itemsize for stride in strides(name, 2)), itemsize

    n = Sizes.of(views)
    wide = [
        *(strides(name, 2) for name in ("q", "k", "v", "g", "beta", "w", "out", "norm_gate", "source", "target")),
        *(strides("snapshots", 3), strides("has_state", 1), strides("history", 4), strides("snapshot_history", 4)),
        *map(layout, ("cu_seqlens", "slots", "write_slots", "accepted", "snapshot_slots")),
    ]
    return struct.pack(
        "47q18if",
        *(value for values in wide for value in values),
        *(n.rows, n.tokens, n.row_length, n.longest_row, n.key_heads, n.heads, n.first_live_slot, n.slot_count),
        *(n.table_width, n.snapshots, n.first_snapshot_slot, n.snapshot_slot_count, n.capacity),
        *(form.pooled, form.rolling, form.newest_first, form.staged, views.problem.options.norm_silu, n.norm_eps),
    ) + variant.scalars(views.problem)
