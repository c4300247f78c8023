"""Which back end serves a call: a pure function of its shape and its device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import get_args

import torch

from ..backends.cuda import Sm80Backend, Sm90Backend
from ..backends.device import Device
from ..backends.interface import Backend, BackendError, Request
from ..backends.torch import TorchBackend
from ..backends.triton import TritonBackend
from ..spec.pool import FLOAT_DTYPES
from ..spec.problem import MAX_KEY_DIM, MAX_VALUE_DIM, Phase
from .controls import Controls, read_controls

# Fastest first.
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Sm90Backend(), Sm80Backend(), TritonBackend(), TorchBackend())
}


@dataclass(frozen=True, slots=True)
class Choice:
    """The back end that serves a call, why, and why each of the others that cannot serve it refuses."""

    backend: str
    reason: str
    refusals: Mapping[str, str]


def slowdown(choice: Choice, request: Request) -> str | None:
    """What to warn of, if an automatic choice leaves a card well short of its speed."""
    names = list(BACKENDS)
    for name in reversed(names[: names.index(choice.backend)]):
        was_wanted = name in choice.refusals and BACKENDS[name].is_automatic(request)
        if was_wanted and (warning := BACKENDS[name].slowdown(choice.refusals[name], request.device)):
            return warning
    return None


def select_backend(
    phase: Phase,
    *,
    device: Device | torch.device | str,
    dtype: torch.dtype = torch.bfloat16,
    key_dim: int = 128,
    value_dim: int = 128,
    backend: str = "auto",
) -> Choice:
    """Say which back end a call would use, and why. `dtype` is the activations'.

    Raises:
        BackendError: `backend`, or `FLASHDELTA_BACKEND`, forces one that cannot serve the call.
    """
    if phase not in get_args(Phase):
        raise ValueError(f"phase must be 'prefill', 'decode', 'verify' or 'commit', got {phase!r}")
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    for name, size, most in (("key_dim", key_dim, MAX_KEY_DIM), ("value_dim", value_dim, MAX_VALUE_DIM)):
        if not 1 <= size <= most:
            raise ValueError(f"{name} must be from 1 to {most}, got {size}")
    device = device if isinstance(device, Device) else Device.of(device)
    return choice_for(Request(phase, dtype, key_dim, value_dim, device), read_controls(backend))


def choice_for(request: Request, controls: Controls) -> Choice:
    forced, origin, phase, device = controls.backend, controls.origin, request.phase, request.device
    verdicts = {name: each.refusal(request) for name, each in BACKENDS.items()}
    refusals = {name: reason for name, reason in verdicts.items() if reason}

    if forced != "auto":
        if forced not in BACKENDS:
            raise ValueError(f"{origin} must be one of auto, {', '.join(BACKENDS)}; got {forced!r}")
        if forced in refusals:
            raise BackendError(f"{origin}={forced} cannot serve this {phase} call: {refusals[forced]}")
        return Choice(forced, f"forced by {origin}={forced}", refusals)
    usable = [name for name, each in BACKENDS.items() if name not in refusals and each.is_automatic(request)]
    return Choice(usable[0], f"the fastest back end for this {phase} call on {device.arch}", refusals)
