"""Runs checks side by side, each in a process that is replaced if the check crashes it or hangs."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ..worker import Worker, WorkerError
from .check import Check, Outcome


def run_checks(
    checks: Sequence[Check], device: torch.device, *, jobs: int, timeout: float
) -> Generator[tuple[int, Outcome], None, None]:
    """Yields each check's index and outcome as it ends. Closing the iterator ends the processes."""
    groups: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for _, indices in itertools.groupby(range(len(checks)), key=lambda index: checks[index].group):
        groups.put(list(indices))
    outcomes: queue.SimpleQueue[tuple[int, Outcome]] = queue.SimpleQueue()
    workers, stopped = [Worker(device, timeout) for _ in range(min(jobs, groups.qsize()))], threading.Event()

    def serve(worker: Worker) -> None:
        with contextlib.closing(worker), contextlib.suppress(queue.Empty):
            while True:
                for index in groups.get_nowait():
                    if stopped.is_set():
                        return
                    outcomes.put((index, _outcome(worker, checks[index])))

    with ThreadPoolExecutor(max(1, len(workers))) as threads:
        for worker in workers:
            threads.submit(serve, worker)
        try:
            for _ in checks:
                yield outcomes.get()
        finally:
            stopped.set()
            for worker in workers:
                worker.interrupt()


def _outcome(worker: Worker, check: Check) -> Outcome:
    try:
        return worker.call(Check.run, check)
    except WorkerError as error:
        return Outcome("FAILED", detail=str(error))
    except Exception as error:  # no process could be started; the report must still come
        return Outcome("FAILED", detail=repr(error))
