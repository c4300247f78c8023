"""Long rows with few heads, which the GPU back ends split across the card and the torch back end cuts into windows."""

import math
import random

import pytest
import torch
from cases import LAYER, RULES, fork, token_inputs, with_checkpoints
from harness import HALF_TOLERANCE, REPEATED_KEY_TOLERANCE, assert_close, assert_same_bits, same_bits

import flashdelta as fd
from flashdelta.backends.cuda import prefill as cuda_prefill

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


@pytest.mark.parametrize("state", ["pool", "tensor", None])
@pytest.mark.parametrize("rule", ["kda", "gdn2"])
def test_heads_that_all_forget_within_a_warm_up(prefill, rule, state):
    # Slow enough that a part which skipped its warm-up would start out wrong.
    case = prefill.case(rule, lengths=[2111, 1500], state=state)
    case["g"].sub_(0.9)
    prefill.check(case)


@pytest.mark.emulated
@pytest.mark.parametrize("rule", ["kda", "gdn2"])
def test_heads_that_forget_beside_heads_that_remember_in_place(prefill, rule):
    # The third head forgets at the start of the row only.
    case = prefill.case(rule, lengths=[1100], heads=(1, 3))
    case["beta"].mul_(0.05)
    case["g"].mul_(0.02)
    case["g"][:, 0] -= 0.5
    case["g"][:100, 2] -= 0.5
    prefill.check(case)


@pytest.mark.emulated
@pytest.mark.parametrize("rule", ["kda", "gdn2"])
def test_a_state_that_dodges_every_decay_is_not_forgotten(prefill, rule):
    # Each token reflects the state from one pair of channels to the other, and wipes all but the pair that holds it.
    # So every channel's decays sum to minus hundreds, and yet nothing is lost. Each value is exact in bf16.
    case = prefill.case(rule, lengths=[1100], heads=(1, 1))
    case["k"].zero_()[..., :4] = case["k"].new_tensor([1, 1, -1, -1])
    case["v"].zero_()
    case["beta"].fill_(2)
    case["g"].fill_(-30)
    case["g"][0::2, :, 0:2], case["g"][1::2, :, 2:4] = 0, 0
    states = case["state"].tensor
    states.zero_()[..., :2] = torch.arange(states.size(2), device=states.device)[:, None] % 7 - 3
    before = states.clone()
    prefill.check(case, tolerance=prefill.tolerance(case, half=REPEATED_KEY_TOLERANCE))
    assert states[1].norm() > 0.9 * before[1].norm()


@pytest.mark.parametrize("rule", RULES)
def test_a_whole_layer_over_long_rows(prefill, rule):
    prefill.check(prefill.case(rule, lengths=[2111, 2, 1100], **LAYER))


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
    for name, tensor in token_inputs(case).items():
        if name != "g":
            tensor[:4100] = math.nan
    out, state = prefill.run(fork(case))
    assert same_bits(out[4100:], clean.out[4100:])
    assert same_bits(state[1], clean.state[1])
    # The first row's gates decide how much of the card it takes, and so where the second is cut.
    case["g"][:4100] = math.nan
    out, state = prefill.run(case)
    assert_close(out[4100:], clean.out[4100:], HALF_TOLERANCE)
    assert_close(state[1], clean.state[1], HALF_TOLERANCE)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("calm", [slice(0, 700), slice(600, 1300)], ids=["from_the_start", "midway"])
def test_a_head_that_forgets_fast_may_stop_for_a_while(prefill, rule, calm):
    case = prefill.case(rule, lengths=[1800], heads=(1, 1))
    case["g"].sub_(3)[calm] = 0
    case["beta"][calm] *= 0.02
    prefill.check(case)


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_a_split_layer_keeps_its_histories_and_checkpoints(prefill, rule):
    case = prefill.case(rule, shape=(1500,), cu_seqlens=[3, 5, 1400], heads=(1, 2), pool_slots=9, **LAYER)
    case["g"][:, 1] += 9
    prefill.check(with_checkpoints(case, [[3, 4, 5], [6, 7, 8]], positions=[[16, 0, 0], [1392, 16, 656]]))


def plan_for(multiprocessors, monkeypatch):
    card, add_prefill = fd.Device(arch="sm_90", multiprocessors=multiprocessors), cuda_prefill.add_prefill
    monkeypatch.setattr(cuda_prefill, "add_prefill", lambda program, views, _: add_prefill(program, views, card))


@pytest.mark.emulated
@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("multiprocessors", [12, 15])
def test_the_same_ctas_chain_several_heads_in_turn(prefill, multiprocessors, monkeypatch):
    plan_for(multiprocessors, monkeypatch)  # each head then has an odd number of links, or an even one
    case = prefill.case(lengths=[1800], heads=(1, 3))
    case["beta"].mul_(0.05)
    case["g"].fill_(-1e-4)
    prefill.check(case)


@pytest.mark.emulated
@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("seed", range(8))
def test_random_mixes_of_lengths_and_speeds_are_split_soundly(prefill, seed, monkeypatch):
    # On a small card, these memories put exact cuts, warmed ones and pairs side by side.
    draw = random.Random(seed)
    plan_for(draw.randrange(12, 24), monkeypatch)
    lengths = [draw.randrange(1500, 2200), *(draw.randrange(1, 200) for _ in range(seed % 3))]
    case = prefill.case(lengths=lengths, heads=(1, 4), pool_slots=9, **({"conv": 4} if seed % 2 else {}))
    case["beta"].mul_(0.1)
    for head, memory in enumerate([3000, 15, *(draw.uniform(8, 25) for _ in range(2))]):
        case["g"][:, head] = -1 / memory
    slots, positions = [[6 + row] for row in range(len(lengths))], [[draw.randint(1, n)] for n in lengths]
    prefill.check(with_checkpoints(case, slots, positions=positions))
