"""Inference kernels for the gated delta rule: GDN, KDA and GDN-2 over one state pool."""

from .api import Result, decode, prefill
from .device import Device
from .dispatch import BackendError, Choice, select_backend
from .gates import Gates
from .pool import StatePool
from .reference import reference

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Choice",
    "Device",
    "Gates",
    "Result",
    "StatePool",
    "decode",
    "prefill",
    "reference",
    "select_backend",
]
