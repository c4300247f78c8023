"""A bad call raises an error that names the argument, before any state changes."""

import math

import pytest
import torch
from cases import fork, make_case
from harness import assert_same_bits, same_bits

import flashdelta as fd

T, H, HV, K, V = 6, 2, 4, 8, 16
GEOMETRY = {"lengths": [4, 2], "heads": (H, HV), "dims": (K, V)}


def half(*shape, **options):
    return torch.zeros(shape, dtype=torch.bfloat16, **options)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_refused(phase, case, error, message, **changes):
    pool = case["state"].tensor
    before = pool.clone()
    with pytest.raises(error, match=message):
        getattr(fd, phase)(**case | changes)
    assert same_bits(pool, before)


BAD_ARGUMENTS = {
    "q_without_heads": ({"q": half(T, K)}, ValueError, "^q must have shape"),
    "packed_batch_of_two": ({"q": half(2, T, H, K)}, ValueError, "^q must have shape"),
    "k_head_size": ({"k": half(T, H, K + 1)}, ValueError, "^k must have shape"),
    "v_length": ({"v": half(T + 1, HV, V)}, ValueError, "^v must have shape"),
    "v_heads": ({"v": half(T, 3, V)}, ValueError, "^v has 3 heads"),
    "key_dim_257": ({"q": half(T, H, 257), "k": half(T, H, 257)}, ValueError, "^q has head size 257"),
    "value_dim_513": ({"v": half(T, HV, 513)}, ValueError, "^v has head size 513"),
    "value_dim_0": ({"v": half(T, HV, 0)}, ValueError, "^v has head size 0"),
    "g_per_key_head": ({"g": half(T, H)}, ValueError, "^g must have shape"),
    "beta_per_channel_without_w": ({"beta": half(T, HV, K)}, ValueError, "^beta must have shape"),
    "w_with_scalar_g": ({"w": half(T, HV, V)}, ValueError, "^g must have shape"),
    "w_with_scalar_beta": ({"g": half(T, HV, K), "w": half(T, HV, V)}, ValueError, "^beta must have shape"),
    "w_per_key_channel": (dict.fromkeys(["g", "beta", "w"], half(T, HV, K)), ValueError, "^w must have shape"),
    "A_log_size": ({"gates": fd.Gates(A_log=half(H))}, ValueError, "^A_log must have 4 elements"),
    "dt_bias_size": ({"gates": fd.Gates(A_log=half(HV), dt_bias=half(HV, K))}, ValueError, "^dt_bias must have"),
    "dt_bias_transposed": (
        {"g": half(T, HV, K), "gates": fd.Gates(A_log=half(HV), dt_bias=half(K, HV))},
        ValueError,
        "^dt_bias must have",
    ),
    "out_shape": ({"out": half(T, HV, K)}, ValueError, "^out must have shape"),
    "out_expanded": ({"out": half(1, HV, V).expand(T, HV, V)}, ValueError, "^out must not be an expanded view"),
    "cu_seqlens_matrix": ({"cu_seqlens": indices([0, 4, 6])}, ValueError, "^cu_seqlens must have shape"),
    "cu_seqlens_empty": ({"cu_seqlens": indices()}, ValueError, "^cu_seqlens must have shape"),
    "slots_count": ({"slots": indices(0)}, ValueError, "^slots must have shape"),
    "write_slots_count": ({"write_slots": indices(0, 1, 2)}, ValueError, "^write_slots must have shape"),
    "has_state_count": ({"has_state": torch.tensor([True])}, ValueError, "^has_state must have shape"),
    "slots_without_a_pool": ({"state": None}, ValueError, "^slots needs a StatePool"),
    "state_layout": ({"state": fd.StatePool(half(4, HV, K, V))}, ValueError, "^state must have shape"),
    "state_rows": ({"state": half(3, HV, V, K), "slots": None}, ValueError, "^state must have shape"),
    "pool_too_small": ({"state": fd.StatePool(half(1, HV, V, K)), "slots": None}, ValueError, "^state has 1 slots"),
    "null_zero_without_slots": (
        {"state": fd.StatePool(half(4, HV, V, K), null_zero=True), "slots": None},
        ValueError,
        "^slots must be given",
    ),
    "layout_against_the_pool": ({"layout": "kv"}, ValueError, "^layout is 'kv'"),
    "layout_unknown": ({"state": None, "slots": None, "layout": "hkv"}, ValueError, "^layout must be"),
    "scale_nan": ({"scale": math.nan}, ValueError, "^scale must be"),
    "scale_tensor": ({"scale": torch.tensor(1.0)}, ValueError, "^scale must be"),
    "backend_unknown": ({"backend": "cuda"}, ValueError, "^backend must be one of"),
    "q_float64": ({"q": half(T, H, K).double()}, TypeError, "^q must have dtype"),
    "k_dtype": ({"k": half(T, H, K).half()}, TypeError, "^k must have dtype"),
    "v_dtype": ({"v": half(T, HV, V).float()}, TypeError, "^v must have dtype"),
    "g_integer": ({"g": half(T, HV).int()}, TypeError, "^g must have dtype"),
    "out_dtype": ({"out": half(T, HV, V).half()}, TypeError, "^out must have dtype"),
    "slots_float": ({"slots": half(2)}, TypeError, "^slots must have dtype"),
    "has_state_integer": ({"has_state": indices(1, 0)}, TypeError, "^has_state must have dtype"),
    "state_float64": ({"state": half(2, HV, V, K).double(), "slots": None}, TypeError, "^state must have dtype"),
    "beta_missing": ({"beta": None}, TypeError, "^beta must be a torch.Tensor"),
    "cu_seqlens_list": ({"cu_seqlens": [0, 4, 6]}, TypeError, "^cu_seqlens must be a torch.Tensor"),
    "gates_dict": ({"gates": {}}, TypeError, "^gates must be a flashdelta.Gates"),
    "v_device": ({"v": half(T, HV, V, device="meta")}, ValueError, "^v is on device meta"),
    "slots_device": ({"slots": indices(0, 1).to("meta")}, ValueError, "^slots is on device meta"),
    "state_device": ({"state": fd.StatePool(half(4, HV, V, K, device="meta"))}, ValueError, "^state is on device meta"),
    "v_gradients": ({"v": half(T, HV, V, requires_grad=True)}, RuntimeError, "^v requires gradients"),
    "A_log_gradients": ({"gates": fd.Gates(A_log=half(HV, requires_grad=True))}, RuntimeError, "^A_log requires grad"),
}


@pytest.mark.parametrize(("changes", "error", "message"), BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS)
def test_a_bad_argument_is_named(phase, changes, error, message):
    case = make_case(**GEOMETRY)
    getattr(fd, phase)(**case)  # the good call's plan must not let the bad one through
    assert_refused(phase, case, error, message, **changes)


def test_prefill_needs_a_token_axis():
    assert_refused("prefill", make_case(shape=(3,)), ValueError, r"^q must have shape \[B, T, H, K\]")


def test_options_are_keyword_only(phase):
    case = make_case("gdn2", shape=(1, 2))
    with pytest.raises(TypeError, match="positional"):
        getattr(fd, phase)(*(case[name] for name in ("q", "k", "v", "g", "beta", "w")), fd.Gates())


BAD_VALUES = {
    "offset_past_the_end": ({"cu_seqlens": indices(0, 4, 7)}, r"^cu_seqlens\[2\] is 7"),
    "negative_offset": ({"cu_seqlens": indices(-1, 4, 6)}, r"^cu_seqlens\[0\] is -1"),
    "decreasing_offsets": ({"cu_seqlens": indices(0, 4, 3)}, "^cu_seqlens decreases at index 2"),
    "slot_outside": ({"slots": indices(0, 4)}, r"^slots\[1\] is 4"),
    "write_slot_outside": ({"write_slots": indices(9, 1)}, r"^write_slots\[0\] is 9"),
    "duplicate_slots": ({"slots": indices(1, 1)}, "^slots has a duplicate: rows 0 and 1 both write slot 1"),
    "duplicate_write_slots": ({"write_slots": indices(3, 3)}, "^write_slots has a duplicate"),
    "read_of_a_written_slot": ({"write_slots": indices(1, 3)}, r"^slots\[1\] reads slot 1, which row 0 writes"),
}


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_a_cpu_names_a_bad_value(phase, changes, message):
    assert_refused(phase, make_case(**GEOMETRY), ValueError, message, **changes)


def test_check_mode_names_it_on_every_back_end(kernel, monkeypatch):
    case, name = kernel.case(lengths=[4, 2], slots=[0, 4]), kernel.backend.name
    assert_refused(kernel.phase, case, ValueError, r"^slots\[1\] is 4", backend=name, check=True)
    monkeypatch.setenv("FLASHDELTA_CHECK", "1")
    assert_refused(kernel.phase, case, ValueError, r"^slots\[1\] is 4", backend=name)
    monkeypatch.setenv("FLASHDELTA_CHECK", "true")
    assert_refused(kernel.phase, case, ValueError, "^FLASHDELTA_CHECK must be 0 or 1", backend=name)


def test_check_mode_accepts_null_rows_shared_reads_and_padding(kernel):
    routing = {"slots": [1, 1, 0, 0, -1, 2], "write_slots": [2, -1, 2, 0, 2, 3], "has_state": [True] * 5 + [False]}
    case = kernel.case(shape=(12,), lengths=[2, 3, 1, 0, 1, 2], null_zero=True, **routing)
    assert_same_bits(kernel.run(fork(case)), kernel.check(case, check=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower_bound": 0.0}, "^lower_bound"),
        ({"lower_bound": -math.inf}, "^lower_bound"),
        ({"lower_bound": math.nan}, "^lower_bound"),
        ({"dt_bias": half(HV)}, "^dt_bias needs"),
        ({"allow_neg_eigval": True, "raw_beta": False}, "^allow_neg_eigval needs"),
    ],
)
def test_contradictory_gates_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fd.Gates(**options)


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        ([0.0], TypeError, "torch.Tensor"),
        (half(2, HV, V, K).double(), TypeError, "float64"),
        (half(HV, V, K), ValueError, "4 axes"),
        (half(2, HV, V, 2 * K)[..., :K], ValueError, "densely"),
        (half(1, HV, V, K).expand(2, HV, V, K), ValueError, "apart from the others"),
    ],
    ids=["list", "float64", "three_axes", "padded_rows", "shared_slots"],
)
def test_a_pool_refuses_a_tensor_that_it_cannot_update(tensor, error, message):
    with pytest.raises(error, match=message):
        fd.StatePool(tensor)


@pytest.mark.parametrize(("layout", "matrix"), [("vk", (V, K)), ("kv", (K, V))])
def test_a_new_pool_is_zeros_in_its_layout(layout, matrix):
    pool = fd.StatePool.zeros(3, HV, key_dim=K, value_dim=V, layout=layout)
    assert (len(pool), pool.layout, pool.null_zero) == (3, layout, False)
    assert same_bits(pool.tensor, torch.zeros(3, HV, *matrix))


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "w"])
def test_out_may_not_be_an_input_even_after_a_call_like_it(phase, name):
    case = make_case("gdn2", lengths=[3], heads=(2, 2), dims=(8, 8), dtype=torch.float32)
    getattr(fd, phase)(**case, out=torch.empty_like(case["v"]))
    with pytest.raises(ValueError, match=f"^out must not share memory with {name}$"):
        getattr(fd, phase)(**case, out=case[name])
