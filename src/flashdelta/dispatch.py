"""Which back end serves a call: a pure function of its shape and its device."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .call import MAX_KEY_DIM, MAX_PROVEN_HEAD_DIM, MAX_VALUE_DIM, Phase
from .device import Device
from .pool import FLOAT_DTYPES, Layout, check_layout

BACKEND_VARIABLE = "FLASHDELTA_BACKEND"
LARGEST_CLUSTER = 8  # blocks that Hopper can make work together


class BackendError(RuntimeError):
    """A forced back end cannot serve the call."""


@dataclass(frozen=True, slots=True)
class Choice:
    """The back end that serves a call, why, and why each of the others that cannot serve it refuses."""

    backend: str
    reason: str
    refusals: Mapping[str, str]


class _Request(NamedTuple):
    phase: Phase
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    group: int
    layout: Layout
    tree: bool
    device: Device
    backend: str  # the one that is forced, or "auto"


def _triton_refusal(request: _Request) -> str | None:
    device = request.device
    if not device.triton:
        return "Triton is not installed"
    if not device.is_gpu and not (device.interpreted and device.arch == "cpu"):
        return f"it needs a GPU (or TRITON_INTERPRET=1), and the device is {device.arch}"
    if device.arch.startswith("sm_") and int(device.arch[3:]) < 80:
        return f"it needs sm_80 or newer, and the device is {device.arch}"
    return device.triton_fault or _triton_size_refusal(request)


def _triton_size_refusal(request: _Request) -> str | None:
    if request.value_dim <= MAX_PROVEN_HEAD_DIM or request.backend == "triton" or not request.device.is_gpu:
        return None
    return (
        f"the Triton kernels have never run on a card with V > {MAX_PROVEN_HEAD_DIM}, and the call has "
        f'V = {request.value_dim}; backend="triton" forces them'
    )


def _sm90_refusal(request: _Request) -> str | None:
    device = request.device
    if device.arch != "sm_90":
        return f"it needs an H100 or H200 (sm_90), and the device is {device.arch}"
    if device.interpreted:
        return "it cannot run in Triton's interpreter"
    if request.phase == "prefill" and not device.triton:
        return "its prefill needs Triton, which is not installed"
    return _sm90_shape_refusal(request) or _nvrtc_fault(device)


def _nvrtc_fault(device: Device) -> str | None:
    return (device.nvrtc_fault or None) if device.nvrtc else "cuda-bindings is not installed"


def _sm90_shape_refusal(request: _Request) -> str | None:
    if request.key_dim != 128 or request.value_dim != 128:
        return f"it needs K = V = 128, and the call has K = {request.key_dim}, V = {request.value_dim}"
    if request.phase == "prefill":
        return "its prefill needs bf16 or fp16 activations" if request.dtype == torch.float32 else None
    if request.layout != "vk":
        return "its step needs states in the [V, K] layout"
    if request.group > LARGEST_CLUSTER:
        return f"its step needs at most {LARGEST_CLUSTER} value heads per key head"
    return "its step does not run draft trees" if request.tree else None


# Fastest first.
_REFUSALS: dict[str, Callable[[_Request], str | None]] = {
    "sm90": _sm90_refusal,
    "triton": _triton_refusal,
    "torch": lambda _: None,
}
BACKENDS = tuple(_REFUSALS)


def requested_backend(backend: str) -> str:
    """The argument if it names a back end, else the environment's choice, else `"auto"`."""
    return (os.environ.get(BACKEND_VARIABLE) or "auto") if backend == "auto" else backend


def slowdown(choice: Choice, device: Device) -> str | None:
    """What to warn of, if an automatic choice leaves a card well short of its speed."""
    if device.is_gpu and choice.backend == "torch":
        return f"flashdelta is using its slow torch back end on a GPU: {choice.refusals['triton']}"
    if (fault := _nvrtc_fault(device)) and choice.refusals.get("sm90") == fault:
        return f"flashdelta is using Triton in place of its faster CUDA kernels: {fault}"
    return None


def select_backend(
    phase: Phase,
    *,
    device: Device | torch.device | str,
    dtype: torch.dtype = torch.bfloat16,
    key_dim: int = 128,
    value_dim: int = 128,
    group: int = 1,
    layout: Layout = "vk",
    tree: bool = False,
    backend: str = "auto",
) -> Choice:
    """Say which back end a call would use, and why. `commit` goes where `verify` does.

    `dtype` is the activations', `group` the number of value heads per key head, `layout` the order of a state in
    memory, and `tree` whether a verify has `parents`.

    Raises:
        BackendError: `backend`, or `FLASHDELTA_BACKEND`, forces one that cannot serve the call.
    """
    if phase not in ("prefill", "decode", "verify"):
        raise ValueError(f"phase must be 'prefill', 'decode' or 'verify', got {phase!r}")
    check_layout(layout)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16 or float32, got {dtype}")
    for name, size, most in (("key_dim", key_dim, MAX_KEY_DIM), ("value_dim", value_dim, MAX_VALUE_DIM)):
        if not 1 <= size <= most:
            raise ValueError(f"{name} must be from 1 to {most}, got {size}")
    device = device if isinstance(device, Device) else Device.of(device)
    forced = requested_backend(backend)
    request = _Request(phase, dtype, key_dim, value_dim, group, layout, tree, device, forced)
    refusals = {name: reason for name, refusal in _REFUSALS.items() if (reason := refusal(request))}

    if forced != "auto":
        origin = BACKEND_VARIABLE if backend == "auto" else "backend"
        if forced not in BACKENDS:
            raise ValueError(f"{origin} must be one of auto, {', '.join(BACKENDS)}; got {forced!r}")
        if forced in refusals:
            raise BackendError(f"{origin}={forced} cannot serve this {phase} call: {refusals[forced]}")
        return Choice(forced, f"forced by {origin}={forced}", refusals)
    # The interpreter is a debugger, so only a forced call runs in it.
    usable = [name for name in BACKENDS if name not in refusals and (device.is_gpu or name == "torch")]
    return Choice(usable[0], f"the fastest back end for this {phase} call on {device.arch}", refusals)
