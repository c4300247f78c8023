"""The settings that a card gets without a table.

Hopper's were measured on an H100. The others come from the compiler's reports alone: they fit in shared memory, and
at head size 128 with bf16 they do not spill on an A100 or an AMD card.
"""

import itertools
from typing import NamedTuple

from ...device import Device
from ...gpu.sizes import busy_work
from .setting import Family, Setting, Use, family, padded


class Extras(NamedTuple):
    """What else competes for a step's registers."""

    conv: bool = True  # only a "layer" step can have one
    tree: bool = False
    replay: bool = False  # a journal, and a loop over tokens


_USUAL = Extras()
EVERY_EXTRAS = tuple(map(Extras._make, itertools.product((False, True), repeat=len(Extras._fields))))


class _Prefill(NamedTuple):
    chunk: int
    prepare: tuple[int, int, int]
    scan: tuple[int, int, int]


# By the padded key size, and by whether decay is scalar (GDN) or per channel. Triples are as in `Setting`.
_PREFILL: dict[Family, dict[str, _Prefill]] = {
    "hopper": {
        "64 scalar": _Prefill(32, (64, 1, 1), (16, 1, 3)),
        "64 channel": _Prefill(32, (16, 1, 3), (16, 1, 3)),
        "128 scalar": _Prefill(32, (64, 1, 1), (64, 4, 4)),
        "128 channel": _Prefill(32, (16, 1, 3), (64, 4, 2)),
        "256": _Prefill(32, (32, 2, 3), (128, 8, 3)),
        "float32": _Prefill(16, (16, 1, 1), (32, 4, 1)),
        "float32 scalar": _Prefill(16, (64, 1, 1), (64, 4, 3)),
        "float32 channel": _Prefill(16, (16, 1, 1), (64, 4, 2)),
    },
    "ampere": {
        "64 scalar": _Prefill(32, (64, 1, 1), (16, 1, 3)),
        "64 channel": _Prefill(32, (16, 1, 3), (16, 1, 3)),
        "128 scalar": _Prefill(32, (32, 1, 1), (32, 4, 2)),
        "128 channel": _Prefill(32, (16, 1, 3), (32, 4, 2)),
        "256": _Prefill(16, (32, 1, 2), (32, 4, 1)),
        "float32": _Prefill(16, (16, 1, 1), (16, 4, 1)),
    },
    "blackwell": {
        "64 scalar": _Prefill(32, (64, 1, 1), (16, 1, 3)),
        "64 channel": _Prefill(32, (16, 1, 3), (16, 1, 3)),
        "128 scalar": _Prefill(32, (64, 1, 1), (32, 2, 2)),
        "128 channel": _Prefill(32, (16, 1, 3), (32, 2, 2)),
        "256": _Prefill(16, (32, 1, 2), (16, 2, 1)),
        "float32": _Prefill(16, (16, 1, 1), (16, 2, 1)),
    },
    # A scan has one wave on each of a compute unit's four matrix cores, which leaves each wave 512 registers.
    "cdna": {
        "64 scalar": _Prefill(32, (64, 1, 1), (64, 4, 2)),
        "64 channel": _Prefill(32, (16, 1, 1), (64, 4, 2)),
        "128 scalar": _Prefill(32, (64, 1, 1), (64, 4, 2)),
        "128 channel": _Prefill(32, (16, 1, 1), (32, 4, 2)),
        "256": _Prefill(16, (32, 1, 1), (32, 4, 1)),
        "float32": _Prefill(16, (16, 1, 1), (32, 4, 1)),
    },
    # WMMA holds each operand twice, so chunks of 32 would spill by the hundred.
    "rdna": {
        "64 scalar": _Prefill(16, (32, 1, 1), (32, 4, 1)),
        "64 channel": _Prefill(16, (16, 1, 1), (32, 4, 1)),
        "128 scalar": _Prefill(16, (32, 1, 1), (32, 8, 1)),
        "128 channel": _Prefill(16, (16, 1, 1), (32, 8, 1)),
        "256": _Prefill(16, (16, 1, 1), (16, 4, 1)),
        "float32": _Prefill(16, (16, 1, 1), (16, 4, 1)),
    },
}
# The tile is of keys.
_CHAIN: dict[Family, Setting] = {
    "hopper": Setting(128, 8, 3),
    "ampere": Setting(64, 8),
    "blackwell": Setting(64, 2),
    "cdna": Setting(64, 4),
    "rdna": Setting(32, 8),
}


def chunk_length(use: Use, device: Device) -> int:
    """It decides a prefill's rounding and scratch memory, so neither the work nor a table changes it."""
    return _prefill(use, device).chunk


def ruled_setting(use: Use, work: int, device: Device, extras: Extras = _USUAL) -> Setting:
    ruled = getattr(_prefill(use, device), use.kernel) if use.is_prefill else _step(use, work, device, extras)
    tile, warps, stages = ruled
    return Setting(min(tile, use.tiles[-1]), warps, stages)


def checkpointing_scan(use: Use, scan: Setting, device: Device, *, dithers: bool) -> Setting:
    """A checkpoint leaves through shared memory, where the largest tile has no room beside per-channel buffers."""
    if family(device) == "cdna":  # where it is the registers that its addresses would overflow
        return scan._replace(tile=min(scan.tile, 32))
    if family(device) == "ampere" and dithers and use.layout == "kv":  # the same, for the state that it resumed
        return scan._replace(tile=16)
    return scan._replace(stages=1 if use.rule != "gdn" else min(scan.stages, 2)) if _is_largest(use, scan) else scan


def is_tight_scan(use: Use, device: Device, *, checkpoints: bool) -> bool:
    """Whether it would spill if its loops' invariants stayed in registers."""
    return family(device) == "rdna" or (needs_spill_guard(device) and checkpoints and use.key_dim > 64)


def scan_with_fp32_writes(use: Use, scan: Setting) -> Setting:
    """Shared memory holds a third stage of the largest tile only with a write gate of 16 bits."""
    return scan._replace(stages=min(scan.stages, 2)) if _is_largest(use, scan) else scan


def _is_largest(use: Use, scan: Setting) -> bool:
    return scan.tile * padded(use.key_dim) > 128 * 128


def chain_setting(key_dim: int, device: Device) -> Setting:
    tile, warps, stages = _CHAIN[family(device)]
    return Setting(min(tile, padded(key_dim)), warps, stages if key_dim <= tile else 1)


def resident_scans(scan: Setting, device: Device) -> int:
    """The scan programs that one multiprocessor runs at full speed. Its registers hold this many warps of them."""
    return max(1, (4 if family(device) == "cdna" else 8) // scan.warps)


def is_busy(work: int, device: Device) -> bool:
    return work >= busy_work(device)


def needs_spill_guard(device: Device) -> bool:
    """Whether the kernels that come nearest to the limit need `Launch.avoid_spills`."""
    return family(device) == "ampere"


def _prefill(use: Use, device: Device) -> _Prefill:
    settings, keys = _PREFILL[family(device)], max(64, padded(use.key_dim))
    decay = "scalar" if use.rule == "gdn" else "channel"
    if use.dtype == "float32":
        return settings.get(f"float32 {decay}", settings["float32"]) if keys <= 128 else settings["float32"]
    return settings["256" if keys > 128 else f"{keys} {decay}"]


def _step(use: Use, work: int, device: Device, extras: Extras) -> Setting:
    rows, lanes = 64 if use.key_dim <= 128 else 32, device.wave_size
    is_hopper, is_rdna = family(device) == "hopper", family(device) == "rdna"
    if device.interpreted:
        return Setting(rows, 4)
    if extras.tree and not is_hopper:  # it keeps a second copy of the state
        rows //= 2
    if use.kernel in ("decode", "verify"):
        if use.layout == "vk":
            return Setting(lanes // 4, 1)
        return Setting(16, 1) if work < device.multiprocessors and use.key_dim <= 128 else Setting(rows, 4)
    if is_rdna:  # a lane has half of CDNA's registers
        rows //= 2
    if use.kernel == "layer-decode":
        return Setting(2 * rows if is_hopper else rows, 4)
    if is_hopper:
        return Setting(rows // 2, 1) if is_busy(work, device) else Setting(rows, 4)
    if extras.conv:  # every lane holds the taps and the window of each of its warp's rows
        is_tight = needs_spill_guard(device) and (extras.replay or (extras.tree and use.rule != "gdn"))
        is_tight |= is_rdna and use.rule == "gdn2"
        return Setting(max(8, rows // (4 if is_tight else 2)), 4)
    if is_busy(work, device):
        return Setting(max(8, rows * lanes // 128), 1)
    return Setting(rows // 2 if needs_spill_guard(device) and use.rule == "gdn2" else rows, 4)
