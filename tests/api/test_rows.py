"""Which tokens and slots a row owns: empty, null, padded and hostile rows, and their isolation from each other."""

import math

import pytest
import torch
from cases import RULES, fork, take_tokens, token_inputs
from harness import assert_same_bits, same_bits

import flashdelta as fd

INT32_MAX = 2**31 - 1


@pytest.mark.also_verify
@pytest.mark.parametrize("state", ["pool", "tensor", None])
@pytest.mark.parametrize("lengths", [[0, 65, 0, 0, 65, 0], [0, 0]], ids=["some", "all"])
def test_empty_rows_keep_their_states(kernel, lengths, state):
    case = kernel.case(lengths=[kernel.length(n) for n in lengths], state=state)
    result = kernel.check(case)
    if state != "pool":
        assert same_bits(result.state[0], case["state"][0] if state else torch.zeros_like(result.state[0]))


@pytest.mark.parametrize(
    "geometry",
    [
        {"shape": (0, 5)},
        {"shape": (2, 0)},
        {"shape": (5,), "cu_seqlens": [0]},
        {"shape": (5,), "cu_seqlens": [0, 0]},
        {"shape": (0,), "cu_seqlens": [0]},
    ],
    ids=["no_rows", "no_tokens", "only_padding", "an_empty_row_and_padding", "nothing"],
)
@pytest.mark.parametrize("state", ["pool", "tensor"])
def test_calls_with_no_work(kernel, geometry, state):
    kernel.check(kernel.case("kda", state=state, **geometry))


@pytest.mark.emulated
def test_an_empty_row_still_moves_or_clears_its_state(kernel):
    case = kernel.case(lengths=[0, 3, 0], slots=[0, 1, 2], write_slots=[3, 1, 2], has_state=[True, True, False])
    state = kernel.check(case).state
    assert same_bits(state[3], state[0])
    assert not state[2].any()


def test_rows_use_the_first_slots_by_default(kernel):
    assert kernel.changed_slots(kernel.case(lengths=[3, 4], slots=None)) == {0, 1}


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize(("null_zero", "changed"), [(False, {0, 3}), (True, {3})])
@pytest.mark.parametrize("geometry", [{"shape": (4, 1)}, {"lengths": [5, 2, 17, 3]}], ids=["batched", "packed"])
def test_null_slots_touch_no_state(kernel, geometry, null_zero, changed):
    case = kernel.case(pool_slots=5, slots=[3, -1, 0, -1], null_zero=null_zero, **geometry)
    assert kernel.changed_slots(case) == changed


@pytest.mark.also_verify
def test_a_batch_of_null_rows_does_nothing(kernel):
    assert kernel.changed_slots(kernel.case(shape=(3, 2), slots=[-1, 0, -7], null_zero=True)) == set()


@pytest.mark.emulated
@pytest.mark.parametrize(("null_zero", "changed"), [(False, {0, 2, 5}), (True, {2, 5})])
def test_write_slots_redirect_or_drop_the_state(kernel, null_zero, changed):
    # Three rows fork from slot 1. The last row is null, so its write slot is left alone.
    slots = {"slots": [1, 1, 1, 2, -1], "write_slots": [5, -1, 0, 2, 4]}
    assert kernel.changed_slots(kernel.case("kda", lengths=[4, 9, 2, 3, 2], null_zero=null_zero, **slots)) == changed


@pytest.mark.sweep
@pytest.mark.parametrize("state", ["pool", "tensor"])
@pytest.mark.parametrize("rule", RULES)
def test_a_row_without_a_state_ignores_stale_data(kernel, rule, state):
    case = kernel.case(rule, lengths=[9, 4, 1], has_state=[False, True, False], state=state)
    stale, rows = (case["state"].tensor, [3, 1]) if state == "pool" else (case["state"], [0, 2])
    stale[rows[0]], stale[rows[1]] = math.nan, math.inf
    kernel.check(case)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("state_dtype", "layout"), [(torch.float32, "vk"), (torch.bfloat16, "kv")], ids=["fp32", "bf16"]
)
def test_plain_initial_states_are_left_untouched(kernel, state_dtype, layout):
    kernel.check(kernel.case(shape=(2, 7), state="tensor", state_dtype=state_dtype, layout=layout))


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_nan_in_null_rows_reaches_nothing(kernel, packed):
    geometry = {"lengths": [5] * 4} if packed else {"shape": (4, 5)}
    case = kernel.case("gdn2", pool_slots=5, slots=[3, -1, 0, -1], null_zero=True, **geometry)
    clean = kernel.run(fork(case))
    for tensor in token_inputs(case).values():
        tensor[5 if packed else 1 :] = math.nan
    assert_same_bits(kernel.check(case, out=torch.full_like(case["v"], math.nan)), clean)


@pytest.mark.also_verify
@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("rule", RULES)
def test_nan_in_padding_reaches_nothing(kernel, rule, start):
    end = start + kernel.length(70)
    case = kernel.case(rule, shape=(end + kernel.length(58),), cu_seqlens=[start, end])
    clean = kernel.run(fork(case))
    for tensor in token_inputs(case).values():
        tensor[:start], tensor[end:] = math.nan, math.nan
    assert_same_bits(kernel.check(case, out=torch.full_like(case["v"], math.nan)), clean)


@pytest.mark.also_verify
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("rule", RULES)
def test_one_rows_nan_never_reaches_another(kernel, rule, poison):
    case = kernel.case(rule, lengths=[3, 3, kernel.length(40)])
    clean = kernel.run(fork(case))
    for tensor in token_inputs(take_tokens(case, slice(3, 6))).values():
        tensor.fill_(poison)
    case["state"].tensor[2] = poison
    out, state = kernel.run(case, tolerate=fd.Fault.POSITIVE_DECAY)
    assert not out[3:6].isfinite().any()
    for tokens, slot in ((slice(3), 3), (slice(6, None), 1)):
        assert same_bits(out[tokens], clean.out[tokens])
        assert same_bits(state[slot], clean.state[slot])


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("slots", "write_slots"),
    [
        ([4, 1, INT32_MAX], None),
        ([-INT32_MAX - 1, 1, 1000], None),
        ([0, 1, 2], [4, 1, INT32_MAX]),
        ([4, 1, -1], [0, 1, 2]),
    ],
    ids=["read_past_the_end", "read_far_away", "write_past_the_end", "good_write_bad_read"],
)
def test_a_slot_outside_the_pool_makes_its_row_null(kernel, slots, write_slots):
    assert kernel.changed_slots(kernel.case(lengths=[3, 5, 2], pool_slots=4, slots=slots, write_slots=write_slots)) == {
        1
    }


@pytest.mark.emulated
def test_64_bit_indices_are_not_truncated(kernel):
    case = kernel.case(lengths=[3, 4, 2, 5, 6], pool_slots=6)
    indices = {
        "cu_seqlens": [0, 3, 7, 9, 14, 2**32 + 20],
        "slots": [2**32, 1, 2 - 2**32, 3, 4],
        "write_slots": [0, 1, 2, 2**32 + 3, 4],
    }
    case |= {name: torch.tensor(values, device=kernel.backend.device) for name, values in indices.items()}
    assert kernel.changed_slots(case) == {1}


@pytest.mark.parametrize("state", ["pool", "tensor"])
@pytest.mark.parametrize(
    "cu_seqlens",
    [
        [0, 10, 41],
        [0, 10, INT32_MAX, 20, 30],
        [-5, 10, 30],
        [0, 10, -INT32_MAX - 1, 20, 30],
        [0, 20, 10, 30, 40],
        [30, 40, 0, 10, 20],
        [40, 30, 20, 0],
        [0, 40, 0, 40, 0, 40, 0, 40],
        [0, 5, 25, 25, 10, 10, 20, 25, 33],
    ],
    ids=lambda offsets: ",".join(map(str, offsets)),
)
def test_bad_offsets_make_their_rows_null(kernel, cu_seqlens, state):
    kernel.check(kernel.case(shape=(40,), cu_seqlens=cu_seqlens, state=state))


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_a_step_skips_rows_whose_offsets_are_bad(kernel, phase):
    # The rows are good, decreasing, overlapping, too long, decreasing, negative twice, and good.
    assert kernel.changed_slots(kernel.case(shape=(9,), cu_seqlens=[1, 3, 2, 4, INT32_MAX, 5, -1, 5, 8])) == {8, 1}


@pytest.mark.heavy
def test_a_bad_offset_is_remembered_across_many_rows(kernel):
    # The first row claims every token, so none of the 1100 after it may run.
    case = kernel.case(
        shape=(60,), cu_seqlens=[0, 60, *[0] * 1099, 60], heads=(1, 1), dims=None if kernel.on_card else (8, 8)
    )
    assert kernel.changed_slots(case) == {1101}


@pytest.mark.parametrize("rule", RULES)
def test_one_token_rows_beside_a_long_one(prefill, rule):
    prefill.check(prefill.case(rule, lengths=[1, 1, 300, 1], heads=prefill.size((2, 6), interpreted=(1, 1))))


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.also_verify
@pytest.mark.heavy
def test_more_sequence_heads_than_a_grid_axis_holds(kernel):
    kernel.check(kernel.case(shape=(1024, 1), heads=(64, 64), dims=(16, 16)))
