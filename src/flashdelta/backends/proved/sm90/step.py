"""The host side of `csrc/step.cu`. The parameters follow `csrc/step/params.cuh`."""

import struct
from pathlib import Path

from ...device import Device
from ...gpu.program import Program
from ...gpu.views import Views
from ...sm90 import LARGEST_CLUSTER
from ...sm90.driver import Launch
from ..form import Form, Sizes
from . import variant

_GRID_AXIS = 65535
_EARLY_BYTES = 4 << 20  # of states, prefetched while the previous kernel ends; more only competes with it
_POINTERS = (
    "q k v g beta w out source target A_log dt_bias cu_seqlens slots write_slots accepted snapshot_slots has_state "
    "conv_weight conv_bias history norm_weight norm_gate snapshots snapshot_history records marks journal_inputs "
    "rounding_seed"
)
_STRIDES = {
    **dict.fromkeys(("q", "k", "v", "g", "beta", "w", "out", "norm_gate", "source", "target"), 2),
    **dict.fromkeys(("cu_seqlens", "slots", "write_slots", "accepted", "snapshot_slots", "has_state"), 2),
    "snapshots": 3,
    "history": 4,
    "snapshot_history": 4,
}
_FLOAT_TYPES = {
    "TAP": "conv_weight",
    "CONV_BIAS": "conv_bias",
    "HISTORY": "history",
    "SAVED_HISTORY": "snapshot_history",
    "NORM_WEIGHT": "norm_weight",
    "NORM_GATE": "norm_gate",
}
_INDEX_TYPES = {
    "OFFSET": "cu_seqlens",
    "SLOT": "slots",
    "WRITE_SLOT": "write_slots",
    "ACCEPTED": "accepted",
    "SNAPSHOT_SLOT": "snapshot_slots",
}


def add_step(program: Program, views: Views, device: Device) -> None:
    problem, form, n = views.problem, Form.of(views), Sizes.of(views)
    has_conv, has_norm, has_journal = (p is not None for p in views.pointers("conv_weight norm_weight records"))
    group = problem.value_heads // problem.key_heads
    shares = _shares(views, device, most=LARGEST_CLUSTER // (group if has_conv else 1))
    strides = [stride for name, count in _STRIDES.items() for stride in (*views.strides[name].values, 0, 0)[:count]]
    is_short = max(strides) < 2**32

    types = {macro: variant.c_type(views, name, "f32") for macro, name in _FLOAT_TYPES.items()}
    types |= {macro: variant.c_type(views, name, "Absent") for macro, name in _INDEX_TYPES.items()}
    numbers = {
        "VERIFY": form.verifies,
        "ONE_TOKEN": form.one_token,
        "TABLE": form.has_table,
        "ROLLING": form.rolling,
        "JOURNAL": has_journal,
        "NORM": has_norm,
        "STOCHASTIC": views.pointer["rounding_seed"] is not None,
        "CONV_WIDTH": problem.conv_width * has_conv,
        "SHARES": shares,
    }
    source = views.dtype("source")
    row_bytes = 0 if source is None else n.heads * problem.key_dim * problem.value_dim * source.itemsize
    early_rows = row_bytes and min(n.rows, max(1, _EARLY_BYTES // row_bytes))
    rest = (
        *(early_rows, n.rows, n.tokens, n.row_length, n.longest_row, n.first_live_slot, n.slot_count, n.table_width),
        *(n.snapshots, n.first_snapshot_slot, n.snapshot_slot_count, form.pooled, form.newest_first, form.staged),
        *(problem.options.norm_silu, n.key_heads, n.heads, group, problem.channels, n.capacity, n.norm_eps),
    )
    layout = struct.Struct(f"{len(strides)}{'I' if is_short else 'Q'}{len(rest)}if")
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    program.steps += [
        Launch(
            str(Path(__file__).with_name("shim") / "step.cu"),
            variant.macros(views, types | {"STRIDE": "u32" if is_short else "u64"}, numbers),
            grid=(group * shares, problem.key_heads, min(spans - first_row, _GRID_AXIS)),
            threads=256 if shares == 1 else 128,
            pointers=views.pointers(_POINTERS),
            constants=layout.pack(*strides, first_row, *rest) + variant.scalars(problem),
            cluster=group * shares if has_conv else shares if has_norm or has_journal else 1,
        )
        for first_row in range(0, spans, _GRID_AXIS)
    ]


def _shares(views: Views, device: Device, most: int) -> int:
    """The blocks that share a head. Small ones stream best, but replaying a journal is arithmetic, and wants few."""
    is_busy = views.problem.rows * views.problem.value_heads >= 2 * device.multiprocessors
    wanted = 2 if is_busy and views.pointer["records"] is not None else 4
    return min(wanted, 1 << most.bit_length() - 1)
