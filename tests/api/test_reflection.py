"""With beta near 2 a token flips the state along its key, and erases no rounding error."""

import math

import pytest
import torch
from cases import RULES, fork, with_checkpoints
from harness import REPEATED_KEY_TOLERANCE, same_bits

import flashdelta as fd
from flashdelta.tools.checking.cases import cycled, with_strength

ONE_ROW = {"pool_slots": 2, "slots": [1], "heads": (1, 1)}


def check(prefill, case, **options):
    out = torch.full_like(case["v"], math.nan, dtype=torch.float32)
    return prefill.check(case, tolerance=REPEATED_KEY_TOLERANCE, out=out, **options)


def cycle(prefill, rule, tokens, period, beta, **options):
    case = cycled(prefill.case(rule, lengths=[tokens], **ONE_ROW | options), period)
    case["g"].fill_(-6.4e-5)  # a trained Qwen3.6's slowest head
    return with_strength(case, beta)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.parametrize("period", [1, 2, 5, 16])
@pytest.mark.parametrize("beta", [1.5, 1.65, 1.8, 1.9, 1.999, 2.0])
@pytest.mark.parametrize("rule", RULES)
def test_short_cycles(prefill, rule, beta, period):
    check(prefill, cycle(prefill, rule, prefill.size(1030, interpreted=70), period, beta))


@pytest.mark.parametrize(("period", "beta"), [(16, 1.915), (32, 1.955)])
def test_one_strong_token_among_those_that_write_nothing(prefill, period, beta):
    case = cycle(prefill, "kda", 640, period, 0.0)
    case["beta"][::period] = beta
    check(prefill, case)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_output_of_such_a_chunk_may_have_16_bits(prefill, dtype):
    prefill.check(cycle(prefill, "gdn", 70, 3, 1.999, dtype=dtype), tolerance=REPEATED_KEY_TOLERANCE)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("tokens", [128, 2048, 32768])
@pytest.mark.parametrize("dims", [(96, 192), (128, 128)], ids=str)
def test_a_run_of_one_token_with_raw_gates(prefill, dims, tokens):
    case = cycled(prefill.case(lengths=[tokens], dims=dims, gates="softplus_doubled", **ONE_ROW), 1)
    case["beta"].fill_(6)
    check(prefill, case)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "whole"])
@pytest.mark.parametrize(("rule", "period"), list(zip(RULES, [1, 2, 3], strict=True)))
def test_pure_reflections_over_a_long_prompt(prefill, rule, period, batch_invariant):
    check(prefill, cycle(prefill, rule, 32768, period, 2.0), batch_invariant=batch_invariant)


@pytest.mark.slow
@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
@pytest.mark.parametrize(("rule", "period"), list(zip(RULES, [2, 3, 2], strict=True)))
def test_short_cycles_through_the_convolution(prefill, rule, period, fused):
    """Two reflections are a rotation, and keys that are rounded would turn the state at another rate."""
    case = cycle(prefill, rule, 32768 if prefill.on_card else 500, period, 2.0, conv=4)
    check(prefill, case, fusions=fd.Fusions(conv=fused))


@pytest.mark.slow
@pytest.mark.heavy
def test_a_short_cycle_through_an_olmo_layer(prefill):
    options = {"dims": (96, 192), "gates": "softplus_doubled", "conv": 4, "norm": "silu"}
    case = cycled(prefill.case(lengths=[8192], **options | ONE_ROW), 3)
    case["beta"].fill_(9), case["g"].fill_(-12)
    check(prefill, case)


@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.parametrize("rule", RULES)
def test_such_chunks_among_others_with_checkpoints(prefill, rule):
    case = prefill.case(rule, lengths=[100, 20], pool_slots=7, heads=(1, 1))
    for tokens in (slice(0, 5), slice(70, 75), slice(115, 120)):
        case["beta"][tokens] = 2
    prefill.check(with_checkpoints(case, [[3, 4, 5], [6, -1, -1]], every=32))


@pytest.mark.emulated
def test_a_long_key_reflects_too(prefill):
    case = cycle(prefill, "gdn", 200, 1, 1.0, l2norm=False)
    case["k"] = (case["k"] / case["k"].float().norm(dim=-1, keepdim=True) * 1.41).to(case["k"].dtype)
    check(prefill, case)


@pytest.mark.emulated
def test_only_a_chunk_s_own_tokens_choose_its_arithmetic(prefill):
    calm = prefill.case(lengths=[40, 40], heads=(1, 1))
    stirred = fork(calm) | {"beta": calm["beta"].clone()}
    stirred["beta"][40:] = 2
    first, second = prefill.run(calm), prefill.run(stirred)
    assert same_bits(first.out[:40], second.out[:40]) and same_bits(first.state[2], second.state[2])
