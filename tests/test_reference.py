"""The reference against values worked out on paper."""

import math

import pytest
import torch
from cases import LAYER, make_case
from harness import same_bits

import flashdelta as fd
from flashdelta.tools.checking.oracle import Expectation

LOG_HALF = math.log(0.5)
PLAIN = {"l2norm": False, "scale": 1.0, "layout": "kv"}


def one_head(*tokens):
    return torch.tensor(tokens, dtype=torch.float64)[None, :, None]


def one_state(rows):
    return torch.tensor(rows, dtype=torch.float64)[None, None]


def assert_values(actual, expected):
    torch.testing.assert_close(actual.squeeze(), torch.tensor(expected, dtype=torch.float64), rtol=1e-12, atol=1e-12)


def test_gdn_decays_then_corrects_towards_the_value():
    # S = [[1, 2], [0, 0]], halved; then u = (3, 3) - (0.5, 1) is added to both rows.
    q, k, v = one_head([1, 0], [1, 2]), one_head([1, 0], [1, 1]), one_head([2, 4], [3, 3])
    out, state = fd.reference(q, k, v, one_head(0, LOG_HALF), one_head(0.5, 1), **PLAIN)
    assert_values(out, [[1, 2], [8, 7]])
    assert_values(state, [[3, 3], [2.5, 2]])


def test_kda_decays_each_key_channel():
    # Decayed S = [[1, 2], [6, 8]]; u = ((9, 14) - (7, 10)) / 2.
    inputs = one_head([1, -1]), one_head([1, 1]), one_head([9, 14]), one_head([LOG_HALF, 0]), one_head(0.5)
    out, state = fd.reference(*inputs, state=one_state([[2, 4], [6, 8]]), **PLAIN)
    assert_values(state, [[2, 4], [7, 10]])
    assert_values(out, [-5, -6])


def test_gdn2_erases_by_key_channel_and_writes_by_value_channel():
    # Decayed S = [[1, 2], [6, 8]]; u = (4, 1) - (1, 2) - (6, 8) / 2.
    inputs = one_head([1, 1]), one_head([1, 1]), one_head([4, 4]), one_head([LOG_HALF, 0]), one_head([1, 0.5])
    out, state = fd.reference(*inputs, one_head([1, 0.25]), state=one_state([[2, 4], [6, 8]]), **PLAIN)
    assert_values(state, [[1, -3], [6, 3]])
    assert_values(out, [7, 0])


def test_defaults_are_unit_vectors_a_scale_of_root_k_and_values_first():
    out, state = fd.reference(one_head([0, 2]), one_head([3, 4]), one_head([1, 2, 3]), one_head(0), one_head(1))
    key, query = [c / math.sqrt(25 + 1e-6) for c in (3, 4)], 2 / math.sqrt(4 + 1e-6)
    assert_values(state, [[value * channel for channel in key] for value in (1, 2, 3)])
    assert_values(out, [value * key[1] * query / math.sqrt(2) for value in (1, 2, 3)])


def parameter(value):
    return torch.tensor([value], dtype=torch.float64)


@pytest.mark.parametrize(
    ("gates", "g", "factor"),
    [
        ({}, -1, math.exp(-1)),
        ({}, -math.inf, 0),
        ({"A_log": parameter(math.log(3))}, 0, 1 / 8),
        ({"A_log": parameter(math.log(2)), "dt_bias": parameter(math.log(3) - 1)}, 1, 1 / 16),
        ({"lower_bound": -4.0}, 0, math.exp(-2)),
        (
            {"lower_bound": -4.0, "A_log": parameter(math.log(2)), "dt_bias": parameter(math.log(3) - 1)},
            1,
            math.exp(-3.6),
        ),
    ],
)
def test_decay_activations(gates, g, factor):
    inputs = one_head([1]), one_head([0]), one_head([0]), one_head(g), one_head(0)
    _, state = fd.reference(*inputs, gates=fd.Gates(**gates), state=one_state([[1]]), **PLAIN)
    assert_values(state, factor)


@pytest.mark.parametrize(
    ("rule", "doubled", "expected"),
    [("gdn", False, 3.25), ("gdn", True, 5.5), ("gdn2", False, 2.25), ("gdn2", True, 1.5)],
)
def test_strength_activations(rule, doubled, expected):
    # From S = 1 with v = 4: beta is 3/4 or 3/2, and GDN-2's w is 1/2 either way.
    logit = math.log(3)
    gates = (one_head(0), one_head(logit)) if rule == "gdn" else (one_head([0]), one_head([logit]), one_head([0]))
    inputs = one_head([1]), one_head([1]), one_head([4]), *gates
    _, state = fd.reference(*inputs, gates=fd.Gates(allow_neg_eigval=doubled), state=one_state([[1]]), **PLAIN)
    assert_values(state, expected)


def test_neighbouring_value_heads_share_a_key_head():
    keys, ones = torch.tensor([1.0, 2.0]).view(1, 1, 2, 1), torch.ones(1, 1, 4)
    out, _ = fd.reference(keys, keys, ones[..., None], 0 * ones, ones, **PLAIN)
    assert_values(out, [1, 1, 4, 4])


def halve_states(cu_seqlens, tokens, **arguments):
    """Each token halves a 1 x 1 state and outputs it."""
    ones = torch.ones(tokens, 1, dtype=torch.float64)
    inputs = *[ones[..., None]] * 3, LOG_HALF * ones, 0 * ones
    return fd.reference(*inputs, cu_seqlens=torch.tensor(cu_seqlens), l2norm=False, **arguments)


def test_slots_route_states():
    pool = fd.StatePool(torch.tensor([2.0, 4, 6, 8, 10, 12]).view(6, 1, 1, 1), null_zero=True)
    out, state = halve_states(
        list(range(8)),
        8,
        state=pool,
        slots=torch.tensor([1, 3, 0, -1, 6, 4, 5]),
        write_slots=torch.tensor([2, 0, 1, 1, 1, 4, 6]),
        has_state=torch.tensor([True] * 5 + [False, True]),
    )
    assert_values(out, [2, 4, 0, 0, 0, 0, 0, 0])
    assert_values(state, [2, 4, 2, 8, 0, 12])


def test_rows_with_bad_offsets_keep_their_states():
    # The rows are good, decreasing, overlapping, too long, decreasing and good.
    out, state = halve_states([0, 2, 1, 3, 9, 4, 5], 6, state=torch.full((6, 1, 1, 1), 8.0))
    assert_values(out, [4, 2, 0, 0, 4, 0])
    assert_values(state, [2, 8, 8, 8, 8, 4])


def test_the_pool_is_left_alone():
    case = make_case(lengths=[3, 2])
    before = case["state"].tensor.clone()
    fd.reference(**case)
    assert same_bits(case["state"].tensor, before)


def silu(x):
    return x / (1 + math.exp(-x))


@pytest.mark.parametrize(("has_state", "sums"), [(True, [323, 434]), (False, [302, 432])])
def test_the_last_tap_multiplies_the_current_token(has_state, sums):
    # q and k come out as silu(1). With the state reset at every token, the output is q k v.
    weight = torch.tensor([[0, 0, 1], [0, 0, 1], [1, 10, 100]], dtype=torch.float64)
    history = torch.tensor([[[9.0, 9, 9], [9, 9, 9], [1, 2, 9]]])
    inputs = one_head([1], [1]), one_head([1], [1]), one_head([3], [4]), one_head(-math.inf, -math.inf), one_head(1, 1)
    out, _ = fd.reference(
        *inputs,
        conv=fd.ShortConv(weight, bias=torch.tensor([0.0, 0, 2])),
        state=fd.StatePool(torch.zeros(1, 1, 1, 1), layout="kv", history=history),
        has_state=torch.tensor([has_state]),
        **PLAIN,
    )
    assert_values(out, [silu(1) ** 2 * silu(total) for total in sums])


@pytest.mark.parametrize(("activation", "factor"), [("silu", 0.75 * math.log(3)), ("sigmoid", 0.75)])
def test_the_norm_divides_by_the_root_mean_square_and_gates(activation, factor):
    # The output is (1, 7), whose mean square is 25.
    gate = one_head([math.log(3)] * 2)
    norm = fd.GatedNorm(torch.tensor([2.0, -1]), gate, eps=11, activation=activation)
    out, _ = fd.reference(one_head([1]), one_head([1]), one_head([1, 7]), one_head(0), one_head(1), norm=norm, **PLAIN)
    assert_values(out, [2 / 6 * factor, -7 / 6 * factor])


@pytest.mark.parametrize("state", ["pool", "tensor", None])
def test_the_oracle_routes_rows_as_the_reference_does(state):
    options = {"has_state": [True, True, True, False, True, True, True, True]}
    if state == "pool":
        options |= {"slots": [1, 2, 3, 4, 0, 5, 6, 7], "write_slots": [8, 2, 3, 4, 9, 99, -1, 9], "null_zero": True}
    options |= {} if state == "tensor" else LAYER
    case = make_case("kda", shape=(16,), cu_seqlens=[1, 3, 2, 5, 8, 9, 11, 14, 14], state=state, **options)
    out, states = fd.reference(**case)
    expected = Expectation("prefill", case)
    written = case["state"].tensor.double() if state == "pool" else expected.states
    for slot, value in expected.writes["pool"].items():
        written[slot] = value
    torch.testing.assert_close((expected.out, written), (out, states), rtol=1e-12, atol=1e-12)
