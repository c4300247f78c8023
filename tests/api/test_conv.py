"""The short convolution and its pooled history, in every call."""

import dataclasses
import math

import pytest
import torch
from cases import LAYER, RULES, fork, map_tokens, short_id, take_tokens, token_inputs
from harness import assert_close, assert_same_bits, assert_same_buffers, same_bits

import flashdelta as fd

pytestmark = pytest.mark.sampled

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def with_history(case, history):
    return case | {"state": dataclasses.replace(case["state"], history=history)}


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize("rule", RULES)
def test_a_whole_layer_runs_from_one_packed_projection(kernel, rule):
    kernel.check(kernel.case(rule, lengths=[kernel.length(70), 1, 2], **LAYER))


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_a_whole_layer_decodes_one_token_a_row(decode, rule):
    decode.check(decode.case(rule, shape=(3,), slots=[2, -1, 0], **LAYER))


@pytest.mark.sweep
@pytest.mark.also_verify
@pytest.mark.parametrize(
    ("rule", "width", "bias", "channels_last", "dtype", "state_dtype", "history_dtype", "layout"),
    [
        ("gdn", 2, False, False, FP16, BF16, FP32, "vk"),
        ("kda", 3, True, False, FP32, FP16, BF16, "vk"),
        ("gdn2", 4, False, True, BF16, FP32, BF16, "kv"),
    ],
    ids=short_id,
)
def test_widths_bias_and_storage(kernel, rule, width, bias, channels_last, dtype, state_dtype, history_dtype, layout):
    history = {"channels_last": channels_last, "history_dtype": history_dtype, "entries": width + 2}
    storage = {"dtype": dtype, "state_dtype": state_dtype, "layout": layout}
    kernel.check(kernel.case(rule, lengths=[kernel.length(21), 1], conv=width, bias=bias, **history, **storage))


@pytest.mark.emulated
@pytest.mark.parametrize("group", [1, 2, 3, 4, 8])
def test_value_heads_share_their_key_heads_history(kernel, group):
    key_heads = kernel.size(2, interpreted=1 + (group == 2))
    kernel.check(
        kernel.case(lengths=kernel.size([1, 5, 2], interpreted=[2]), heads=(key_heads, key_heads * group), **LAYER)
    )


@pytest.mark.gpu
@pytest.mark.also_verify
@pytest.mark.parametrize("group", [2, 3, 8])
def test_a_shared_history_does_not_race_on_a_full_card(kernel, group):
    # Far more blocks than run at once, so one head of a group may finish before another starts.
    case = kernel.case(shape=(48, 2), heads=(16, 16 * group), **LAYER)
    first = fork(case)
    expected = kernel.check(first)
    for _ in range(20):
        again = fork(case)
        assert_same_bits(kernel.run(again), expected)
        assert_same_buffers(again, first)


@pytest.mark.emulated
@pytest.mark.also_verify
def test_rows_shorter_than_the_window_keep_some_of_the_history(kernel):
    kernel.check(kernel.case(lengths=[0, 1, 2, 3, 4], entries=6, **LAYER))


@pytest.mark.emulated
@pytest.mark.parametrize("null_zero", [False, True])
def test_the_history_follows_the_state_to_its_write_slot(kernel, null_zero):
    # Four rows fork from slot 1, one of them empty. The last two are null.
    routing = {"slots": [1, 1, 1, 1, -1, 2], "write_slots": [3, 4, -1, 0, 5, 99]}
    kernel.check(kernel.case(lengths=[2, 0, 1, 1, 1, 1], null_zero=null_zero, **routing, **LAYER))


@pytest.mark.emulated
@pytest.mark.also_verify
def test_a_row_without_a_state_ignores_a_stale_history(kernel):
    case = kernel.case(lengths=[1, 2, 4, 0], slots=[0, 1, 2, 3], has_state=[False, True, False, False], **LAYER)
    case["state"].history[[0, 2, 3]] = math.nan
    kernel.check(case)


@pytest.mark.sweep
def test_without_a_pool_each_row_starts_from_zeros(kernel):
    kernel.check(kernel.case(shape=(2, kernel.length(19)), state=None, **LAYER))


@pytest.mark.also_verify
def test_no_input_crosses_from_one_row_to_the_next(kernel):
    case = kernel.case(shape=(12,), cu_seqlens=[2, 4, 7, 9], slots=[1, -1, 2], **LAYER)
    clean = fork(case)
    expected = kernel.run(clean)
    for tensor in (*token_inputs(case).values(), case["norm"].gate):
        tensor[:2], tensor[4:7], tensor[9:] = math.nan, math.nan, math.nan
    assert_same_bits(kernel.check(case), expected)
    assert_same_buffers(case, clean)


def test_bad_offsets_touch_no_history(kernel):
    kernel.check(kernel.case(shape=(8,), cu_seqlens=[0, 3, 1, 5, 99, 5, 7], **LAYER))


@pytest.mark.parametrize(
    "geometry", [{"shape": (0, 2)}, {"shape": (2, 0)}, {"shape": (3,), "cu_seqlens": [0]}], ids=str
)
def test_a_layer_with_no_work(kernel, geometry):
    kernel.check(kernel.case(**geometry, **LAYER))


def test_separate_inputs_and_a_module_s_weight_give_the_same_bits(kernel):
    case = kernel.case(lengths=[3, 1], **LAYER)
    packed = kernel.run(fork(case))
    conv = dataclasses.replace(case["conv"], weight=case["conv"].weight[:, None])
    assert_same_bits(kernel.check(map_tokens(case, torch.Tensor.contiguous) | {"conv": conv}), packed)


@pytest.mark.sweep
def test_weights_may_be_any_view(decode):
    case = decode.case(lengths=[3, 1], **LAYER)
    compact = decode.run(fork(case))
    weight, bias = case["conv"].weight.T.contiguous().T, case["conv"].bias.repeat_interleave(2)[::2]
    norm = dataclasses.replace(case["norm"], weight=case["norm"].weight.repeat_interleave(2)[::2])
    assert_same_bits(decode.check(case | {"conv": fd.ShortConv(weight, bias), "norm": norm}), compact)


@pytest.mark.also_verify
def test_a_history_and_a_state_may_share_a_page(kernel):
    case = kernel.case(lengths=[3, 1], **LAYER)
    pool = case["state"]
    parts = [t.flatten(1).contiguous().view(torch.uint8) for t in (pool.history.mT, pool.tensor)]
    history, states, _ = torch.cat([*parts, parts[0][:, :64]], dim=1).split([*(t.size(1) for t in parts), 64], dim=1)
    history, states = history.view(BF16).view(pool.history.mT.shape).mT, states.view(FP32).view(pool.tensor.shape)
    kernel.check(case | {"state": fd.StatePool(states, history=history)})


def test_history_slots_beyond_2_to_the_31_elements(kernel):
    case = kernel.case(lengths=[3, 1], pool_slots=3, slots=[2, 1], **LAYER)
    small = case["state"].history
    large = small.new_empty(2**31 + small[0].numel()).as_strided(small.shape, (2**30, *small.stride()[1:])).copy_(small)
    result = kernel.run(with_history(fork(case), large))
    assert_same_bits(result, kernel.check(case))
    assert same_bits(large, small)


@pytest.mark.sweep
def test_a_call_without_conv_leaves_the_history_alone(kernel):
    case = kernel.case(lengths=[3, 1], conv=4)
    del case["conv"]
    kernel.check(case)


@pytest.mark.sweep
@pytest.mark.parametrize("rule", RULES)
def test_decode_continues_a_prefill(prefill, rule):
    case = prefill.case(rule, shape=(2, 22), **LAYER)
    expected_out, expected_state = fd.reference(**case)
    outputs = [prefill.run(take_tokens(case, slice(None), tokens)).out for tokens in (slice(17), slice(17, 19))]
    outputs += [prefill.switch("decode").run(take_tokens(case, slice(None), t)).out[:, None] for t in range(19, 22)]
    assert_close(torch.cat(outputs, dim=1), expected_out, prefill.tolerance(case), "out")
    assert_close(case["state"].tensor, expected_state, prefill.tolerance(case), "state")
