"""What the runtime asks of a back end."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import torch

from ..spec.operands import Operands
from ..spec.problem import Phase, Problem, Sizer
from .device import Device

BUILDING = threading.RLock()  # racing first calls would each compile, and Triton loads a kernel in unguarded steps


class BackendError(RuntimeError):
    """A forced back end cannot serve the call."""


class Request(NamedTuple):
    """All that dispatch knows about a call. See `select_backend`."""

    phase: Phase
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    device: Device


class Backend(ABC):
    """The module that defines one must import without a GPU, Triton or NVRTC."""

    name: ClassVar[str]
    has_kernels: ClassVar[bool]  # without a GPU these run in a debugger, so only a forced call gets them

    @abstractmethod
    def refusal(self, request: Request) -> str | None:
        """Why it cannot serve such a call, if it cannot."""

    def is_automatic(self, request: Request) -> bool:
        """Whether `auto` may pick it for a call that it can serve."""
        return request.device.is_gpu or not self.has_kernels

    def slowdown(self, refusal: str, device: Device) -> str | None:
        """What to warn of when this refusal leaves a call to a slower back end."""
        return None

    @abstractmethod
    def build(self, x: Operands, problem: Problem, device: Device) -> Sizer:
        """Prepare to run this call, and every later one that differs only in its counts of rows and tokens."""

    def sizes_to_warm(self, problem: Problem, device: Device) -> Iterable[Problem]:
        """This call at some counts of rows and tokens, which between them need all that it can compile."""
        return ()

    def workspace_size(self, x: Operands, problem: Problem, device: Device, *, max_tokens: int, max_rows: int) -> int:
        """The most bytes of workspace that a call of this kind can need."""
        return 0
