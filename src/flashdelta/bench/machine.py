"""What a run records about where it ran."""

import contextlib
import importlib.metadata
import platform

import torch

from .. import __version__
from .timer import time_alone

_DISTRIBUTIONS = (
    "triton",
    "cuda-bindings",
    "transformers",
    "fla-core",
    "flashinfer-python",
    "nvidia-cudnn-frontend",
    "vllm",
)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    """The versions of flashdelta, of what it runs on, and of the rivals that are installed."""
    found = {"flashdelta": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written per microsecond, by an elementwise kernel over buffers far beyond any cache."""
    size = min(2**31, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else 2**27
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_alone(lambda: torch.neg(source, out=target), device).us
