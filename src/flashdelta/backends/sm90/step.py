"""The host side of `csrc/step.cu`."""

from ..device import Device
from ..gpu.counts import cdiv, least
from ..gpu.form import Form, Sizes, spare_workers
from ..gpu.program import Program
from ..gpu.views import Views
from . import LARGEST_CLUSTER, variant
from .driver import Kernel, Launch
from .params import Struct

_EARLY_BYTES = 4 << 20  # of states, prefetched while the previous kernel ends; more only competes with it


def add_step(program: Program, views: Views, device: Device) -> None:
    problem, form = views.problem, Form.of(views)
    has_norm, has_journal = (p is not None for p in views.pointers("norm_weight records"))
    has_conv = any(views.pointers("conv_weight history"))
    has_claims = views.pointer["claims"] is not None
    group = problem.value_heads // problem.key_heads
    ctas = _ctas_per_head(views, device, most=LARGEST_CLUSTER // (group if has_conv else 1))
    warps = 8 if ctas == 1 else 4
    switches = {
        "VERIFY": form.verifies,
        "COMMIT": problem.options.phase == "commit",
        "ONE_TOKEN": form.one_token,
        "CLAIMS": has_claims,
        "JOURNAL": has_journal,
        "STOCHASTIC": views.pointer["rounding_seed"] is not None,
        "CTAS_PER_HEAD": ctas,
        "THREADS": 32 * warps,
    }
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    cluster = group * ctas if has_conv else ctas if has_norm or has_journal else 1
    grid = spans * problem.value_heads * ctas + cdiv(spare_workers(views), cluster * warps) * cluster
    params = _params(views, form, spans)
    kernels = [Kernel("fused_step", grid, 32 * warps, cluster=cluster)]
    if has_claims and not views.route:
        kernels.insert(0, Kernel("step_claims", 1, 1024))
    program.steps.append(Launch("step.cu", variant.macros(params, **switches), kernels, params))


def _params(views: Views, form: Form, spans: int) -> Struct:
    """The kernel's `Params`. It calls a row a sequence, because a state has rows too."""
    problem, n = views.problem, Sizes.of(views)
    is_short = all(stride < 2**32 for strides in views.strides.values() for stride in strides.values)
    params = Struct(views, "u32" if is_short else "u64")

    params.add_operands("q k v", array="vectors")
    params.add_operands("g beta w out source target A_log dt_bias")
    params.add_operands("cu_seqlens slots write_slots accepted snapshot_slots has_state")
    params.add_operands("conv_weight conv_bias history norm_weight norm_gate snapshots snapshot_history")
    params.add_operands("records marks journal_inputs rounding_seed")
    params.add_pointer("u64", "mailbox", views.pointer["mailbox"])
    params.add_pointer("Claim", "claims", views.pointer["claims"])
    params.add_divisors(by_heads=n.heads, by_group=n.heads // n.key_heads)

    params.add_strides("Strides", 2, "q k v", array="vector_strides")
    params.add_strides("Strides", 2, "g beta w out norm_gate source target")
    params.add_strides("Strides", 2, "cu_seqlens slots write_slots accepted snapshot_slots has_state")
    params.add_strides("SnapshotStrides", 3, "snapshots")
    params.add_strides("HistoryStrides", 4, "history snapshot_history")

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
    params.add_numbers("u32", channels=problem.channels, capacity=n.capacity)
    params.add_numbers("f32", norm_eps=n.norm_eps)
    variant.add_scalars(params)
    params.add_numbers("i32", tolerated=n.tolerated, uses=n.uses, first_spare_sequence=spans, route=n.route)
    return params


def _early_rows(views: Views) -> int:
    """The rows whose states are prefetched before the previous kernel ends."""
    problem, source = views.problem, views.dtype("source")
    row_bytes = 0 if source is None else problem.value_heads * problem.key_dim * problem.value_dim * source.itemsize
    return row_bytes and least(problem.rows, max(1, _EARLY_BYTES // row_bytes))


def _ctas_per_head(views: Views, device: Device, most: int) -> int:
    """Small CTAs stream best, but replaying a journal is arithmetic, and wants few."""
    work = views.problem.rows * views.problem.value_heads
    wanted = 2 if views.pointer["records"] is not None and work >= 2 * device.multiprocessors else 4
    if views.route:  # most of its CTAs may only find that their row is another kernel's
        wanted = 1
    return min(wanted, 1 << most.bit_length() - 1)
