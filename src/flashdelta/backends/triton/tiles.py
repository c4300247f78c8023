"""Tile sizes and launch settings: pure functions of the shape and the device, chosen by measurement."""

from dataclasses import dataclass

import torch

from ...device import Device
from .variant import padded
from .views import Views


@dataclass(frozen=True, slots=True)
class PrefillTiles:
    chunk: int
    channels: int  # key channels that prepare handles at a time
    prepare_warps: int
    prepare_stages: int
    values: int  # state rows in one scan program
    scan_warps: int
    scan_stages: int
    resident_scans: int  # scan programs that one multiprocessor runs at full speed


@dataclass(frozen=True, slots=True)
class DecodeTiles:
    values: int  # state rows in one program
    warps: int


def prefill_tiles(views: Views, device: Device) -> PrefillTiles:
    keys, values = padded(views.problem.key_dim), padded(views.problem.value_dim)
    if views.dtype("q") == torch.float32:
        return PrefillTiles(16, 16, 1, 1, min(values, 32), 4, 1, 2)
    chunk = views.problem.longest_chunk(32)
    return PrefillTiles(chunk, 16, 1, 3, min(values, 64), 4, 2, 2)


def decode_tiles(views: Views, device: Device) -> DecodeTiles:
    values = padded(views.problem.value_dim)
    return DecodeTiles(min(values, 32), 4) if views.key_major else DecodeTiles(8, 1)
