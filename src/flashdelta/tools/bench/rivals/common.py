"""How a rival is imported, and how it declines a case."""

import importlib
import importlib.util
from typing import Any

from ..contenders import Unsupported
from ..workloads import Workload


def require(supported: bool, limit: str) -> None:
    if not supported:
        raise Unsupported(limit)


def require_usual_heads(workload: Workload) -> None:
    usual = (workload.key_dim, workload.value_dim, workload.dtype) == (128, 128, "bfloat16")
    require(usual, "it is run with bf16 heads of size 128 only")


def require_gdn_step(workload: Workload) -> None:
    require(workload.rule == "gdn" and not workload.neg_eigval, "it is run for GDN with beta up to 1 only")


def require_bare_step(workload: Workload) -> None:
    require(not workload.conv and not workload.norm, "it is run without convolution and norm only")


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def load_if_present(module: str, name: str) -> Any:
    """For what only some releases have. A module that is there and fails to import is still a failure."""
    require(is_installed(module) and hasattr(importlib.import_module(module), name), f"this release has no {name}")
    return load(module, name)
