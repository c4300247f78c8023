"""Inputs that break a careless chunked form: repeated keys, extreme decays, large states and tiny vectors."""

import math

import pytest
import torch
from cases import RULES, set_basis, take_tokens
from harness import DECODE_TOLERANCE, FP32_TOLERANCE, REPEATED_KEY_TOLERANCE, Kernel, assert_close

import flashdelta as fd

ONE_HEAD = {"heads": (1, 1), "pool_slots": 1, "slots": [0]}


def wide_keys(kernel):
    return 128, kernel.size(128, interpreted=8)


def set_strength(case, value):
    for name in {"beta", "w"} & case.keys():
        case[name].fill_(value)


def check_moving_average(kernel, rule, beta, tokens):
    # Only V entries of the state are not zero, and a handful would be too few to measure an error by.
    case = kernel.case(rule, lengths=[tokens], dims=None if kernel.on_card else (32, 64), scale=1.0, **ONE_HEAD)
    for name in "qk":
        set_basis(case[name], 0)
    case["g"].zero_()
    case["state"].tensor.zero_()
    set_strength(case, beta)
    averages = beta * case["v"].double().cpu()
    for token in range(1, tokens):
        averages[token] += (1 - beta) * averages[token - 1]
    out, state = kernel.run(case)
    tolerance = kernel.tolerance(case, half=REPEATED_KEY_TOLERANCE)
    assert_close(out.cpu(), averages, tolerance, "out")
    assert_close(state[0, :, :, 0].cpu(), averages[-1], tolerance, "state")


@pytest.mark.also_verify
@pytest.mark.parametrize("beta", [0.9, 0.99, 1.0])
@pytest.mark.parametrize("rule", RULES)
def test_one_repeated_key_gives_a_moving_average(kernel, rule, beta):
    check_moving_average(kernel, rule, beta, tokens=kernel.length(64))


@pytest.mark.heavy
@pytest.mark.parametrize(("rule", "beta"), list(zip(RULES, [0.9, 0.99, 1.0], strict=True)))
def test_a_moving_average_holds_over_a_long_prompt(prefill, rule, beta):
    check_moving_average(prefill, rule, beta, tokens=16384)


@pytest.mark.emulated
@pytest.mark.parametrize("beta", [0.9, 0.99])
@pytest.mark.parametrize("rule", RULES)
def test_nearly_equal_keys(prefill, rule, beta):
    case = prefill.case(rule, lengths=[prefill.size(256, interpreted=64)])
    for name in "qk":
        case[name] = case["k"][:1] + 0.01 * case[name]
    case["g"].zero_()
    set_strength(case, beta)
    prefill.check(case, tolerance=prefill.tolerance(case, half=REPEATED_KEY_TOLERANCE))


@pytest.mark.also_verify
@pytest.mark.parametrize("log_decay", [0, -3, -5, -6, -30, -2661, -math.inf])
@pytest.mark.parametrize("rule", RULES)
def test_any_constant_decay(kernel, rule, log_decay):
    tokens = kernel.length(kernel.size(129, interpreted=65))
    case = kernel.case(rule, lengths=[tokens], **ONE_HEAD)
    case["g"].fill_(log_decay)
    kernel.check(case)


@pytest.mark.also_verify
@pytest.mark.parametrize("log_decay", [-30, -2661])
def test_a_total_decay_leaves_only_the_current_token(kernel, log_decay):
    case = kernel.case("kda", lengths=[kernel.length(129)], scale=1.0, **ONE_HEAD)
    case["g"].fill_(log_decay)
    similarity = torch.cosine_similarity(case["q"].double(), case["k"].double(), dim=-1)
    assert_close(kernel.run(case).out, (case["beta"] * similarity)[..., None] * case["v"], kernel.tolerance(case))


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize("rule", ["kda", "gdn2"])
def test_channels_that_never_decay_beside_channels_that_reset(kernel, rule):
    case = kernel.case(rule, lengths=[kernel.length(129)], **ONE_HEAD)
    case["g"].zero_()[..., ::2] = -2661
    kernel.check(case)


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("rule", RULES)
def test_a_reset_does_not_swamp_the_slow_decays_after_it(prefill, rule, dtype):
    case = prefill.case(rule, lengths=[100], dtype=dtype, **ONE_HEAD)
    for token, log_decay in {1: -1e30, 2: -2661, 40: -math.inf, 41: -math.inf, 63: -90, 64: -1e6, 85: -9}.items():
        case["g"][token] = log_decay
    prefill.check(case)


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize(("gates", "rule"), [("softplus", "gdn"), ("bounded", "kda")])
def test_saturated_raw_gates(kernel, gates, rule):
    storage = {"state_dtype": torch.bfloat16} if rule == "gdn" else {"state_dtype": torch.float16, "layout": "kv"}
    case = kernel.case(rule, lengths=[40], gates=gates, gate_dtype=torch.bfloat16, l2norm=rule == "gdn", **storage)
    for token, logit in {3: 1e4, 9: -1e4, 14: 95, 20: -95, 25: 19, 26: 21, 30: math.inf, 35: -math.inf}.items():
        case["g"][token], case["beta"][token + 1] = logit, logit
    kernel.check(case)


@pytest.mark.parametrize("key_dim", [128, 256])
def test_an_infinite_write_gate(prefill, key_dim):
    case = prefill.case(
        "gdn2", lengths=[20], heads=(1, 1), dims=(key_dim, 64), gates="softplus", gate_dtype=torch.bfloat16
    )
    case["w"][3], case["w"][9] = math.inf, -math.inf
    prefill.check(case)


@pytest.mark.emulated
@pytest.mark.parametrize("gates", ["softplus", "bounded"])
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_rates_beyond_fp32(kernel, rule, gates):
    case = kernel.case(rule, lengths=[kernel.length(20)], heads=(1, 4), gates=gates)
    case["gates"].A_log.copy_(torch.tensor([95, 95, 95, -120]))
    case["gates"].dt_bias.zero_()
    for head, gate in enumerate((-250, -98, 0, 1)):  # with softplus: no decay, 5% a token, all of it, and none
        case["g"][:, head] = gate
    kernel.check(case)


@pytest.mark.also_verify
@pytest.mark.parametrize("rule", RULES)
def test_a_partial_last_chunk_with_fast_decay(kernel, rule):
    lengths = [kernel.length(n) for n in (1, 15, 17, 63, 65, 100)]
    case = kernel.case(rule, lengths=lengths, heads=(1, 1))
    case["g"].fill_(-10)
    kernel.check(case)


def large_state_case(kernel, tokens, value, beta):
    case = kernel.case(lengths=[kernel.length(tokens)], dims=wide_keys(kernel), dtype=torch.float16, **ONE_HEAD)
    set_basis(case["q"], 0)
    case["g"].zero_()
    case["beta"].fill_(beta)
    case["state"].tensor.fill_(value)
    return case


@pytest.mark.sweep
@pytest.mark.also_verify
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize(
    ("value", "out_dtype", "readout"), [(1e5, torch.float16, 8838.83), (1e6, torch.float32, 88388.3)]
)
def test_a_state_beyond_fp16_is_read_and_kept(kernel, tokens, value, out_dtype, readout):
    case = large_state_case(kernel, tokens, value, beta=0)
    out, state = kernel.run(case, out=torch.full_like(case["v"], math.nan, dtype=out_dtype))
    assert_close(out, readout, kernel.tolerance(case))
    assert (state == value).all()


@pytest.mark.also_verify
@pytest.mark.parametrize("tokens", [1, 64])
def test_a_state_beyond_fp16_is_updated(kernel, tokens):
    case = large_state_case(kernel, tokens, 1e5, beta=0.5)
    kernel.check(case, out=torch.full_like(case["v"], math.nan, dtype=torch.float32))


@pytest.mark.parametrize("rule", RULES)
def test_large_values_with_fast_decay(prefill, rule):
    case = prefill.case(rule, lengths=[65], **ONE_HEAD)
    case["v"].mul_(3e4)
    case["g"].fill_(-5)
    prefill.check(case)


def write_one_token(kernel, case):
    """The `[V, K]` state after one token with v = 1 on an empty state."""
    case["v"].fill_(1)
    case["state"].tensor.zero_()
    return kernel.run(case).state[0, 0]


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
def test_the_sigmoid_of_a_bf16_beta_is_not_rounded(kernel, dtype):
    case = kernel.case(lengths=[1], dtype=dtype, gate_dtype=torch.bfloat16, **ONE_HEAD) | {"gates": fd.Gates()}
    set_basis(case["k"], 0)
    case["beta"].fill_(0.5)
    assert_close(write_one_token(kernel, case)[:, 0], 0.622459, min(kernel.tolerance(case), FP32_TOLERANCE))


@pytest.mark.also_verify
@pytest.mark.parametrize(
    ("first", "rest", "unit_first", "unit_rest"),
    [(1e-3, 0, 0.70725, 0), (0, 0, 0, 0), (30, 30, 0.0883883, 0.0883883)],
    ids=["tiny", "zero", "squares_beyond_fp16"],
)
def test_the_norm_adds_its_epsilon_under_the_root_in_fp32(kernel, first, rest, unit_first, unit_rest):
    # fp16 rounds 1e-3 to 1.0004e-3, so the tiny key comes out just above the root of a half.
    case = kernel.case(lengths=[1], dims=wide_keys(kernel), dtype=torch.float16, **ONE_HEAD)
    case["k"].fill_(rest)[..., 0] = first
    case["beta"].fill_(1)
    state = write_one_token(kernel, case)
    assert_close(state[:, 0], unit_first, kernel.tolerance(case))
    assert_close(state[:, 1:], unit_rest, kernel.tolerance(case))


@pytest.mark.also_verify
@pytest.mark.parametrize("rule", RULES)
def test_g_is_a_log_decay_and_is_applied_exactly_once(kernel, rule):
    # No other test has this pool size, so the call also builds a new plan.
    case = kernel.case(rule, lengths=[1], pool_slots=11, slots=[7])
    case["state"].tensor.fill_(1)
    set_basis(case["q"], 0)
    case["g"].fill_(-1)
    set_strength(case, 0)
    assert_close(kernel.check(case).state[7], 0.367879, DECODE_TOLERANCE)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(("phase", "log_decay"), [("decode", -1e-4), ("decode", -3e-5), ("verify", -1e-4)])
def test_steps_do_not_drift_under_slow_decay(kernel, phase, log_decay):
    case = kernel.case(shape=(1,) if phase == "decode" else (1, 1), **ONE_HEAD)
    case["g"].fill_(log_decay)
    case["beta"].zero_()
    state = case["state"].tensor
    expected = state.double() * math.exp(4096 * log_decay)
    for _ in range(4096):
        kernel.call(case)
    assert_close(state, expected, DECODE_TOLERANCE)


@pytest.mark.sweep
@pytest.mark.heavy
@pytest.mark.parametrize("rule", RULES)
def test_decode_keeps_its_accuracy_over_thousands_of_tokens(decode, rule):
    case = decode.case(rule, shape=(1, 2048), **ONE_HEAD)
    case["g"].mul_(2e-3)
    case["beta"].mul_(0.05)
    decode.check(case)


@pytest.mark.heavy
def test_prefill_rounds_a_16_bit_state_once(prefill):
    case = prefill.case(lengths=[4096], state_dtype=torch.bfloat16, **ONE_HEAD)
    case["state"].tensor.fill_(1)
    case["g"].fill_(-1e-4)
    case["beta"].zero_()
    assert_close(prefill.run(case, batch_invariant=True).state, 0.66392, FP32_TOLERANCE)


@pytest.mark.sweep
@pytest.mark.parametrize(("layout", "dims"), [("vk", None), ("kv", None), ("vk", (64, 128)), ("kv", (64, 128))])
@pytest.mark.parametrize("step", ["decode", "verify"])
def test_a_step_reads_the_layout_that_prefill_wrote(prefill, layout, dims, step):
    square = (128, 128) if prefill.on_card else (32, 32)
    case = prefill.case(shape=(1, 2), dims=dims or square, layout=layout, scale=1.0, **ONE_HEAD)
    for name, channel in (("q", 0), ("k", 0), ("v", 1)):
        set_basis(case[name], channel)
    case["g"].zero_()
    case["beta"].zero_()[:, 0] = 1
    case["state"].tensor.zero_()
    state = prefill.run(take_tokens(case, slice(None), slice(1))).state[0, 0]
    assert state.nonzero().tolist() == [[1, 0] if layout == "vk" else [0, 1]]
    decoder = "triton" if prefill.backend.interpreted else "auto"
    out, _ = Kernel(prefill.backend._replace(name=decoder), step).run(take_tokens(case, slice(None), slice(1, 2)))
    assert_close(out, case["v"][:, 1:], prefill.tolerance(case))
