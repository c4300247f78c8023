"""The host side of `csrc/prefill.cu`."""

import torch

from ...spec.problem import Problem
from ..device import Device
from ..gpu.counts import cdiv, least, most
from ..gpu.form import Sizes, spare_workers
from ..gpu.launch import Pointer, Strides
from ..gpu.program import Program
from ..gpu.views import Views
from . import BAND_ROWS, variant
from .driver import Kernel, Launch, TensorShape
from .params import Struct
from .target import HOPPER

_MAPPED = ("q", "k", "v", "g", "beta", "w", "norm_gate", "out")
_INDICES = "cu_seqlens slots write_slots has_state accepted is_draft snapshot_slots snapshot_positions"
_UNMAPPED_BY_RULE = {"gdn": ("g", "beta"), "kda": ("beta",), "gdn2": ()}
_HALO, _WINDOW = 8, 3  # tokens before a tile of values, and those of them that a convolution reads
_SHORTEST_SPLIT = 24  # chunks; below this, two more launches cost more than a split can gain
_CHAIN_SLICES, _CHAIN_SHARED_BYTES = BAND_ROWS // 16, 147 * 1024

# The kernels assert that these are theirs.
_THREADS, _SHARED_BYTES, _SCHEDULE_WARPS, _CONVOLVE_WARPS, _MOST_WORKERS = 512, 227 * 1024, 32, 8, 256
_SEQUENCE_BYTES, _JOB_BYTES, _PIECE_TOKENS, _PARTIAL_STATES_EACH, _JOBS_EACH = 32, 48, 16, 3, 6


def add_prefill(program: Program, views: Views, device: Device) -> None:
    problem, workers = views.problem, min(device.multiprocessors, _MOST_WORKERS)
    has_conv, may_split = views.pointer["conv_weight"] is not None, _may_split(problem, workers)
    pieces = problem.tokens // _PIECE_TOKENS + problem.rows + 1
    views = views.replaced(raw_q=views.tensor("q"), raw_k=views.tensor("k"))
    tables = _tables(program, views, pieces, workers * may_split)
    if convolved := tables["convolved"][1]:
        keys = problem.key_heads * problem.key_dim
        strides = Strides.dense((2 * keys, problem.key_dim), problem.key_dim)
        views = views.replaced(q=(convolved, strides), k=(program.part(convolved, keys, problem.key_dim), strides))

    jobs = workers if may_split else problem.rows * _bands(problem) + problem.tokens // (4 * _PIECE_TOKENS)
    recurrence = Kernel("fused_prefill", least(most(jobs, 1), workers), _THREADS, _SHARED_BYTES)
    kernels = [Kernel("prefill_schedule", 1 + cdiv(spare_workers(views), _SCHEDULE_WARPS), 32 * _SCHEDULE_WARPS)]
    if has_conv:
        ctas = cdiv(pieces * cdiv(2 * problem.key_heads * problem.key_dim, BAND_ROWS), _CONVOLVE_WARPS)
        kernels.append(Kernel("prefill_convolve", 1 + ctas, 32 * _CONVOLVE_WARPS))
    kernels.append(recurrence)
    if may_split:
        bands = least(problem.rows * _bands(problem), max(1, workers // _CHAIN_SLICES))
        kernels += Kernel("prefill_chain", bands * _CHAIN_SLICES, 2 * problem.key_dim, _CHAIN_SHARED_BYTES), recurrence

    params = _params(views, tables, workers, may_split)
    macros = variant.macros(
        params,
        _MAPPED,
        MAPS_FIELDS=" ".join(f"TensorMap {name};" for name in _MAPPED),
        CHUNK=_chunk_length(problem),
        BAND_ROWS=BAND_ROWS,
        LANE_CHANNELS=4,
        MAY_REFLECT=problem.may_reflect,
        EXACT_KEYS=views.pointer["exact_k"] is not None,
        NORM_SILU=problem.options.norm_silu and views.pointer["norm_weight"] is not None,
        THREADS=_THREADS,
        SHARED_BYTES=_SHARED_BYTES,
        CHAIN_SHARED_BYTES=_CHAIN_SHARED_BYTES,
        SCHEDULE_WARPS=_SCHEDULE_WARPS,
        CONVOLVE_WARPS=_CONVOLVE_WARPS,
        MOST_WORKERS=_MOST_WORKERS,
        SEQUENCE_BYTES=_SEQUENCE_BYTES,
        JOB_BYTES=_JOB_BYTES,
        PIECE_TOKENS=_PIECE_TOKENS,
        PARTIAL_STATES_EACH=_PARTIAL_STATES_EACH,
        JOBS_EACH=_JOBS_EACH,
    )
    maps = [_tensor_map(views, name) for name in _MAPPED]
    program.steps.append(Launch("prefill.cu", macros, HOPPER, kernels, params, maps, problem.tokens))


def _bands(problem: Problem) -> int:
    return problem.value_heads * cdiv(problem.value_dim, BAND_ROWS)


def _chunk_length(problem: Problem) -> int:
    """Longer chunks halve the scan's fixed costs, but per-channel decay would need more anchors and shared memory."""
    return 32 if problem.rule == "gdn" else 16


def _may_split(problem: Problem, workers: int) -> bool:
    """Whether any offsets could make a row worth cutting. The schedule decides, from the real ones."""
    if problem.options.batch_invariant or not problem.rows:
        return False
    rows, longest = (1, problem.tokens) if problem.row_tokens is None else (problem.rows, problem.row_tokens)
    bands, cost = rows * _bands(problem), _SHORTEST_SPLIT * _chunk_length(problem)
    if bands >= workers or longest <= cost:
        return False
    if problem.rule == "gdn" or problem.row_tokens is None:
        return True
    # Heads with a decay by channel seldom forget, and an exact split over n lanes takes 3 / (n + 2) of the time.
    # Its plan and its chain cost as much again as its launches.
    return longest * (workers - bands) > 2 * cost * (workers + 2 * bands)


def _tables(program: Program, views: Views, pieces: int, split_workers: int) -> dict[str, tuple[str, Pointer | None]]:
    """Scratch memory, by its field in `Params`, with its C type. `csrc/prefill/work.cuh` describes it."""
    problem, inputs = views.problem, views.dtype("q")
    assert inputs is not None

    def table(count: int, size: int) -> Pointer:
        return program.scratch(torch.uint8, count, size)

    has_conv, matrix = views.pointer["conv_weight"] is not None, problem.key_dim * BAND_ROWS
    windows = problem.rows, problem.value_heads, _WINDOW, problem.value_dim
    convolved = problem.tokens, 2 * problem.key_heads, problem.key_dim
    return {
        "queue": ("Queue", table(1, _JOB_BYTES)),
        "totals": ("Totals", table(1, _JOB_BYTES) if has_conv else None),
        "claims": ("Claim", views.pointer["claims"]),
        "located": ("Sequence", table(problem.rows, _SEQUENCE_BYTES)),
        "sorted": ("Sequence", table(problem.rows, _SEQUENCE_BYTES)),
        "paddings": ("Piece", table(pieces, 8)),
        "convolutions": ("Piece", table(pieces, 8) if has_conv else None),
        "value_windows": ("Input", program.scratch(inputs, *windows) if has_conv else None),
        "convolved": ("Input", program.scratch(inputs, *convolved) if has_conv else None),
        "jobs": ("Job", table(_JOBS_EACH * split_workers, _JOB_BYTES)),
        "links": ("Link", table(split_workers, 8)),
        "partial_states": ("f32", program.scratch(torch.float32, _PARTIAL_STATES_EACH * split_workers, matrix)),
    }


def _params(views: Views, tables: dict[str, tuple[str, Pointer | None]], workers: int, may_split: bool) -> Struct:
    """The kernels' `Params`. With a convolution, `q` and `k` are its results."""
    problem, n, params = views.problem, Sizes.of(views), Struct(views)
    params.add_operands("q k g beta A_log dt_bias out source target snapshots")
    params.add_operands(_INDICES)
    params.add_operands("conv_weight conv_bias history snapshot_history norm_weight")
    params.add_pointer("const Input", "raw[3]", *views.pointers("raw_q raw_k v"))
    params.add_pointer("f32", "exact_k", views.pointer["exact_k"])
    params.add_pointer("u64", "mailbox", views.pointer["mailbox"])
    for name, (c_type, pointer) in tables.items():
        params.add_pointer(c_type, name, pointer)

    params.add_strides("Strides", 2, "q k g beta out source target snapshots")
    params.add_strides("Strides", 2, _INDICES)
    params.add_strides("Strides", 2, "raw_q raw_k v", array="raw_strides")
    params.add_strides("HistoryStrides", 3, "history snapshot_history")
    params.add_numbers(
        "i32",
        sequences=n.rows,
        tokens=n.tokens,
        sequence_length=n.row_length,
        key_heads=n.key_heads,
        heads=n.heads,
        group=n.heads // n.key_heads,
        first_live_slot=n.first_live_slot,
        slot_count=n.slot_count,
        snapshot_columns=n.snapshots,
        snapshot_every=n.snapshot_every,
        first_snapshot_slot=n.first_snapshot_slot,
        snapshot_slot_count=n.snapshot_slot_count,
        pooled=problem.options.pooled,
        batch_invariant=problem.options.batch_invariant,
        may_split=may_split,
        workers=workers,
        tolerated=n.tolerated,
        uses=n.uses,
        table_width=n.table_width,
        longest_draft=n.longest_draft,
        hands_over_decodes=n.hands_over_decodes,
    )
    params.add_numbers("f32", norm_eps=n.norm_eps)
    variant.add_scalars(params)
    return params


def _tensor_map(views: Views, name: str) -> tuple[Pointer, TensorShape] | None:
    problem, pointer = views.problem, views.pointer[name]
    is_scaled = name == "out" and views.pointer["norm_weight"] is not None
    if pointer is None or name in _UNMAPPED_BY_RULE[problem.rule] or is_scaled or not problem.tokens:
        return None
    heads = problem.key_heads if name in ("q", "k") else problem.value_heads
    channels = problem.key_dim if name in ("q", "k", "g", "beta") else problem.value_dim
    box = _chunk_length(problem) + _HALO * (name == "v" and views.pointer["conv_weight"] is not None)
    return pointer, TensorShape(heads, channels, views.strides[name].values, pointer.dtype.itemsize, box)
