"""The AITER drop-in keeps AITER's signature and conventions, and touches no slot but its rows'."""

import inspect

import pytest
import torch
from cases import offsets, padded_slots, token_inputs
from harness import HALF_TOLERANCE, assert_close, same_bits

import flashdelta as fd
from flashdelta.adapters.aiter import chunk_gated_delta_rule_opt_vk as opt_vk

PARAMETERS = (
    "q k v o g beta scale initial_state output_final_state use_qk_l2norm_in_kernel cu_seqlens use_chunk_hip "
    "use_chunk_flydsl use_prepare_flydsl state_dtype use_exp2 num_decodes num_decode_tokens seq_lens_cpu "
    "prefill_metadata initial_state_indices inplace_final_state snapshot_dtype"
)
LENGTHS, DECODES, SLOTS = [37, 0, 5], [1, 3], [4, 2, 0]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ints(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def draw(batch=1, tokens=42, states=3, state_dtype=torch.float32):
    """Inputs with unit keys, and states with NaN between them. K differs from V, so a transposed state shows."""
    torch.manual_seed(0)
    q, k = torch.nn.functional.normalize(torch.randn(2, batch, tokens, 2, 16, device=DEVICE), dim=-1).bfloat16()
    g, beta = torch.rand(2, batch, tokens, 4, device=DEVICE)
    x = {"q": q, "k": k, "v": torch.randn(batch, tokens, 4, 8, device=DEVICE).bfloat16(), "g": -0.1 * g, "beta": beta}
    return x, padded_slots(torch.randn(states, 4, 8, 16, device=DEVICE).to(state_dtype))


def assert_matches(got, want):
    assert_close(got[0].flatten(0, 1), want[0].flatten(0, 1), HALF_TOLERANCE, "out")
    assert_close(got[1], want[1], HALF_TOLERANCE, "state")


def test_the_signature_is_aiter_s():
    parameters = inspect.signature(opt_vk).parameters
    assert list(parameters) == PARAMETERS.split()
    defaults = {name: p.default for name, p in list(parameters.items())[3:] if p.default is not None}
    flags = "output_final_state use_qk_l2norm_in_kernel use_chunk_hip use_chunk_flydsl use_prepare_flydsl"
    assert defaults == dict.fromkeys(flags.split(), False) | {
        "use_exp2": True,
        "num_decodes": 0,
        "num_decode_tokens": 0,
    }


def test_by_default_nothing_is_normalised_and_no_state_returned():
    x, _ = draw(batch=2)
    x["q"] = 3 * x["q"]
    out, state = opt_vk(**x)
    assert state is None
    assert out.dtype == torch.bfloat16
    assert_close(out, fd.reference(**x, l2norm=False)[0], HALF_TOLERANCE)


def test_the_fourth_argument_receives_the_output():
    x, states = draw(batch=3)
    x["k"], o, before = 3 * x["k"], torch.full_like(x["v"], torch.nan), states.clone()
    got = opt_vk(x["q"], x["k"], x["v"], o, x["g"], x["beta"], 0.7, states, True, True)
    assert got[0] is o
    assert same_bits(states, before)
    assert_matches(got, fd.reference(**x, state=states, scale=0.7))


@pytest.mark.parametrize("is_view", [False, True])
def test_the_output_may_replace_the_values(is_view):
    x, _ = draw()
    expected, o = opt_vk(**x)[0], x["v"][:] if is_view else x["v"]
    assert opt_vk(**x, o=o)[0] is o
    assert same_bits(x["v"], expected)


@pytest.mark.parametrize(
    ("initial", "asked", "final"),
    [
        (None, None, torch.float32),
        (None, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, None, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ],
)
def test_new_states_have_the_dtype_asked_for(initial, asked, final):
    x, states = draw(batch=3, state_dtype=initial)
    states = states if initial else None
    got = opt_vk(**x, initial_state=states, output_final_state=True, state_dtype=asked)
    assert got[1].dtype == final
    assert_matches(got, fd.reference(**x, state=states, l2norm=False))


@pytest.mark.sampled
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_pool_is_updated_in_place_past_a_decode_prefix(prefill, state_dtype, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", prefill.backend.name)
    lengths, slots = [*LENGTHS, 2], [*SLOTS, -1]
    case = prefill.case(shape=(1, 44), lengths=lengths, slots=slots, pool_slots=6, state_dtype=state_dtype)
    pool, expected = case["state"].tensor, fd.reference(**case)
    before = pool._base.clone()
    got = opt_vk(
        **token_inputs(case),
        initial_state=pool,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=ints(offsets(DECODES + lengths), pool.device),
        state_dtype=state_dtype,
        num_decodes=len(DECODES),
        num_decode_tokens=sum(DECODES),
        initial_state_indices=case["slots"],
    )
    assert got[1] is pool
    assert_matches(got, expected)
    assert not got[0][0, -2:].any()
    before[[4, 0], -pool[0].numel() :] = pool[[4, 0]].flatten(1)
    assert same_bits(pool._base, before)


@pytest.mark.parametrize("in_place", [None, False, True])
def test_plain_states_cover_the_prompts_alone(in_place):
    x, states = draw()
    expected, before = fd.reference(**x, state=states, cu_seqlens=ints(offsets(LENGTHS)), l2norm=False), states.clone()
    prefix = {"cu_seqlens": ints(offsets(DECODES + LENGTHS)).long(), "num_decodes": 2, "num_decode_tokens": 4}
    got = opt_vk(**x, **prefix, initial_state=states, output_final_state=True, inplace_final_state=in_place)
    assert_matches(got, expected)
    assert got[1] is states if in_place else same_bits(states, before)


def test_a_batch_of_decodes_alone_changes_nothing():
    x, pool = draw(tokens=0)
    before, prefix = pool.clone(), {"cu_seqlens": ints([0, 1, 2]), "num_decodes": 2, "num_decode_tokens": 2}
    out, state = opt_vk(**x, **prefix, initial_state=pool, output_final_state=True, initial_state_indices=ints([]))
    assert out.shape == x["v"].shape
    assert same_bits(state, before)


def test_plain_states_are_only_read_unless_the_final_ones_are_asked_for():
    x, states = draw(batch=3)
    before = states.clone()
    out, state = opt_vk(**x, initial_state=states, inplace_final_state=True)
    assert state is None
    assert same_bits(states, before)
    assert_close(out, fd.reference(**x, state=states, l2norm=False)[0], HALF_TOLERANCE)


@pytest.mark.parametrize(
    "choice",
    [
        {"use_chunk_hip": True},
        {"use_chunk_flydsl": True, "use_prepare_flydsl": True},
        {"use_exp2": False, "snapshot_dtype": torch.float32},
        {"seq_lens_cpu": LENGTHS, "prefill_metadata": object()},
    ],
    ids=lambda choice: next(iter(choice)),
)
def test_every_choice_of_kernels_gives_the_same_bits(choice):
    x, states = draw()
    x |= {"initial_state": states, "output_final_state": True, "cu_seqlens": ints(offsets(LENGTHS))}
    assert all(map(same_bits, opt_vk(**x, **choice), opt_vk(**x)))


def pooled_call():
    x, pool = draw(states=6)
    prefix = {"cu_seqlens": ints(offsets(DECODES + LENGTHS)), "num_decodes": 2, "num_decode_tokens": 4}
    return x | prefix | {"initial_state": pool, "output_final_state": True, "initial_state_indices": ints(SLOTS)}


@pytest.mark.slow
def test_it_traces_whole_without_reading_a_value():
    eager, traced = pooled_call(), pooled_call()
    compiled = torch.compile(opt_vk, backend="eager", fullgraph=True)
    assert all(map(same_bits, compiled(**traced), opt_vk(**eager)))


@pytest.mark.gpu
def test_it_never_syncs():
    call = pooled_call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _ = opt_vk(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("g", lambda x: {"g": None}, TypeError),
        ("beta", lambda x: {"beta": None}, TypeError),
        ("g", lambda x: {"g": x["g"][..., None].expand(-1, -1, -1, 16)}, ValueError),
        ("q", lambda x: {"q": x["q"][0]}, ValueError),
        ("o", lambda x: {"o": torch.empty_like(x["v"][:, 1:])}, ValueError),
        ("state_dtype", lambda x: {"state_dtype": torch.float16}, ValueError),
        ("state_dtype", lambda x: {"state_dtype": torch.bfloat16}, ValueError),
        ("snapshot_dtype", lambda x: {"snapshot_dtype": torch.int8}, ValueError),
        ("num_decodes", lambda x: {"cu_seqlens": None}, ValueError),
        ("num_decodes", lambda x: {"num_decodes": 6}, ValueError),
        ("num_decode_tokens", lambda x: {"num_decode_tokens": -1}, ValueError),
        ("initial_state", lambda x: {"initial_state": x["initial_state"].mT}, ValueError),
        ("initial_state", lambda x: {"initial_state_indices": None, "inplace_final_state": True}, ValueError),
        ("initial_state_indices", lambda x: {"initial_state": None}, ValueError),
        ("initial_state_indices", lambda x: {"initial_state_indices": ints([1, 3, *SLOTS])}, ValueError),
        ("initial_state_indices", lambda x: {"output_final_state": False}, ValueError),
        ("inplace_final_state", lambda x: {"inplace_final_state": False}, ValueError),
        ("head_first", lambda x: {"head_first": False}, TypeError),
    ],
)
def test_bad_input_is_named_before_the_pool_changes(name, change, error):
    call = pooled_call()
    before = call["initial_state"].clone()
    with pytest.raises(error, match=f"^{name} |'{name}'"):
        opt_vk(**call | change(call))
    assert same_bits(call["initial_state"], before)
