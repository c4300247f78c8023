"""Calls never wait for the card, and a captured call serves new lengths and slots."""

import contextlib
import math

import pytest
import torch
from cases import RULES, fork, token_inputs
from harness import Backend, Kernel, assert_same_bits

pytestmark = pytest.mark.gpu

ROUTING = ("cu_seqlens", "slots", "write_slots", "has_state")


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(kernel, case):
    """The graph of a call, and the result that its replays fill."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        kernel.call(fork(case))
    with torch.cuda.graph(graph, stream=stream):
        result = kernel.call(case)
    return graph, result


def check_replays(kernel, rule, shape, captured, *replayed):
    """Each routing is a tuple of the `ROUTING` arguments."""

    def case_for(routing, seed):
        case = kernel.case(rule, shape=shape, pool_slots=6, seed=seed, **dict(zip(ROUTING, routing, strict=True)))
        case["g"].mul_(0.1)
        return case

    static = case_for(captured, seed=0)
    graph, result = capture(kernel, static)
    for seed, routing in enumerate(replayed, start=1):
        case = case_for(routing, seed)
        for name in (*token_inputs(case), *(case.keys() & ROUTING)):
            static[name].copy_(case[name])
        static["state"].tensor.copy_(case["state"].tensor)
        result.out.fill_(math.nan)
        graph.replay()
        assert_same_bits(result, kernel.check(case))


def check_packed_replays(kernel, rule):
    check_replays(
        kernel,
        rule,
        (256,),
        ([0, 100, 256, 256], [0, 1, -1], [0, 1, -1], [True] * 3),
        ([0, 1, 65, 200], [4, 2, 0], [4, 5, -1], [True, False, True]),
        ([0, 0, 0, 256], [-1, 3, 1], [2, 3, 1], [True] * 3),
    )


@pytest.mark.parametrize("rule", RULES)
def test_a_packed_graph_replays_with_new_lengths_and_slots(kernel, rule):
    check_packed_replays(kernel, rule)


@pytest.mark.parametrize("rule", RULES)
def test_a_decode_graph_replays_with_new_slots(decode, rule):
    routings = [(None, slots, None, None) for slots in ([0, 1, 2, 3], [5, -1, 0, -1], [-1] * 4)]
    check_replays(decode, rule, (4,), *routings)


@pytest.mark.parametrize("rule", RULES)
def test_a_graph_splits_whichever_rows_are_long_on_replay(prefill, rule):
    lengths = [0, 10, 20, 30], [0, 2400, 2400, 2400], [0, 1100, 1105, 2300], [0, 7, 70, 70]
    check_replays(prefill, rule, (2400,), *[(cu_seqlens, [2, 0, 5], None, None) for cu_seqlens in lengths])


def test_the_torch_back_end_is_capturable(phase):
    check_packed_replays(Kernel(Backend("torch", "cuda"), phase), "kda")


@pytest.mark.parametrize(
    "geometry",
    [
        {"lengths": [70, 0, 9], "write_slots": [3, -1, 0], "has_state": [True, True, False]},
        {"lengths": [2050]},
        {"shape": (3, 7), "state": None},
    ],
    ids=["packed", "long", "batched"],
)
def test_neither_the_first_call_nor_the_next_syncs(kernel, geometry):
    case = kernel.case("kda", **geometry)
    with syncs_forbidden():
        results = [kernel.call(case) for _ in range(2)]
    assert all(result.out.isfinite().all() for result in results)


def test_a_call_runs_on_the_current_stream(kernel):
    case = kernel.case(lengths=[70, 9])
    expected = kernel.run(fork(case))
    values, stream = case["v"], torch.cuda.Stream()
    case["v"] = torch.full_like(values, math.nan)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would overtake the copy
        case["v"].copy_(values)
        result = kernel.call(case)
    stream.synchronize()
    assert_same_bits(result, expected)
