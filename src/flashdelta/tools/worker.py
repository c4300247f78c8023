"""Processes that can be replaced: after one illegal access, every later CUDA call of a process fails."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

import torch

_T = TypeVar("_T")
_MOST_JOBS = 16  # each holds a copy of torch


class WorkerError(Exception):
    """The worker's process crashed or hung."""


class Worker:
    """Runs functions in a child process, and starts another after one has died or spoiled its device."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device, self.timeout = device, timeout
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        process, connection = self._child = self._child or _start(self._device)
        is_usable = False
        try:
            connection.send((function, arguments))
            if not connection.poll(self.timeout):
                raise WorkerError(f"no result after {self.timeout:g} s")
            result, is_usable = connection.recv()
            return result
        except (EOFError, ConnectionError):
            process.join()
            raise WorkerError(f"the measuring process ended with status {process.exitcode}") from None
        finally:
            if not is_usable:
                self.close()

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def interrupt(self) -> None:
        """From another thread: make the call in progress fail now."""
        if (child := self._child) is not None:
            child[0].kill()

    def close(self) -> None:
        if self._child is not None:
            process, connection = self._child
            self._child = None
            connection.close()
            process.kill()
            process.join()


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS)


def _start(device: torch.device) -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, device))
    process.start()
    theirs.close()
    return process, ours


def _serve(connection: Connection, device: torch.device) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            result = function(*arguments)
            connection.send((result, _tidy(device)))


def _tidy(device: torch.device) -> bool:
    """Hand back the last case's memory, and say whether the device still works."""
    try:
        torch.ones(1, device=device).item()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
