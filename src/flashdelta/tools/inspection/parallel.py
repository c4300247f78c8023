"""Processes to compile in. Triton picks its interpreter on import, and its compilers may print or abort."""

import os
import queue
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from ..worker import Worker, WorkerError

_T = TypeVar("_T")
_TIMEOUT = 900  # seconds for one task


class Compiler(Worker):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), _TIMEOUT)

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """The function's module must not import Triton as it loads."""
        return super().call(_isolated, function, arguments)


def in_parallel(function: Callable[..., _T], tasks: Sequence[Sequence[Any]], jobs: int) -> Iterator[_T | WorkerError]:
    """In the order of the tasks. One that ends its process yields the error, and the others go on."""
    idle: queue.SimpleQueue[Compiler] = queue.SimpleQueue()
    for _ in range(jobs):
        idle.put(Compiler())

    def run(task: Sequence[Any]) -> _T | WorkerError:
        compiler = idle.get()
        try:
            return compiler.call(function, *task)
        except WorkerError as error:
            return error
        finally:
            idle.put(compiler)

    threads = ThreadPoolExecutor(jobs)
    try:
        yield from threads.map(run, tasks)
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().close()


def _isolated(function: Callable[..., _T], arguments: Sequence[Any]) -> _T:
    os.environ.pop("TRITON_INTERPRET", None)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    torch.set_num_threads(1)
    return function(*arguments)
