"""The pool of processes that every tool shares outlives its tasks, and leaves none of them running."""

import multiprocessing
import operator
import os
import signal
import threading
import time

import pytest
import torch

from flashdelta.tools.workers import WorkerError, Workers

CPU = torch.device("cpu")


@pytest.mark.slow
def test_a_group_shares_a_process_and_a_crash_stops_no_other_task():
    tasks = [(os.getpid,), (os.getpid,), (os.getpid,), (os._exit, 3), (os.getpid,)]
    with Workers(CPU, timeout=300, jobs=2) as workers:
        results = dict(workers.map(operator.call, tasks, groups="aabbb"))
        assert results[0] == results[1] == workers.call(os.getpid)
        assert len({results[0], results[2], results[4]}) == 3
        assert str(results[3]).endswith("status 3")
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_task_that_hangs_is_given_up_and_its_process_replaced():
    with Workers(CPU, timeout=300) as workers:
        first = workers.call(os.getpid)
        workers.timeout = 0.1
        with pytest.raises(WorkerError, match=r"no result after 0\.1 s"):
            workers.call(signal.pause)
        workers.timeout = 300
        assert workers.call(os.getpid) != first


def test_ctrl_c_ends_every_process_without_waiting_for_its_task(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    start = time.monotonic()
    threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt), Workers(CPU, timeout=300, jobs=2) as workers:
        list(workers.map(signal.pause, [()] * 3))
    assert time.monotonic() - start < 60
    assert not multiprocessing.active_children()


def test_a_process_that_cannot_start_fails_each_task(monkeypatch):
    def refuse(process):
        raise OSError("out of memory")

    monkeypatch.setattr(multiprocessing.get_context("spawn").Process, "start", refuse)
    with Workers(CPU, timeout=300, jobs=2) as workers:
        results = dict(workers.map(abs, [(1,)] * 3, groups="aab"))
    assert [str(results[index]) for index in range(3)] == ["no process could take the task: out of memory"] * 3
