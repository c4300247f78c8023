"""Inference kernels for the gated delta rule: GDN, KDA and GDN-2 over one state pool."""

from .api import Result, commit, decode, prefill, verify
from .device import Device
from .dispatch import BackendError, Choice, select_backend
from .faults import Fault, FaultError, raise_faults
from .fusions import Fusions, GatedNorm, ShortConv
from .gates import Gates
from .journal import Journal
from .layer import GatedDeltaLayer
from .moving import copy_slots, export_slots, import_slots
from .pool import StatePool
from .reference import reference
from .rehearsal import warmup, workspace_size
from .snapshots import Checkpoints, Snapshots

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Checkpoints",
    "Choice",
    "Device",
    "Fault",
    "FaultError",
    "Fusions",
    "GatedDeltaLayer",
    "GatedNorm",
    "Gates",
    "Journal",
    "Result",
    "ShortConv",
    "Snapshots",
    "StatePool",
    "commit",
    "copy_slots",
    "decode",
    "export_slots",
    "import_slots",
    "prefill",
    "raise_faults",
    "reference",
    "select_backend",
    "verify",
    "warmup",
    "workspace_size",
]
