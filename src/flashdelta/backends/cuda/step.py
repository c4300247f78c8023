"""The host side of `csrc/step.cu`."""

import torch

from ..device import Device
from ..gpu.counts import cdiv, least
from ..gpu.form import Form, Sizes, spare_workers
from ..gpu.launch import Pointer
from ..gpu.program import Program
from ..gpu.views import Views
from . import variant
from .division import divide
from .driver import Kernel, Launch
from .memory import plan_memory
from .params import Struct
from .target import Target

_EARLY_BYTES = 4 << 20  # of states, prefetched while the previous kernel ends; more only competes with it
_RESIDENT_WARPS = 16  # on a multiprocessor, in a step over records
_MEETINGS = 3  # for each head of each row


def add_step(program: Program, views: Views, device: Device, *, target: Target) -> None:
    problem, form = views.problem, Form.of(views)
    has_claims = views.pointer["claims"] is not None
    ctas, warps, cluster, meets = divide(views, device, target)
    memory = plan_memory(views, form, device, ctas)
    switches = {
        "VERIFY": form.verifies,
        "COMMIT": problem.options.phase == "commit",
        "ONE_TOKEN": form.one_token,
        "LANE_CHANNELS": memory.lane_channels,
        "TILE_TOKENS": memory.tile_tokens,
        "SHORT_ROWS": memory.has_short_rows,
        "CLAIMS": has_claims,
        "RECORDS": views.pointer["record_keys"] is not None,
        "JOURNAL": views.pointer["marks"] is not None,
        "TILE_RECORDS": memory.tile_records,
        "MANY_TILES": problem.records.capacity > memory.tile_records,
        "CUMULATIVE": form.cumulative,
        "SAVES_BY_CHANNEL": _saves_by_channel(views),
        "STOCHASTIC": views.pointer["rounding_seed"] is not None,
        "CTAS_PER_HEAD": ctas,
        "CLUSTERED": cluster > 1,
        "MEETS": meets,
        "MEETINGS": _MEETINGS,
        "EARLY_LAUNCH": target.has_clusters,
        "BULK_PREFETCH": target.has_clusters,
        "SHARES_FORK": memory.shares_fork,
        "THREADS": 32 * warps,
        "SHARED_BYTES": memory.most_bytes,
        "DECLARES_MEMORY": not memory.launch_bytes,
    }
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    grid = spans * problem.value_heads * ctas + cdiv(spare_workers(views), cluster * warps) * cluster
    half_wave = cdiv(_RESIDENT_WARPS // 2 * device.multiprocessors, problem.value_heads * ctas * warps)  # in rows
    meetings = program.scratch(torch.int64, problem.rows, problem.value_heads, _MEETINGS) if meets else None
    gathers_outputs = meets and ctas > 1 and views.pointer["norm_weight"]
    unnormed = program.scratch(torch.float32, *views.unnormed_shape) if gathers_outputs else None
    params = _params(views, form, spans, half_wave, (meetings, unnormed))
    kernels = [Kernel("fused_step", grid, 32 * warps, memory.launch_bytes, cluster)]
    if has_claims and not views.route:
        kernels.insert(0, Kernel("step_claims", 1, 1024))
    program.steps.append(Launch("step.cu", variant.macros(params, **switches), target, kernels, params))


def _params(views: Views, form: Form, spans: int, half_wave: int, scratch: tuple[Pointer | None, ...]) -> Struct:
    """The kernel's `Params`. It calls a row a sequence, because a state has rows too."""
    problem, n = views.problem, Sizes.of(views)
    is_short = all(stride < 2**32 for strides in views.strides.values() for stride in strides.values)
    params = Struct(views, "u32" if is_short else "u64")

    params.add_operands("q k v", array="vectors")
    params.add_operands("g beta w out source target A_log dt_bias")
    params.add_operands("cu_seqlens slots write_slots accepted snapshot_slots has_state")
    params.add_operands("conv_weight conv_bias history norm_weight norm_gate snapshots snapshot_history")
    params.add_operands("parents flush record_rows record_starts record_counts")
    params.add_operands("record_keys record_updates record_decays marks journal_inputs rounding_seed")
    params.add_pointer("u64", "mailbox", views.pointer["mailbox"])
    params.add_pointer("Claim", "claims", views.pointer["claims"])
    params.add_pointer("u64", "meetings", scratch[0])
    params.add_pointer("f32", "unnormed", scratch[1])
    params.add_divisors(by_heads=n.heads, by_group=n.heads // n.key_heads, by_key_group=n.key_group or 1)

    params.add_strides("Strides", 2, "q k v", array="vector_strides")
    params.add_strides("Strides", 2, "g beta w out norm_gate source target")
    params.add_strides("Strides", 2, "cu_seqlens slots write_slots accepted snapshot_slots has_state")
    params.add_strides("SnapshotStrides", 3, "snapshots")
    params.add_strides("HistoryStrides", 4, "history snapshot_history")
    params.add_strides("Strides", 2, "parents flush record_rows record_starts record_counts marks journal_inputs")
    params.add_strides("RingStrides", 3, "record_keys record_updates record_decays")

    params.add_numbers(
        "i32",
        early_sequences=0 if views.route else _early_rows(views),
        sequences=n.rows,
        tokens=n.tokens,
        sequence_length=n.row_length,
        longest_sequence=n.longest_row,
        first_live_slot=n.first_live_slot,
        slot_count=n.slot_count,
        table_width=n.table_width,
        snapshot_columns=n.snapshots,
        first_snapshot_slot=n.first_snapshot_slot,
        snapshot_slot_count=n.snapshot_slot_count,
        pooled=form.pooled,
        newest_first=form.newest_first,
        staged=form.staged,
        norm_silu=problem.options.norm_silu,
    )
    params.add_numbers("u32", key_heads=n.key_heads, heads=n.heads, group=n.heads // n.key_heads)
    params.add_numbers("u32", rings=n.rings, places=n.places)
    params.add_numbers("i32", capacity=n.capacity, key_group=n.key_group, half_wave=half_wave)
    params.add_numbers("f32", norm_eps=n.norm_eps)
    variant.add_scalars(params)
    params.add_numbers("i32", tolerated=n.tolerated, uses=n.uses, first_spare_sequence=spans, route=n.route)
    return params


def _saves_by_channel(views: Views) -> bool:
    pointer, (strides, _) = views.tensor("snapshot_history")
    return pointer is not None and strides[2] == 1


def _early_rows(views: Views) -> int:
    """The rows whose states are prefetched before the previous kernel ends."""
    problem, source = views.problem, views.dtype("source")
    row_bytes = 0 if source is None else problem.value_heads * problem.key_dim * problem.value_dim * source.itemsize
    return row_bytes and least(problem.rows, max(1, _EARLY_BYTES // row_bytes))
