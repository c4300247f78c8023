"""Rules, gates, dtypes and head geometries. Options are paired up, not crossed: most combinations cost a compile."""

import dataclasses
import math
import random

import pytest
import torch
from cases import RULES, make_case, short_id, take_tokens
from harness import TF32_TOLERANCE, assert_close

import flashdelta as fd

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_packed_rows_update_a_pool(kernel, rule):
    kernel.check(kernel.case(rule, lengths=[kernel.length(n) for n in (150, 1, 64, 33)], heads=(1, 2)))


@pytest.mark.parametrize("rule", RULES)
def test_a_plain_batch_returns_its_final_states(kernel, rule):
    kernel.check(kernel.case(rule, shape=(2, kernel.length(37)), state=None))


def test_the_plain_call_needs_no_options(phase):
    case = make_case(shape=(2, 70))
    inputs = [case[name] for name in ("q", "k", "v", "g", "beta")]
    for actual, expected in zip(getattr(fd, phase)(*inputs), fd.reference(*inputs), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rule", "gates", "dtype", "gate_dtype", "state_dtype", "layout", "l2norm"),
    [
        ("gdn", "softplus", BF16, BF16, BF16, "vk", True),
        ("gdn", "bounded_no_bias", FP16, FP16, FP32, "kv", False),
        ("gdn", "softplus_no_bias", FP32, FP32, FP16, "kv", True),
        ("kda", "bounded", BF16, BF16, FP16, "kv", False),
        ("kda", "softplus", FP16, FP32, BF16, "kv", True),
        ("kda", "negative_eigenvalues", FP32, FP16, FP32, "vk", True),
        ("gdn2", "bounded_no_bias", BF16, FP32, FP32, "kv", True),
        ("gdn2", "bounded_no_rate", FP16, BF16, FP16, "vk", True),
        ("gdn2", "softplus", FP32, BF16, BF16, "vk", False),
    ],
    ids=short_id,
)
def test_gates_dtypes_and_layouts(kernel, rule, gates, dtype, gate_dtype, state_dtype, layout, l2norm):
    options = {"gates": gates, "gate_dtype": gate_dtype, "state_dtype": state_dtype, "layout": layout}
    kernel.check(kernel.case(rule, lengths=[kernel.length(100), 3], dtype=dtype, l2norm=l2norm, **options))


@pytest.mark.sweep
def test_gate_parameters_may_be_flat_or_have_unit_axes(kernel):
    case = kernel.case("kda", lengths=[9], gates="softplus", dtype=FP16, state_dtype=BF16, layout="kv")
    gates = case["gates"]
    case["gates"] = dataclasses.replace(gates, A_log=gates.A_log.view(1, 1, -1, 1), dt_bias=gates.dt_bias.flatten())
    kernel.check(case)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rule", "dims", "dtype", "layout"),
    [
        ("gdn", (1, 1), FP32, "vk"),
        ("gdn2", (7, 3), FP32, "kv"),
        ("gdn", (96, 192), BF16, "vk"),
        ("gdn2", (256, 24), FP16, "vk"),
        ("kda", (256, 256), BF16, "kv"),
        ("gdn", (256, 256), FP32, "vk"),
    ],
    ids=short_id,
)
def test_head_sizes(kernel, rule, dims, dtype, layout):
    lengths = kernel.size([70, 2], interpreted=[18 if kernel.phase == "prefill" else 2])
    kernel.check(kernel.case(rule, lengths=lengths, heads=(1, 1), dims=dims, dtype=dtype, layout=layout))


@pytest.mark.parametrize(("rule", "heads"), [("gdn", (2, 6)), ("gdn", (3, 3)), ("kda", (2, 4)), ("gdn2", (2, 10))])
def test_value_heads_share_key_heads(kernel, rule, heads):
    kernel.check(kernel.case(rule, lengths=[kernel.size(70, interpreted=3)], heads=heads))


@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0])
def test_scale_multiplies_the_output_only(kernel, scale):
    kernel.check(kernel.case(lengths=[9], scale=scale))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=short_id)
def test_out_receives_the_output(kernel, dtype):
    case = kernel.case(lengths=[kernel.length(20), 5])
    kernel.check(case, out=torch.full_like(case["v"], math.nan, dtype=dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("rule", ["gdn", "gdn2"])
def test_tf32_stays_within_its_tolerance(prefill, rule):
    prefill.check(prefill.case(rule, lengths=[70], dtype=FP32), allow_tf32=True, tolerance=TF32_TOLERANCE)


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_decode_takes_one_token_a_row(decode, rule):
    decode.check(decode.case(rule, shape=(5,)))


def test_packed_input_may_have_a_batch_axis_of_one(kernel):
    kernel.check(kernel.case("gdn2", shape=(1, 24), lengths=[19, 5]))


@pytest.mark.parametrize("rule", RULES)
def test_decode_continues_a_prefill(prefill, rule):
    case = prefill.case(rule, shape=(2, 40))
    expected_out, expected_state = fd.reference(**case)
    outputs = [prefill.run(take_tokens(case, slice(None), slice(37))).out]
    for token in range(37, 40):
        outputs.append(fd.decode(**take_tokens(case, slice(None), token)).out[:, None])
    assert_close(torch.cat(outputs, dim=1), expected_out, prefill.tolerance(case), "out")
    assert_close(case["state"].tensor, expected_state, prefill.tolerance(case), "state")


def test_an_ambient_autocast_changes_nothing(kernel):
    case = kernel.case("kda", lengths=[20])
    with torch.autocast(kernel.backend.device, dtype=torch.bfloat16):
        kernel.check(case)


def test_inputs_that_require_gradients_are_served_in_inference_mode(kernel):
    case = kernel.case(lengths=[5])
    case["g"].requires_grad_()
    with torch.inference_mode():
        assert not kernel.check(case).out.requires_grad


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(9))
def test_random_shapes_match_the_reference(kernel, seed):
    draw = random.Random(seed)
    rows, longest = (
        draw.randint(1, kernel.size(8, interpreted=3)),
        max(8, kernel.length(kernel.size(140, interpreted=70))),
    )
    key_heads = draw.randint(1, kernel.size(3, interpreted=1))
    null_zero = draw.random() < 0.5
    free = draw.sample(range(2 * rows + 1), 2 * rows)
    options = {
        "heads": (key_heads, key_heads * draw.randint(1, 3)),
        "pool_slots": 2 * rows + 1,
        "null_zero": null_zero,
        "slots": [slot if draw.random() < 0.85 else -1 for slot in free[:rows]],
        "write_slots": [draw.choice([read, read, spare, -1]) for read, spare in zip(free, free[rows:], strict=False)],
        "has_state": [draw.random() < 0.7 for _ in range(rows)],
    }
    if draw.random() < 0.3:
        options["shape"] = rows, draw.randint(8, longest)
    else:
        lengths = [draw.choice([0, 1, draw.randint(8, longest), draw.randint(8, longest)]) for _ in range(rows)]
        options |= {"lengths": lengths, "shape": (sum(lengths) + draw.randint(0, 20),)}
    if not kernel.on_card:  # where these cost no compile
        options |= {
            "dims": (draw.randint(24, 72), draw.randint(8, kernel.size(72, interpreted=16))),
            "layout": draw.choice(["vk", "kv"]),
        }
        options |= {
            "dtype": draw.choice([BF16, FP16, FP32]),
            "gates": draw.choice(["activated", "softplus", "bounded"]),
        }
    kernel.check(kernel.case(RULES[seed % 3], seed=seed, **options))
