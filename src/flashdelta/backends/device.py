"""What dispatch and tile choice know about a device. Build one by hand to ask about a card you do not have."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from .toolchain import is_installed, probe_driver, probe_nvrtc, probe_triton


class Card(NamedTuple):
    """The card that stands for an architecture, with its maker's figures."""

    name: str
    multiprocessors: int
    shared_kib: int  # the most that one thread block may use
    wave_size: int
    is_new: bool = False  # some releases of Triton that we support cannot compile for it


CARDS = {
    "gfx90a": Card("MI210", 104, 64, 64),
    "gfx942": Card("MI300X", 304, 64, 64),
    "gfx950": Card("MI355X", 256, 160, 64),
    "gfx1100": Card("RX 7900 XTX", 48, 64, 32),  # ROCm counts RDNA's compute units in pairs
    "gfx1151": Card("Radeon 8060S", 20, 64, 32),
    "gfx1201": Card("RX 9070 XT", 32, 64, 32),
    "sm_80": Card("A100", 108, 163, 32),
    "sm_86": Card("RTX 3090", 82, 99, 32),
    "sm_89": Card("RTX 4090", 128, 99, 32),
    "sm_90": Card("H100", 132, 227, 32),
    "sm_100": Card("B200", 148, 227, 32),
    "sm_103": Card("B300", 148, 227, 32),
    "sm_107": Card("Rubin", 224, 227, 32, is_new=True),
    "sm_110": Card("Jetson Thor", 20, 227, 32, is_new=True),
    "sm_120": Card("RTX 5090", 170, 99, 32),
    "sm_121": Card("GB10", 48, 99, 32),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    """A device and the tools that can drive it.

    A size left out is that of the architecture's card in `CARDS`, or else one multiprocessor and 48 KiB.

    Attributes:
        arch: `"sm_90"`, `"gfx942"` and so on for a GPU; otherwise torch's device type, such as `"cpu"`.
        multiprocessors: SMs or compute units.
        shared_memory: The most bytes that one thread block may use.
        wave_size: The threads of a warp.
        triton: Triton is installed.
        nvrtc: cuda-bindings, which loads NVRTC, is installed.
        interpreted: Triton kernels run in Triton's interpreter (`TRITON_INTERPRET=1`).
        triton_fault: Why Triton, although installed, cannot compile for this card. Empty if it can.
        nvrtc_fault: Why NVRTC, although cuda-bindings is installed, cannot serve this card. Empty if it can.
    """

    arch: str
    multiprocessors: int = 0
    shared_memory: int = 0
    wave_size: int = 0
    triton: bool = True
    nvrtc: bool = True
    interpreted: bool = False
    triton_fault: str = ""
    nvrtc_fault: str = ""

    def __post_init__(self) -> None:
        least = Card("", 1, 48, 64 if self.arch.startswith("gfx9") else 32)
        card = CARDS.get(self.arch, least) if self.is_gpu else CARDS["sm_90"]  # the interpreter runs Hopper's programs
        object.__setattr__(self, "multiprocessors", self.multiprocessors or card.multiprocessors)
        object.__setattr__(self, "shared_memory", self.shared_memory or card.shared_kib * 1024)
        object.__setattr__(self, "wave_size", self.wave_size or card.wave_size)

    @property
    def is_gpu(self) -> bool:
        return self.arch.startswith(("sm_", "gfx"))

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        """That of an NVIDIA card, such as 90, and otherwise 0."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @classmethod
    def named(cls, arch: str) -> Self:
        """Describe one of `CARDS`."""
        if arch not in CARDS:
            raise ValueError(f"arch must be one of {', '.join(CARDS)}; got {arch!r}")
        return cls(arch=arch)

    @classmethod
    def of(cls, device: torch.device | str) -> Self:
        """Describe a device of this machine."""
        device = torch.device(device)
        tools: dict[str, Any] = {
            "triton": is_installed("triton"),
            "nvrtc": is_installed("cuda.bindings"),
            "interpreted": os.environ.get("TRITON_INTERPRET") == "1",
        }
        if device.type != "cuda":
            return cls(arch=device.type, **tools)
        card = torch.cuda.get_device_properties(device)
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
        if not torch.version.hip and card.major >= 8 and tools["nvrtc"]:
            tools["nvrtc_fault"] = probe_nvrtc(arch) or probe_driver()
        if (arch not in CARDS or CARDS[arch].is_new) and tools["triton"] and not tools["interpreted"]:
            tools["triton_fault"] = probe_triton(arch, card.warp_size)
        return cls(
            arch=arch,
            multiprocessors=card.multi_processor_count,
            shared_memory=getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block),
            wave_size=card.warp_size,
            **tools,
        )
