"""The FLA drop-ins keep FLA's signatures and conventions, and refuse what they do not serve."""

import inspect

import pytest
import torch
from torch.nn.functional import normalize, softplus

import flashdelta as fd
from flashdelta.adapters import fla

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RULES = {
    "chunk_gated_delta_rule": "gdn",
    "chunk_kda": "kda",
    "chunk_gdn2": "gdn2",
    "fused_recurrent_gated_delta_rule": "gdn",
    "fused_recurrent_kda": "kda",
    "fused_recurrent_gdn2": "gdn2",
}
PER_CHANNEL = [name for name, rule in RULES.items() if rule != "gdn"]
KDA = [name for name, rule in RULES.items() if rule == "kda"]
ONE_BETA = [name for name, rule in RULES.items() if rule != "gdn2"]

COMMON = "scale initial_state output_final_state use_qk_l2norm_in_kernel"
BETA = "use_beta_sigmoid_in_kernel allow_neg_eigval"
TRAINING = "safe_gate lower_bound disable_recompute return_intermediate_states"
PARAMETERS = {
    "chunk_gated_delta_rule": f"g beta {COMMON} {BETA} state_v_first cu_seqlens cu_seqlens_cpu chunk_indices "
    "cp_context return_intermediate_states disable_recompute use_graph max_num_seqs",
    "chunk_kda": f"g beta {COMMON} use_gate_in_kernel {BETA} {TRAINING} state_v_first cu_seqlens cu_seqlens_cpu "
    "cp_context use_graph max_num_seqs",
    "chunk_gdn2": f"g b w {COMMON} use_gate_in_kernel cu_seqlens cu_seqlens_cpu {TRAINING} state_v_first cp_context",
    "fused_recurrent_gated_delta_rule": f"g gk gv beta {COMMON} use_gate_in_kernel A_log dt_bias {BETA} "
    "state_v_first cu_seqlens",
    "fused_recurrent_kda": f"g beta A_log dt_bias {COMMON} use_gate_in_kernel {BETA} lower_bound state_v_first "
    "cu_seqlens",
    "fused_recurrent_gdn2": f"g b w A_log dt_bias {COMMON} use_gate_in_kernel lower_bound state_v_first cu_seqlens",
}


def draw(name, batch=2, tokens=21, key_dim=16, value_dim=8):
    """Keyword inputs for a drop-in, with unit keys and activated gates."""
    torch.manual_seed(0)
    rule, per_head = RULES[name], (batch, tokens, 4)
    x = {
        "q": torch.randn(batch, tokens, 2, key_dim),
        "k": normalize(torch.randn(batch, tokens, 2, key_dim), dim=-1),
        "v": torch.randn(*per_head, value_dim),
        "g": -0.2 * torch.rand(per_head if rule == "gdn" else (*per_head, key_dim)),
    }
    if rule == "gdn2":
        return x | {"b": torch.rand(*per_head, key_dim), "w": torch.rand(*per_head, value_dim)}
    return x | {"beta": torch.rand(per_head)}


def expected(x, **options):
    return fd.reference(*x.values(), **{"layout": "kv", "l2norm": False} | options)


def assert_matches(got, want, tolerance=1e-5):
    for actual, truth in zip(got, want, strict=True):
        assert actual.shape == truth.shape
        assert (actual - truth).norm() / truth.norm() < tolerance


def run(name, x, **options):
    return getattr(fla, name)(**x, output_final_state=True, **options)


@pytest.mark.parametrize("name", RULES)
def test_parameters_keep_their_positions(name):
    assert list(inspect.signature(getattr(fla, name)).parameters) == f"q k v {PARAMETERS[name]} kwargs".split()


def test_aliases():
    assert fla.chunk_gdn is fla.chunk_gated_delta_rule
    assert fla.fused_recurrent_gdn is fla.fused_recurrent_gated_delta_rule


@pytest.mark.parametrize("name", RULES)
def test_defaults_are_no_norm_activated_gates_and_no_final_state(name):
    x = draw(name)
    out, state = getattr(fla, name)(**x)
    assert state is None
    assert_matches([out], expected(x)[:1])


@pytest.mark.parametrize("name", RULES)
def test_a_serving_call_on_the_best_device(name):
    x = {key: t.to(DEVICE, torch.bfloat16) for key, t in draw(name, 1, 100, 128, 128).items()}
    state, offsets = torch.randn(2, 4, 128, 128, device=DEVICE), torch.tensor([0, 29, 100], device=DEVICE)
    before = state.clone()
    got = run(name, x, initial_state=state, cu_seqlens=offsets, use_qk_l2norm_in_kernel=True)
    assert [t.dtype for t in got] == [torch.bfloat16, torch.float32]
    assert torch.equal(state, before)
    assert_matches(got, expected(x, state=state, cu_seqlens=offsets, l2norm=True), 1e-2)


@pytest.mark.parametrize("name", RULES)
def test_scale_and_value_first_states(name):
    x, state = draw(name), torch.randn(2, 4, 8, 16)
    want = expected(x, state=state, layout="vk", scale=0.7)
    assert_matches(run(name, x, initial_state=state, scale=0.7, state_v_first=True), want)
    with pytest.warns(DeprecationWarning, match="transpose_state_layout") as warned:
        assert_matches(run(name, x, initial_state=state, scale=0.7, transpose_state_layout=True), want)
    assert warned[0].filename == __file__


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("name", RULES)
def test_softplus_gate(name, biased):
    x = draw(name)
    A_log, bias = torch.randn(4), torch.randn(x["g"].shape[2:]) * biased
    rate = A_log.exp() if RULES[name] == "gdn" else A_log.exp()[:, None]
    got = run(name, x, use_gate_in_kernel=True, A_log=A_log, dt_bias=bias.flatten() if biased else None)
    assert_matches(got, expected(x | {"g": -rate * softplus(x["g"] + bias)}))


@pytest.mark.parametrize("name", KDA)
def test_kdas_softplus_gate_has_a_rate_of_one_by_default(name):
    x, bias = draw(name), torch.randn(4, 16)
    got = run(name, x, use_gate_in_kernel=True, dt_bias=bias.flatten())
    assert_matches(got, expected(x | {"g": -softplus(x["g"] + bias)}))


@pytest.mark.parametrize("with_rate", [False, True])
@pytest.mark.parametrize("name", PER_CHANNEL)
def test_bounded_gate(name, with_rate):
    x = draw(name)
    A_log, bias = torch.randn(4) * with_rate, torch.randn(4, 16)
    gate = {"A_log": A_log if with_rate else None, "dt_bias": bias.flatten(), "lower_bound": -3.0}
    got = run(name, x, use_gate_in_kernel=True, **gate)
    assert_matches(got, expected(x | {"g": -3 * (A_log.exp()[:, None] * (x["g"] + bias)).sigmoid()}))


@pytest.mark.parametrize("name", PER_CHANNEL)
def test_gate_parameters_have_no_effect_on_an_activated_gate(name):
    x = draw(name)
    assert_matches(run(name, x, A_log=torch.randn(4), dt_bias=torch.randn(64), lower_bound=-3.0), expected(x))


@pytest.mark.parametrize("doubled", [False, True])
@pytest.mark.parametrize("name", ONE_BETA)
def test_beta_sigmoid(name, doubled):
    x = draw(name)
    got = run(name, x, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=doubled)
    assert_matches(got, expected(x | {"beta": x["beta"].sigmoid() * (1 + doubled)}))


def test_recurrent_gdn_without_gates_neither_decays_nor_damps():
    x = draw("fused_recurrent_gated_delta_rule")
    got = fla.fused_recurrent_gated_delta_rule(x["q"], x["k"], x["v"], output_final_state=True)
    assert_matches(got, expected(x | {"g": torch.zeros(2, 21, 4), "beta": torch.ones(2, 21, 4)}))


@pytest.mark.parametrize("with_g", [False, True])
def test_recurrent_gdn_decays_key_channels_by_gk(with_g):
    name = "fused_recurrent_gated_delta_rule"
    x, gk = draw(name), -torch.rand(2, 21, 4, 16)
    got = run(name, x if with_g else x | {"g": None}, gk=gk)
    assert_matches(got, expected(x | {"g": gk + x["g"][..., None] * with_g}))


@pytest.mark.parametrize(
    ("name", "hints"),
    [
        ("chunk_gated_delta_rule", {"chunk_size": 16, "chunk_indices": torch.tensor([[0, 0], [1, 0]])}),
        ("chunk_gated_delta_rule", {"disable_recompute": True, "use_graph": True, "max_num_seqs": 2}),
        ("chunk_kda", {"chunk_size": 32, "safe_gate": True, "use_graph": True, "max_num_seqs": 2}),
        ("chunk_gdn2", {"chunk_size": 64, "safe_gate": True, "disable_recompute": True}),
    ],
)
def test_hints_change_no_bit(name, hints):
    x, offsets = draw(name, batch=1), torch.tensor([0, 5, 21])
    hinted = run(name, x, cu_seqlens=offsets, cu_seqlens_cpu=offsets, **hints)
    assert all(map(torch.equal, hinted, run(name, x, cu_seqlens=offsets)))


RAW = {"use_gate_in_kernel": True, "A_log": torch.zeros(4)}
REFUSALS = [
    *((name, {"head_first": False}, TypeError, "head_first") for name in RULES),
    *((name, {"use_gate_in_kernel": True}, ValueError, "A_log") for name in RULES if name not in KDA),
    *((name, {"state_v_first": True, "transpose_state_layout": True}, ValueError, "not both") for name in RULES),
    *((name, {"cu_seqlens": torch.tensor([0, 21, 42])}, ValueError, "cu_seqlens") for name in RULES),
    *((name, {"allow_neg_eigval": True}, ValueError, "use_beta_sigmoid_in_kernel") for name in ONE_BETA),
    ("chunk_gated_delta_rule", {"cp_context": object()}, NotImplementedError, "cp_context"),
    ("chunk_gated_delta_rule", {"chunk_size": 128}, ValueError, "chunk_size"),
    ("chunk_gated_delta_rule", {"lower_bound": -5.0}, TypeError, "lower_bound"),
    ("chunk_gated_delta_rule", {"g": torch.zeros(2, 21, 4, 16)}, ValueError, "g must have shape"),
    ("chunk_kda", {"cp_context": object()}, NotImplementedError, "cp_context"),
    ("chunk_kda", {"chunk_size": 16}, ValueError, "chunk_size"),
    ("chunk_kda", {"g": torch.zeros(2, 21, 4)}, ValueError, "g must have shape"),
    ("chunk_kda", RAW | {"safe_gate": True}, ValueError, "lower_bound"),
    ("chunk_gdn2", RAW | {"safe_gate": True, "lower_bound": -6.0}, ValueError, "lower_bound"),
    ("chunk_gdn2", {"cp_context": object()}, NotImplementedError, "cp_context"),
    ("chunk_gdn2", {"chunk_size": 32}, ValueError, "chunk_size"),
    ("fused_recurrent_gated_delta_rule", {"gv": torch.zeros(2, 21, 4, 8)}, NotImplementedError, "gv"),
    ("fused_recurrent_gated_delta_rule", RAW | {"gk": torch.zeros(2, 21, 4, 16)}, NotImplementedError, "gk"),
    ("fused_recurrent_gated_delta_rule", RAW | {"g": None}, ValueError, "raw g"),
    ("fused_recurrent_gated_delta_rule", {"beta": torch.ones(2, 21, 4, 8)}, ValueError, "beta"),
    ("fused_recurrent_kda", {"ssm_state_indices": torch.arange(2)}, TypeError, "ssm_state_indices"),
    ("fused_recurrent_kda", {"q": torch.ones(2, 21, 2, 16, requires_grad=True)}, RuntimeError, "gradients"),
]


@pytest.mark.parametrize(("name", "options", "error", "message"), REFUSALS)
def test_refusals_name_the_option(name, options, error, message):
    with pytest.raises(error, match=message):
        run(name, draw(name) | options)


@pytest.mark.parametrize("name", RULES)
def test_the_environment_chooses_the_back_end(name, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", "abacus")
    with pytest.raises(ValueError, match=r"FLASHDELTA_BACKEND.*abacus"):
        run(name, draw(name))
