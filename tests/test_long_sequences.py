"""Long rows with few heads, which the GPU back ends split across the card and the torch back end cuts into windows."""

import math

import pytest
from cases import RULES, fork, token_inputs
from harness import assert_same_bits, same_bits

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("rule", RULES)
def test_heads_of_every_speed(prefill, rule):
    # Weak writes keep the initial state alive to the end, so a split that forgets old tokens cannot pass.
    case = prefill.case(rule, lengths=[2111], heads=(2, 4))
    case["beta"].mul_(0.05)
    for head, speed in enumerate([0, 0.01, 1, 100]):
        case["g"][:, head] *= speed
    prefill.check(case)


@pytest.mark.parametrize("rule", RULES)
def test_strong_writes_without_decay(prefill, rule):
    case = prefill.case(rule, shape=(2, 1024), heads=(1, 1), state=None)
    case["g"].zero_()
    prefill.check(case)


@pytest.mark.parametrize("rule", RULES)
def test_a_state_that_is_never_written_only_decays(prefill, rule):
    case = prefill.case(rule, lengths=[2048], heads=(1, 1))
    case["g"].mul_(0.01)
    for name in {"beta", "w"} & case.keys():
        case[name].zero_()
    prefill.check(case)


@pytest.mark.parametrize("rule", ["kda", "gdn2"])
def test_one_slow_channel_among_fast_ones(prefill, rule):
    case = prefill.case(rule, lengths=[2048], heads=(1, 1))
    case["g"].fill_(-5)[..., 17] = 0
    case["beta"].mul_(0.02)
    case["state"].tensor.mul_(20)
    prefill.check(case)


@pytest.mark.parametrize("rule", RULES)
def test_resets_inside_a_row_that_otherwise_never_decays(prefill, rule):
    case = prefill.case(rule, lengths=[2048], heads=(1, 1))
    case["beta"].mul_(0.05)
    case["g"].zero_()[[511, 1024]] = -math.inf
    prefill.check(case)


@pytest.mark.parametrize("rule", RULES)
def test_long_short_empty_and_null_rows_together(prefill, rule):
    case = prefill.case(
        rule,
        shape=(5900,),
        lengths=[3, 1500, 0, 1100, 70, 1000, 1, 1025, 1100],
        pool_slots=10,
        slots=[0, 1, 2, -1, 3, 4, 5, 6, 7],
        write_slots=[0, 1, 2, 9, 3, 8, 5, 6, -1],
        has_state=[True] * 7 + [False, True],
    )
    case["g"].mul_(0.02)
    case["beta"].mul_(0.1)
    case["state"].tensor[6] = math.nan
    prefill.check(case)


def test_bad_offsets_among_long_rows(prefill):
    case = prefill.case(shape=(2600,), cu_seqlens=[0, 1300, 0, 1300, 9000, 1400, 2500], heads=(1, 1))
    case["g"].mul_(0.02)
    prefill.check(case)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_split_rows_are_repeatable_and_isolated(prefill, rule):
    case = prefill.case(rule, lengths=[4100, 3000])
    case["g"].mul_(0.02)
    clean = prefill.run(fork(case))
    for _ in range(10):
        assert_same_bits(prefill.run(fork(case)), clean)
    for tensor in token_inputs(case).values():
        tensor[:4100] = math.nan
    out, state = prefill.run(case)
    assert same_bits(out[4100:], clean.out[4100:])
    assert same_bits(state[1], clean.state[1])
