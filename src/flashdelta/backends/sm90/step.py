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
# Shared memory takes its room from the L1, which loads in flight need. So tiles of tokens are kept small.
_DECLARED_BYTES = 46 << 10
_TILE_TOKENS, _SHORT_TILE_TOKENS, _TILE_RECORDS = 9, 4, 16
_RESIDENT_WARPS = 16  # on a multiprocessor, in a step over records


def add_step(program: Program, views: Views, device: Device) -> None:
    problem, form = views.problem, Form.of(views)
    has_norm, has_journal = (p is not None for p in views.pointers("norm_weight marks"))
    has_conv = any(views.pointers("conv_weight history"))
    has_claims = views.pointer["claims"] is not None
    group = problem.value_heads // problem.key_heads
    ctas = _ctas_per_head(views, device, most=LARGEST_CLUSTER // (group if has_conv else 1))
    warps = 8 if ctas == 1 else 4
    cluster = group * ctas if has_conv else ctas if has_norm or has_journal else 1
    has_short_rows = problem.options.phase == "verify" and problem.longest_row <= _SHORT_TILE_TOKENS
    tile = _SHORT_TILE_TOKENS if has_short_rows else _TILE_TOKENS
    has_tree = views.pointer["parents"] is not None and not form.one_token
    # A fork in shared memory shortens a tree's time, but leaves room for fewer CTAs.
    shares_fork = has_tree and ctas == 4 and 2 * problem.rows * problem.value_heads <= device.multiprocessors
    launch_bytes = _shared_bytes(views, form, tile, has_conv=has_conv, has_tree=has_tree)
    launch_bytes += shares_fork * 4 * problem.key_dim * problem.value_dim // ctas
    switches = {
        "VERIFY": form.verifies,
        "COMMIT": problem.options.phase == "commit",
        "ONE_TOKEN": form.one_token,
        "TILE_TOKENS": tile,
        "SHORT_ROWS": has_short_rows,
        "CLAIMS": has_claims,
        "RECORDS": views.pointer["record_keys"] is not None,
        "JOURNAL": has_journal,
        "TILE_RECORDS": _TILE_RECORDS,
        "MANY_TILES": problem.records.capacity > _TILE_RECORDS,
        "CUMULATIVE": form.cumulative,
        "STOCHASTIC": views.pointer["rounding_seed"] is not None,
        "CTAS_PER_HEAD": ctas,
        "CLUSTERED": cluster > 1,
        "SHARES_FORK": shares_fork,
        "THREADS": 32 * warps,
        "SHARED_BYTES": launch_bytes or _DECLARED_BYTES,
    }
    spans = problem.rows + (problem.row_tokens is None)  # packed input has one more, for trailing padding
    grid = spans * problem.value_heads * ctas + cdiv(spare_workers(views), cluster * warps) * cluster
    half_wave = cdiv(_RESIDENT_WARPS // 2 * device.multiprocessors, problem.value_heads * ctas * warps)  # in rows
    params = _params(views, form, spans, half_wave)
    kernels = [Kernel("fused_step", grid, 32 * warps, launch_bytes, cluster)]
    if has_claims and not views.route:
        kernels.insert(0, Kernel("step_claims", 1, 1024))
    program.steps.append(Launch("step.cu", variant.macros(params, **switches), kernels, params))


def _params(views: Views, form: Form, spans: int, half_wave: int) -> Struct:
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


def _shared_bytes(views: Views, form: Form, tile: int, *, has_conv: bool, has_tree: bool) -> int:
    """For records or a tree: room for a tile of tokens and the rest, counted in vectors. Other steps declare theirs."""
    problem, has_norm, has_records = views.problem, *(p is not None for p in views.pointers("norm_weight record_keys"))
    if not (has_records or has_tree):
        return 0
    by_channel, has_write_gate = problem.rule != "gdn", problem.rule == "gdn2"
    token = 4 + 3 * by_channel + 2 * has_write_gate + 2 * has_norm + 1.5 * has_conv
    token += 1.5 * (problem.conv_width - 1) * (has_tree and has_conv and not has_records)  # its ancestors' inputs
    beside = 8 + 9 * has_conv + 8 * has_norm + 4 * has_tree
    beside += _TILE_RECORDS * (2 + by_channel) * has_records
    vectors = (1.5 if form.one_token or form.commits else tile) * token + beside
    return int(vectors * 4 * max(problem.key_dim, problem.value_dim))


def _early_rows(views: Views) -> int:
    """The rows whose states are prefetched before the previous kernel ends."""
    problem, source = views.problem, views.dtype("source")
    row_bytes = 0 if source is None else problem.value_heads * problem.key_dim * problem.value_dim * source.itemsize
    return row_bytes and least(problem.rows, max(1, _EARLY_BYTES // row_bytes))


def _ctas_per_head(views: Views, device: Device, most: int) -> int:
    """Small CTAs stream best. But each loads all of a ring's keys, so with records only an idle card splits a head."""
    work, wanted = views.problem.rows * views.problem.value_heads, 4
    if views.pointer["record_keys"] is not None:
        wanted = 1 if 2 * work > device.multiprocessors else 2
    if views.route:  # most of its CTAs may only find that their row is another kernel's
        wanted = 1
    return min(wanted, 1 << most.bit_length() - 1)
