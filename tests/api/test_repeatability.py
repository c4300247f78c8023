"""The same bits from run to run and, with `batch_invariant`, from batch to batch."""

import pytest
import torch
from cases import LAYER, RULES, fork, take_tokens
from harness import assert_close, assert_same_bits, same_bits

import flashdelta as fd


@pytest.fixture
def invariant(prefill):
    if prefill.backend.name == "torch":
        pytest.skip("only the GPU back ends promise batch invariance")
    return prefill


def run_in_two_calls(prefill, case, cut):
    pieces = (take_tokens(case, slice(None), tokens) for tokens in (slice(cut), slice(cut, None)))
    outputs = [prefill.run(piece, batch_invariant=True).out for piece in pieces]
    return fd.Result(torch.cat(outputs, dim=1), case["state"].tensor)


@pytest.mark.also_verify
@pytest.mark.parametrize("rule", RULES)
def test_a_second_run_gives_the_same_bits(kernel, rule):
    case = kernel.case(rule, lengths=[kernel.length(100), 3])
    assert_same_bits(kernel.run(fork(case)), kernel.run(fork(case)))


@pytest.mark.also_verify
@pytest.mark.gpu
@pytest.mark.parametrize("rule", RULES)
def test_a_full_card_gives_the_same_bits_every_run(kernel, rule):
    shapes = {"prefill": (4, 1024), "decode": (64,), "verify": (64, 4)}
    case = kernel.case(rule, shape=shapes[kernel.phase], heads=(32, 64))
    first = kernel.run(fork(case))
    assert first.out.isfinite().all()
    for _ in range(30):
        assert_same_bits(kernel.run(fork(case)), first)


@pytest.mark.gpu
def test_ragged_rows_with_many_heads_are_right_every_run(prefill):
    case = prefill.case(lengths=[1200, 1187, 1216, 1201, 1153, 1234, 519], heads=(16, 48))
    first = prefill.check(fork(case))
    for _ in range(100):
        assert_same_bits(prefill.run(fork(case)), first)


@pytest.mark.parametrize("rule", RULES)
def test_a_rows_bits_do_not_depend_on_its_batch(invariant, rule):
    rows, tokens = invariant.size((64, 200), interpreted=(3, 70))
    case = invariant.case(rule, shape=(rows, tokens), heads=(1, 1))
    batch = invariant.run(fork(case), batch_invariant=True)
    for row in (0, invariant.size(37, interpreted=2)):
        alone = take_tokens(fork(case), slice(row, row + 1)) | {"slots": case["slots"][row : row + 1].clone()}
        out, state = invariant.check(alone, batch_invariant=True)
        assert same_bits(out[0], batch.out[row])
        assert same_bits(state[rows - row], batch.state[rows - row])


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_a_steps_bits_do_not_depend_on_its_place_in_the_batch(kernel, phase):
    case = kernel.case(shape=(64, 4), **LAYER)
    batch = kernel.run(fork(case))
    order = torch.arange(64, device="cuda").roll(37)
    out, state = kernel.run(take_tokens(case, order) | {"slots": case["slots"][order]})
    assert same_bits(out, batch.out[order])
    assert same_bits(state, batch.state)


@pytest.mark.parametrize("rule", RULES)
def test_a_rows_bits_do_not_depend_on_where_it_is_packed(invariant, rule):
    # On a card the row is long enough to be split, were that allowed.
    length, after = invariant.size((2100, [1500] + [9] * 150), interpreted=(70, [9]))
    case = invariant.case(rule, lengths=[13, length, *after], heads=(1, 1))
    tokens, slot = slice(13, 13 + length), len(after) + 1
    packed = invariant.run(fork(case), batch_invariant=True)
    alone = take_tokens(case, None, tokens) | {"cu_seqlens": None, "slots": case["slots"][1:2].clone()}
    out, state = invariant.run(alone, batch_invariant=True)
    assert same_bits(out[0], packed.out[tokens])
    assert same_bits(state[slot], packed.state[slot])


@pytest.mark.parametrize("rule", RULES)
def test_no_state_gives_the_bits_of_a_zero_state(invariant, rule):
    case = invariant.case(rule, shape=(1, invariant.size(200, interpreted=70)), heads=(1, 1), state=None)
    absent = invariant.run(case, batch_invariant=True)
    assert_same_bits(invariant.run(case | {"state": torch.zeros_like(absent.state)}, batch_invariant=True), absent)


@pytest.mark.parametrize("rule", RULES)
def test_a_cut_between_chunks_keeps_the_bits(invariant, rule):
    case = invariant.case(rule, shape=(1, 200), heads=(1, 1))
    whole = invariant.run(fork(case), batch_invariant=True)
    assert_same_bits(run_in_two_calls(invariant, case, 128), whole)


@pytest.mark.parametrize(("rule", "cut"), [("gdn", 77), ("gdn", 199), ("kda", 77), ("gdn2", 199)])
def test_a_cut_anywhere_keeps_the_values(prefill, rule, cut):
    case = prefill.case(rule, shape=(1, 200), heads=(1, 1))
    expected_out, expected_state = fd.reference(**case)
    out, state = run_in_two_calls(prefill, case, cut)
    assert_close(out[0], expected_out[0], prefill.tolerance(case), "out")
    assert_close(state[1], expected_state[1], prefill.tolerance(case), "state")
