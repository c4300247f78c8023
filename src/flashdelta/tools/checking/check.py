"""One named check, and what came of running it."""

import os
import time
import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from ...backends.interface import BackendError
from ...runtime.controls import CHECK_VARIABLE
from .compare import Error, Mismatch
from .kernel import Backend, HostedKernel, Kernel


class NotApplicable(Exception):
    """The check cannot run on this device, through no fault of the kernels."""


class Outcome(NamedTuple):
    status: Literal["ok", "FAILED", "skipped"]
    error: Error | None = None  # the one that came nearest to its limit, or that passed it
    detail: str = ""
    seconds: float = 0.0


class Check(NamedTuple):
    """Checks of one `group` share their kernels, so one process runs them all. `body` raises if the check fails."""

    name: str
    group: str
    backend: Backend
    body: Callable[[Kernel], None]

    def run(self) -> Outcome:
        torch.set_num_threads(1)  # other processes have the other cores
        os.environ.pop(CHECK_VARIABLE, None)  # it would keep hostile indices from the kernels
        kernel, start = HostedKernel(self.backend, "prefill"), time.perf_counter()
        try:
            self.body(kernel)
            outcome = Outcome("ok", max(kernel.errors, key=lambda error: error.value / error.limit, default=None))
        except (BackendError, NotApplicable) as refusal:
            outcome = Outcome("skipped", detail=str(refusal))
        except Mismatch as mismatch:
            outcome = Outcome("FAILED", mismatch.error, "\n".join([str(mismatch), *getattr(mismatch, "__notes__", ())]))
        except Exception:  # a compiler, a launch or the driver; the report needs all of it
            outcome = Outcome("FAILED", detail=traceback.format_exc().rstrip())
        return outcome._replace(seconds=time.perf_counter() - start)
