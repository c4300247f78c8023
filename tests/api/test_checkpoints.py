"""States and convolution windows saved from inside a prefill."""

import math

import pytest
import torch
from cases import LAYER, RULES, fork, indices, short_id, slot_table, take_tokens, with_checkpoints
from harness import assert_close, same_bits

import flashdelta as fd

pytestmark = pytest.mark.sampled

INT32_MAX = 2**31 - 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("rule", "every"),
    [("gdn", 16), ("gdn", 32), ("gdn", 48), ("gdn", 64), ("kda", 16), ("kda", 64), ("gdn2", 32), ("gdn2", 48)],
)
def test_a_state_every_few_tokens(prefill, rule, every):
    # The rows end past a checkpoint, on one and before any, and the first has more than there are columns for.
    lengths = prefill.size([3 * every + 7, 2 * every, every - 1, 0], interpreted=[2 * every + 7, every, 5])
    columns = prefill.size(2, interpreted=1 + (every < 48))
    case = prefill.case(rule, lengths=lengths, pool_slots=14)
    prefill.check(with_checkpoints(case, slot_table(len(lengths), columns, first=5), every=every))


@pytest.mark.sweep
@pytest.mark.heavy
@pytest.mark.parametrize("rule", RULES)
def test_the_largest_heads_save_checkpoints(prefill, rule):
    case = prefill.case(rule, lengths=[135, 64], dims=(256, 256), pool_slots=7)
    prefill.check(with_checkpoints(case, slot_table(2, 2, first=3), every=64))


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_chosen_positions_in_any_order_with_their_windows(prefill, rule):
    case = prefill.case(rule, lengths=[5, 83, 32], pool_slots=13, entries=5, **LAYER)
    positions = [[0, 0, 0], [80, 16, 48], [0, 32, 0]]
    prefill.check(with_checkpoints(case, slot_table(3, 3, first=4), positions=positions))


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_a_checkpoint_may_follow_any_token(prefill, rule):
    case = prefill.case(rule, lengths=[70, 1, 35], pool_slots=19, **LAYER)
    positions = [[14, 1, 2, 69, 65], [1, 0, 0, 0, 0], [35, 33, 31, 32, 3]]
    prefill.check(with_checkpoints(case, slot_table(3, 5, first=4), positions=positions))


@pytest.mark.emulated
@pytest.mark.parametrize("every", [1, 7, 24, 50])
def test_any_spacing(prefill, every):
    case = prefill.case(shape=(2, 2 * every + 1), pool_slots=9, **LAYER)
    prefill.check(with_checkpoints(case, slot_table(2, 3, first=3), every=every))


@pytest.mark.emulated
def test_a_prompt_that_came_in_two_parts_is_cached_at_its_token_64(prefill):
    case = prefill.case(shape=(1, 150), pool_slots=3, **LAYER)
    _, expected = fd.reference(**take_tokens(case, slice(None), slice(64)))
    prefill.run(take_tokens(case, slice(None), slice(50)))
    rest = take_tokens(case, slice(None), slice(50, None))
    _, states = prefill.run(with_checkpoints(rest, [[2]], positions=[[14]]))
    assert_close(states[2], expected[1], prefill.tolerance(case), "the checkpoint")


@pytest.mark.emulated
def test_positions_outside_the_row_are_skipped_and_the_spacing_is_ignored(prefill):
    case = prefill.case(lengths=[40, 33], pool_slots=13, **LAYER)
    positions = [[-16, 17, 48, 16, 40], [INT32_MAX - 15, 64, 32, -INT32_MAX - 1, 8]]
    prefill.check(with_checkpoints(case, slot_table(2, 5, first=3), every=32, positions=positions))


def test_the_last_column_wins_a_repeated_position(prefill):
    case = prefill.case(lengths=[40], pool_slots=6, **LAYER)
    prefill.check(with_checkpoints(case, [[2, 3, 4, 5]], positions=[[32, 16, 32, 16]]))


@pytest.mark.parametrize("null_zero", [False, True])
def test_null_and_outside_slots_are_skipped(prefill, null_zero):
    case = prefill.case(lengths=[80], pool_slots=4, null_zero=null_zero, **LAYER)
    prefill.check(with_checkpoints(case, [[-1, 0, 4, 2, INT32_MAX]]))


@pytest.mark.sweep
def test_64_bit_slots_and_positions_are_not_truncated(prefill):
    case = prefill.case(lengths=[48], pool_slots=5)
    slots, positions = (
        torch.tensor([row], device=case["q"].device) for row in ([2**32 + 2, 3, 4], [16, 2**32 + 32, 48])
    )
    prefill.check(case | {"checkpoints": fd.Checkpoints(slots, positions=positions)})


def test_only_live_rows_save_checkpoints(prefill):
    # A null row, one that stores no final state, one that starts from zeros, and one whose write slot nulls it.
    routing = {"slots": [-1, 1, 2, 3], "write_slots": [0, -1, 2, 99], "has_state": [True, True, False, True]}
    case = prefill.case(lengths=[16, 17, 18, 16], pool_slots=8, **routing, **LAYER)
    case["state"].tensor[2], case["state"].history[2] = math.nan, math.nan
    prefill.check(with_checkpoints(case, [[4], [5], [6], [7]]))


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("rule", "state", "state_dtype", "dtype", "layout"),
    [
        ("gdn", "pool", torch.float32, torch.bfloat16, "vk"),
        ("kda", "pool", torch.bfloat16, torch.float32, "kv"),
        ("gdn2", None, torch.float32, torch.float16, "vk"),
    ],
    ids=short_id,
)
def test_checkpoints_may_have_a_pool_of_their_own(prefill, rule, state, state_dtype, dtype, layout):
    case = prefill.case(rule, shape=(2, 35), state=state, state_dtype=state_dtype, layout=layout, **LAYER)
    prefill.check(with_checkpoints(case, [[1, 0], [3, 2]], pool_slots=4, dtype=dtype, null_zero=True))


@pytest.mark.sweep
def test_fp32_checkpoints_from_plain_initial_states(prefill):
    case = prefill.case(shape=(2, 35), state="tensor", dtype=torch.float32)
    prefill.check(with_checkpoints(case, [[1, 0], [3, 2]], pool_slots=4))


@pytest.mark.sweep
def test_a_16_bit_checkpoint_does_not_round_the_running_state(prefill):
    case = prefill.case(lengths=[70])
    results = [
        prefill.run(with_checkpoints(fork(case), [slots], pool_slots=4, dtype=torch.bfloat16))
        for slots in ([0, 1, 2, 3], [-1] * 4)
    ]
    assert all(map(same_bits, *results))


@pytest.mark.sweep
@pytest.mark.parametrize("rule", RULES)
def test_a_prompt_resumes_from_a_cached_prefix(prefill, rule):
    case = prefill.case(rule, shape=(1, 50), pool_slots=4, **LAYER)
    expected_out, expected_state = fd.reference(**case)
    prefill.run(with_checkpoints(case, [[2]], every=32))
    rest = take_tokens(case, slice(None), slice(32, None)) | {"slots": indices(case, [2])}
    out, state = prefill.run(rest, write_slots=indices(case, [3]))
    assert_close(out[0], expected_out[0, 32:], prefill.tolerance(case), "out")
    assert_close(state[3], expected_state[1], prefill.tolerance(case), "state")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("rule", "every", "speed"),
    [("gdn", 64, 0.02), ("gdn", 48, 0.02), ("kda", 16, 0.02), ("kda", 64, 100), ("gdn2", 32, 100)],
)
def test_checkpoints_inside_rows_that_are_split(prefill, rule, every, speed):
    # Every possible position is saved, so some fall on the cuts, and some in a warm-up that must not save them.
    lengths, columns = [2100, 40, 1500], 2100 // every
    case = prefill.case(rule, lengths=lengths, heads=(1, 1), pool_slots=4 + 3 * columns)
    case["g"].mul_(speed)
    case["beta"].mul_(0.1)
    prefill.check(with_checkpoints(case, slot_table(3, columns, first=4), every=every))


@pytest.mark.heavy
@pytest.mark.emulated
def test_chosen_positions_and_windows_inside_a_row_that_is_split(prefill):
    case = prefill.case(lengths=[1104], heads=(1, 1), pool_slots=7, **LAYER)
    prefill.check(with_checkpoints(case, [[2, 3, 4, 5, 6]], positions=[[1104, 15, 512, 783, 529]]))
