"""Keeps compilers from changing how the process takes signals.

NVRTC leaves `SA_RESTART` set, so a server that waits on a queue never runs its handler for SIGTERM. Triton's LLVM
installs handlers of its own. Python's `signal` sees neither change, and works only on the main thread.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator

_SIGNALS = range(1, 32) if os.name == "posix" else ()
_guarding = threading.RLock()  # or one thread would save what another's compiler has changed


class _Action(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@contextlib.contextmanager
def keeping_signal_actions() -> Iterator[None]:
    with _guarding:
        saved = [(number, _action(number), signal.getsignal(number)) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, before, python_handler in saved:
                after = _action(number)
                has_changed = (after.handler, after.flags) != (before.handler, before.flags)
                # A handler that the main thread has set in the meantime stays.
                if has_changed and signal.getsignal(number) is python_handler:
                    ctypes.pythonapi.sigaction(number, ctypes.byref(before), None)


def _action(number: int) -> _Action:
    action = _Action()
    ctypes.pythonapi.sigaction(number, None, ctypes.byref(action))
    return action
