"""A call's `backend` and `check`, after the environment has had its say."""

import os
from typing import NamedTuple

from ..support.environment import read_switch

BACKEND_VARIABLE = "FLASHDELTA_BACKEND"
CHECK_VARIABLE = "FLASHDELTA_CHECK"


class Controls(NamedTuple):
    backend: str  # "auto", or the one that is forced
    origin: str  # the argument or the variable that gave it
    check: bool


def read_controls(backend: str = "auto", check: bool = False) -> Controls:
    check = check or bool(read_switch(CHECK_VARIABLE))
    if backend != "auto":
        return Controls(backend, "backend", check)
    return Controls(os.environ.get(BACKEND_VARIABLE) or "auto", BACKEND_VARIABLE, check)
