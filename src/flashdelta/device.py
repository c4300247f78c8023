"""What dispatch and tile choice know about a device. Build one by hand to ask about a card you do not have."""

import functools
import importlib.util
import os
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    """A device and the tools that can drive it.

    Attributes:
        arch: `"sm_90"`, `"gfx942"` and so on for a GPU; otherwise torch's device type, such as `"cpu"`.
        multiprocessors: SMs or compute units.
        shared_memory: The most bytes that one thread block may use.
        triton: Triton is installed.
        nvrtc: NVRTC and cuda-bindings are installed.
        interpreted: Triton kernels run in Triton's interpreter (`TRITON_INTERPRET=1`).
    """

    arch: str
    multiprocessors: int = 132
    shared_memory: int = 227 * 1024
    triton: bool = True
    nvrtc: bool = True
    interpreted: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.arch.startswith(("sm_", "gfx"))

    @property
    def has_ample_shared_memory(self) -> bool:
        return self.shared_memory >= 200 * 1024

    @classmethod
    def of(cls, device: torch.device | str) -> Self:
        """Describe a device of this machine."""
        device = torch.device(device)
        tools = {
            "triton": _installed("triton"),
            "nvrtc": _installed("cuda.bindings"),
            "interpreted": os.environ.get("TRITON_INTERPRET") == "1",
        }
        if device.type != "cuda":
            return cls(arch=device.type, **tools)
        card = torch.cuda.get_device_properties(device)
        return cls(
            arch=card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}",
            multiprocessors=card.multi_processor_count,
            shared_memory=getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block),
            **tools,
        )


@functools.cache
def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False
