"""What a run records about where it ran."""

import contextlib
import importlib.metadata
import platform

import torch

from .. import __version__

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
