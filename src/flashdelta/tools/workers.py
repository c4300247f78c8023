"""Processes that can be replaced: a compiler may abort, and after one illegal access every later CUDA call fails."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

import torch

_T = TypeVar("_T")
_MOST_JOBS = 16  # each holds a copy of torch
_COMPILE_SECONDS = 900
_EXIT_SECONDS = 10


class WorkerError(Exception):
    """A task's process crashed, hung or could not start."""


class Workers:
    """Runs tasks in up to `jobs` child processes, and replaces one that dies, hangs or spoils its device.

    `timeout` is in seconds for one task, and `setup` runs first in each process. Leaving the `with` ends them all.
    """

    def __init__(
        self, device: torch.device, timeout: float, jobs: int = 1, setup: Callable[[], None] | None = None
    ) -> None:
        self._device, self.timeout, self._jobs, self._setup = device, timeout, jobs, setup
        self._children: dict[int, tuple[BaseProcess, Connection]] = {}  # by job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for job in list(self._children):
            self._stop(job)

    @property
    def is_running(self) -> bool:
        return bool(self._children)

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        ((_, result),) = self.map(function, [arguments])
        if isinstance(result, WorkerError):
            raise result
        return result

    def map(
        self, function: Callable[..., _T], tasks: Sequence[Sequence[Any]], groups: Sequence[object] | None = None
    ) -> Iterator[tuple[int, _T | WorkerError]]:
        """Each task's index, and its result or its error, as it ends. Neighbours of one group share a process."""
        runs = itertools.groupby(range(len(tasks)), None if groups is None else groups.__getitem__)
        waiting = collections.deque(list(indices) for _, indices in runs)
        queues: list[list[int]] = [[] for _ in range(self._jobs)]  # the first of each is running
        deadlines: dict[int, float] = {}
        try:
            while waiting or any(queues):
                for job, queue in enumerate(queues):
                    if waiting and not queue:
                        queue += waiting.popleft()
                    if queue and job not in deadlines:
                        try:
                            self._send(job, function, tasks[queue[0]])
                            deadlines[job] = time.monotonic() + self.timeout
                        except OSError as error:
                            self._stop(job)
                            yield queue.pop(0), WorkerError(f"no process could take the task: {error}")
                    elif not queue and job > 0:  # a later task may need its memory; the first stays for `call`
                        self._stop(job)
                for job in self._ended(deadlines):
                    result = self._receive(job)
                    del deadlines[job]
                    yield queues[job].pop(0), result
        finally:
            for job in deadlines:
                self._stop(job)

    def _send(self, job: int, *task: object) -> None:
        if job not in self._children:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._device, self._setup))
            with theirs:
                process.start()
            self._children[job] = process, ours
        with contextlib.suppress(ConnectionError):  # it has died, and `_receive` says how
            self._children[job][1].send(task)

    def _ended(self, deadlines: dict[int, float]) -> list[int]:
        """Wait for the jobs that have answered, died or run out of time."""
        if not deadlines:
            return []
        ready = wait([self._children[job][1] for job in deadlines], min(deadlines.values()) - time.monotonic())
        return [job for job, end in deadlines.items() if self._children[job][1] in ready or end <= time.monotonic()]

    def _receive(self, job: int) -> Any:
        (process, connection), is_usable = self._children[job], False
        try:
            if not connection.poll():
                return WorkerError(f"no result after {self.timeout:g} s")
            result, is_usable = connection.recv()
            return result
        except (EOFError, OSError):
            process.join(_EXIT_SECONDS)
            return WorkerError(f"the measuring process ended with status {process.exitcode}")
        finally:
            if not is_usable:
                self._stop(job)

    def _stop(self, job: int) -> None:
        if job in self._children:
            process, connection = self._children[job]
            process.kill()
            process.join()
            connection.close()
            del self._children[job]


def compilers(jobs: int = 1) -> Workers:
    """Processes that compile, even where this one interprets. Triton chooses between the two on import."""
    return Workers(torch.device("cpu"), _COMPILE_SECONDS, jobs, _set_up_compiler)


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_JOBS)


def _set_up_compiler() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a compiler prints must not spoil a report
    torch.set_num_threads(1)


def _serve(connection: Connection, device: torch.device, setup: Callable[[], None] | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if setup is not None:
        setup()
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            result = function(*arguments)
            connection.send((result, _tidy(device)))


def _tidy(device: torch.device) -> bool:
    """Hand back the last task's memory, and say whether the device still works."""
    try:
        torch.ones(1, device=device).item()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
