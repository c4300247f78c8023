"""Moves sequences between slots, pools, devices and processes, with plain PyTorch operations."""

from .calls import copy_slots, export_slots, import_slots

__all__ = ["copy_slots", "export_slots", "import_slots"]
