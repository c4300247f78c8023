"""Calls from several threads at once, each on its own stream, and on a device that is not the current one."""

import contextlib
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import LAYER, fork, take_tokens
from harness import assert_same_bits, assert_same_buffers, same_bits

from flashdelta.runtime import plans

THREADS = 4
STEPS = 5
pytestmark = [pytest.mark.heavy, pytest.mark.also_verify]  # Triton's interpreter keeps its state in globals


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def race(kernel, work, items):
    """Run `work` on each item in a new thread with a stream of its own, all starting together."""
    barrier = threading.Barrier(len(items))
    streams = [torch.cuda.Stream() if kernel.on_card else None for _ in items]

    def start(item, stream):
        with torch.cuda.stream(stream) if kernel.on_card else contextlib.nullcontext():
            barrier.wait(timeout=60)
            return work(item)

    if kernel.on_card:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(items)) as threads:
        results = list(threads.map(start, items, streams))
    if kernel.on_card:
        torch.cuda.synchronize()
    return results


def test_racing_first_calls_build_one_plan_and_keep_their_own_results(kernel, monkeypatch):
    builds, build = [], plans._build
    monkeypatch.setattr(plans, "_build", lambda *call: builds.append(call[1]) or build(*call))
    cases = [kernel.case(lengths=[20, 3], seed=seed, **LAYER) for seed in range(THREADS)]
    twins = [fork(case) for case in cases]

    def steps(case):
        return torch.stack([kernel.call(case).out for _ in range(STEPS)])

    outs = race(kernel, steps, cases)
    assert len(builds) == 1
    for out, case, twin in zip(outs, cases, twins, strict=True):
        assert same_bits(out, steps(twin))
        assert_same_buffers(case, twin)


def test_threads_share_a_pool_while_plans_are_evicted(kernel, monkeypatch):
    monkeypatch.setattr(plans, "_kind", plans._kind.__wrapped__)
    case = kernel.case(shape=(THREADS, 8), **LAYER)
    twin = fork(case)

    def rows(case):
        parts = (take_tokens(case, slice(n, n + 1), slice(2 + n)) for n in range(THREADS))
        return [part | {"slots": case["slots"][n : n + 1].clone()} for n, part in enumerate(parts)]

    def steps(row):
        return torch.stack([kernel.call(row).out for _ in range(STEPS)])

    for out, row in zip(race(kernel, steps, rows(case)), rows(twin), strict=True):
        assert same_bits(out, steps(row))
    assert_same_buffers(case, twin)


@pytest.mark.gpu
def test_a_call_may_be_the_first_use_of_the_card_in_its_thread(kernel):
    case = kernel.case(lengths=[20, 3], **LAYER)
    case, kernel = kernel.complete(case), kernel.switch(kernel.phase)  # the thread must run nothing but the call
    expected, twin = kernel.call(fork(case)), fork(case)
    with ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(kernel.call, twin).result(), expected)


@pytest.mark.gpu
def test_each_thread_launches_on_its_current_stream(kernel):
    cases = [kernel.case(lengths=[20, 3], seed=seed) for seed in range(THREADS)]
    expected = [kernel.call(fork(case)) for case in cases]
    late = [(case | {"v": torch.full_like(case["v"], math.nan)}, case["v"]) for case in cases]

    def call(item):
        case, values = item
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the copy
        case["v"].copy_(values)
        return kernel.call(case)

    for result, wanted in zip(race(kernel, call, late), expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_the_device_of_its_tensors_and_leaves_the_current_one(kernel):
    with torch.cuda.device(1):
        case = kernel.case(lengths=[20, 3], **LAYER)
    with torch.cuda.device(0):
        assert kernel.check(case).out.device.index == 1
        assert torch.cuda.current_device() == 0
