"""A kernel's launch settings, what they are chosen for, and which of them a card must not be given."""

from typing import Literal, NamedTuple, get_args

from ....spec.pool import Layout
from ....spec.problem import Rule
from ...device import Device

# A step is a "decode" if its rows have one token each and no journal. A "layer" step's programs take whole heads.
Kernel = Literal["prepare", "scan", "decode", "verify", "layer-decode", "layer-verify"]
KERNELS: tuple[Kernel, ...] = get_args(Kernel)
Family = Literal["hopper", "ampere", "blackwell", "cdna", "rdna"]


class Setting(NamedTuple):
    tile: int  # state rows in a program; for `prepare`, key channels at a time
    warps: int
    stages: int = 1

    def __str__(self) -> str:
        return f"{self.tile}/{self.warps}/{self.stages}"


class Use(NamedTuple):
    """One kernel for one rule and geometry. `dtype` is the activations', and `layout` a state's order in memory."""

    rule: Rule
    kernel: Kernel
    key_dim: int = 128
    value_dim: int = 128
    dtype: str = "bfloat16"
    layout: Layout = "vk"

    @property
    def is_prefill(self) -> bool:
        return self.kernel in ("prepare", "scan")

    @property
    def tiles(self) -> list[int]:
        """Every size that its tile may have. A matrix product takes at least 16 rows."""
        axis = padded(self.key_dim if self.kernel == "prepare" else self.value_dim)
        return [1 << power for power in range(4 if self.is_prefill else 3, axis.bit_length())]


def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def family(device: Device) -> Family:
    """Ada counts as Ampere. The interpreter runs Hopper's tiles."""
    if device.is_amd:
        return "cdna" if device.wave_size == 64 else "rdna"
    generation = device.capability // 10 if device.is_gpu else 9
    return "ampere" if generation < 9 else "hopper" if generation == 9 else "blackwell"


def allowed_settings(use: Use, device: Device) -> list[Setting]:
    """Without those that Triton is known to miscompile.

    On Blackwell, loops of matrix products race with 4 or 8 warps. On AMD, deep pipelines give wrong values.
    """
    warps = (1, 2) if use.is_prefill and family(device) == "blackwell" else (1, 2, 4, 8)
    stages = (1,) if not use.is_prefill else (1, 2) if device.is_amd else (1, 2, 3, 4)
    return [Setting(tile, count, depth) for tile in use.tiles for count in warps for depth in stages]
