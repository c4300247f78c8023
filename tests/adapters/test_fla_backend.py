"""FLA's own functions, called as its layers call them, once flashdelta is registered with its dispatcher."""

import importlib
import inspect
import logging
import os
import subprocess
import sys

import pytest
import torch
from cases import make_case, token_inputs
from harness import DECODE_TOLERANCE, HALF_TOLERANCE, assert_close, same_bits

import flashdelta as fd
from flashdelta.adapters import fla as drop_ins
from flashdelta.adapters import fla_backend

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The public functions that reach a hook.
RULES = {
    "chunk_gated_delta_rule": "gdn",
    "chunk_kda": "kda",
    "fused_recurrent_kda": "kda",
    "fused_recurrent_gdn2": "gdn2",
}
HOOKS = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_kda_fwd", "fused_recurrent_gdn2_fwd"]
FELL_THROUGH = ("the next back end", None)


def find(name):
    rule = "gated_delta_rule" if "gated" in name else "gdn2" if "gdn2" in name else "kda"
    module = importlib.import_module(f"fla.ops.{rule}.{'chunk' if 'chunk' in name else 'fused_recurrent'}")
    return getattr(module, name)


@pytest.fixture
def dispatcher(monkeypatch):
    """FLA's dispatcher, which forgets what a test registers."""
    pytest.importorskip("fla", reason="needs fla-core")
    for name in HOOKS:
        find(name)
    module = importlib.import_module("fla.backends")
    for registry in (*module._operation_registries.values(), *module._function_registries.values()):
        monkeypatch.setattr(registry, "_backends", {})
    monkeypatch.setattr(fla_backend, "_registered", [])
    monkeypatch.delenv("FLA_FLASHDELTA", raising=False)
    return module


@pytest.fixture
def registered(dispatcher):
    """flashdelta, and behind it a back end that takes whatever falls through, so that FLA compiles nothing."""
    methods = dict.fromkeys(HOOKS, lambda *_, **__: FELL_THROUGH)
    catcher = type("Catcher", (dispatcher.BaseBackend,), {"backend_type": "catcher", **methods})
    for registry in (*dispatcher._operation_registries.values(), *dispatcher._function_registries.values()):
        registry.register(catcher())
    assert fla_backend.register() == HOOKS


def layer_call(name, device="cpu", *, packed=False, cached=True, bounded=False):
    """The keywords that FLA's layer passes to this function, and the same call to the reference."""
    rule, tokens = RULES[name], 70 if "chunk" in name else 3
    case = make_case(
        rule,
        shape=(1 if packed else 2, tokens),
        cu_seqlens=[0, 1, tokens] if packed else None,
        heads=(1, 2) if rule == "gdn" else (2, 2),
        dims=(128, 128) if device == "cuda" else (32, 16),
        gates="activated" if rule == "gdn2" else "bounded" if bounded else "softplus",
        gate_dtype=torch.float32 if rule == "gdn2" else torch.bfloat16,
        state="tensor" if cached else None,
        layout="kv" if rule == "gdn2" else "vk",
        device=device,
    )
    keywords = token_inputs(case) | {"initial_state": case["state"], "cu_seqlens": case.get("cu_seqlens")}
    keywords |= {"output_final_state": cached, "use_qk_l2norm_in_kernel": True}
    if rule == "gdn2":
        keywords["b"] = keywords.pop("beta")
        return keywords, case
    gates = case["gates"]
    keywords |= {"A_log": torch.nn.Parameter(gates.A_log), "dt_bias": torch.nn.Parameter(gates.dt_bias.flatten())}
    keywords |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": False}
    keywords |= {"state_v_first": True} | ({"lower_bound": gates.lower_bound} if rule == "kda" else {})
    return keywords | ({"safe_gate": bounded} if name == "chunk_kda" else {}), case


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, {}) for name in RULES),
        ("chunk_gated_delta_rule", {"packed": True, "cached": False}),
        ("chunk_kda", {"packed": True, "bounded": True}),
        ("fused_recurrent_kda", {"packed": True, "bounded": True, "cached": False}),
    ],
    ids=str,
)
def test_a_layers_call_is_served(name, form, device):
    keywords, case = layer_call(name, device, **form)
    with torch.no_grad():
        out, state = find(name)(**keywords)
    expected_out, expected_state = fd.reference(**case)
    tolerance = HALF_TOLERANCE if "chunk" in name else DECODE_TOLERANCE
    assert out.dtype == case["v"].dtype
    assert_close(out.flatten(0, 1), expected_out.flatten(0, 1), tolerance)
    if keywords["output_final_state"]:
        assert_close(state, expected_state, tolerance)
    else:
        assert state is None


@pytest.mark.usefixtures("dispatcher")
@pytest.mark.parametrize("name", [*RULES, "chunk_gdn2", "fused_recurrent_gated_delta_rule"])
def test_a_drop_in_has_flas_parameters_in_order_with_their_defaults(name):
    theirs, ours = (
        [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        for function in (find(name), getattr(drop_ins, name))
    )
    is_older = name == "chunk_gated_delta_rule" and sys.modules["fla"].__version__ == "0.6.0"
    assert theirs == (ours[:-4] if is_older else ours)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
@pytest.mark.parametrize(
    "options",
    [
        {"return_intermediate_states": True, "chunk_size": 32},
        {"return_intermediate_states": True, "use_graph": True, "max_num_seqs": 2},
        {"disable_recompute": True},
    ],
    ids="+".join,
)
def test_a_prefills_options_are_served_where_this_release_has_them(name, options):
    keywords = layer_call(name, packed=True)[0] | options
    with torch.no_grad():
        results, expected = find(name)(**keywords), getattr(drop_ins, name)(**keywords)
    if "disable_recompute" in inspect.signature(find(name)).parameters:
        assert all(same_bits(*pair) for pair in zip(results, expected, strict=True))
    else:
        assert results == FELL_THROUGH


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("name", ["chunk_kda", "fused_recurrent_kda"])
def test_a_kda_gate_without_a_rate_is_served(name):
    keywords, _ = layer_call(name)
    with torch.no_grad():
        results, expected = (find(name)(**keywords | {"A_log": A_log}) for A_log in (None, torch.zeros(2)))
    assert all(map(same_bits, results, expected))


def test_a_parameter_that_a_later_release_adds_falls_through_once_it_is_used(dispatcher, monkeypatch):
    def chunk_kda(q, k, v, g, beta, window=None, *others, **kwargs):
        return FELL_THROUGH

    signature = inspect.signature(find("chunk_kda"))
    parameters = list(signature.parameters.values())
    parameters.insert(5, inspect.signature(chunk_kda).parameters["window"])
    chunk_kda.__signature__ = signature.replace(parameters=parameters)
    monkeypatch.setattr(dispatcher, "_function_registries", dict(dispatcher._function_registries))
    monkeypatch.setattr("fla.ops.kda.chunk.chunk_kda", dispatcher.dispatch(chunk_kda))
    assert fla_backend.register() == HOOKS
    keywords, case = layer_call("chunk_kda")
    inputs = [keywords.pop(name) for name in ("q", "k", "v", "g", "beta")]
    with torch.no_grad():
        assert find("chunk_kda")(*inputs, 16, **keywords) == FELL_THROUGH
        out, _ = find("chunk_kda")(*inputs, None, 0.5, **keywords)
    assert_close(out, fd.reference(**case, scale=0.5)[0], HALF_TOLERANCE)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", RULES)
def test_a_call_that_needs_gradients_falls_through(name, device):
    keywords, _ = layer_call(name, device)
    keywords["v"].requires_grad_()
    assert find(name)(**keywords) == FELL_THROUGH


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("chunk_gated_delta_rule", {"cp_context": object()}),
        ("chunk_gated_delta_rule", {"head_first": True}),
        ("chunk_gated_delta_rule", {"g": None}),
        ("chunk_gated_delta_rule", {"v": torch.zeros(2, 70, 2, 16)}),
        ("chunk_gated_delta_rule", {"v": torch.zeros(2, 70, 2, 513).bfloat16(), "initial_state": None}),
        ("chunk_gated_delta_rule", {"g": torch.zeros(2, 70, 2, 32), "dt_bias": None}),
        ("chunk_kda", {"an_option_of_the_future": 1}),
        ("fused_recurrent_kda", {"beta": torch.zeros(2, 3, 2, 16)}),
        ("fused_recurrent_kda_fwd", {"ssm_state_indices": torch.tensor([1, 0])}),
        ("fused_recurrent_gdn2_fwd", {"num_accepted_tokens": torch.tensor([1, 1])}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_an_unserved_call_falls_through(name, change):
    keywords, _ = layer_call(name.removesuffix("_fwd"))
    with torch.no_grad():
        assert find(name)(**keywords)[0] is not FELL_THROUGH[0]
        assert find(name)(**keywords | change) == FELL_THROUGH


@pytest.mark.usefixtures("registered")
def test_the_launcher_updates_its_states_in_place_by_default_and_fills_out():
    keywords, case = layer_call("fused_recurrent_kda")
    (expected_out, expected_state), out = fd.reference(**case), torch.empty_like(case["v"])
    positional = [keywords.pop(name) for name in ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state")]
    with torch.no_grad():
        results = find("fused_recurrent_kda_fwd")(*positional, **keywords | {"output_final_state": False}, out=out)
    assert results[0] is out and results[1] is case["state"]
    assert_close(out, expected_out, DECODE_TOLERANCE)
    assert_close(case["state"], expected_state, DECODE_TOLERANCE)


@pytest.mark.usefixtures("registered")
def test_an_out_that_is_an_input_falls_through():
    keywords, _ = layer_call("fused_recurrent_kda")
    with torch.no_grad():
        assert find("fused_recurrent_kda_fwd")(**keywords, out=keywords["v"]) == FELL_THROUGH


@pytest.mark.usefixtures("registered")
def test_the_environment_switches_it_off(monkeypatch):
    monkeypatch.setenv("FLA_FLASHDELTA", "0")
    with torch.no_grad():
        assert all(find(name)(**layer_call(name)[0]) == FELL_THROUGH for name in RULES)


def test_it_says_once_what_it_took_over(dispatcher, caplog):
    with caplog.at_level(logging.INFO, "flashdelta"):
        assert fla_backend.register() == fla_backend.register() == HOOKS
    (message,) = (record.getMessage() for record in caplog.records if record.name.startswith("flashdelta"))
    assert all(name in message for name in HOOKS)


def test_an_unknown_version_is_left_alone(dispatcher, monkeypatch):
    monkeypatch.setattr("fla.__version__", "0.7.0")
    with pytest.warns(UserWarning, match=r"leaves FLA 0\.7\.0"):
        assert fla_backend.register() == []
    registries = *dispatcher._operation_registries.values(), *dispatcher._function_registries.values()
    assert not any(registry._backends for registry in registries)


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("fate", ["undispatched", "removed"])
def test_a_hook_that_does_not_take_is_not_reported(dispatcher, name, fate, monkeypatch):
    function = find(name)
    if fate == "removed":
        monkeypatch.delattr(sys.modules[function.__module__], name)
    else:
        monkeypatch.setattr(sys.modules[function.__module__], name, inspect.unwrap(function))
    with pytest.warns(UserWarning, match=f"leaves {name} to FLA"):
        assert fla_backend.register() == [hook for hook in HOOKS if hook != name]


def test_it_registers_while_switched_off(dispatcher, monkeypatch):
    monkeypatch.setenv("FLA_FLASHDELTA", "0")
    assert fla_backend.register() == HOOKS


@pytest.mark.usefixtures("dispatcher")
def test_a_disabled_dispatcher_is_left_alone():
    """FLA reads the variable on import."""
    program = "from flashdelta.adapters.fla_backend import register; print(register())"
    environment = os.environ | {"FLA_DISABLE_BACKEND_DISPATCH": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
    assert "FLA_DISABLE_BACKEND_DISPATCH is set" in done.stderr


def test_a_missing_fla_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ModuleNotFoundError, match="pip install fla-core"):
        fla_backend.register()


@pytest.mark.gpu
@pytest.mark.sweep
def test_its_intermediate_states_agree_with_flas(dispatcher):
    keywords = layer_call("chunk_kda", "cuda", packed=True)[0] | {"return_intermediate_states": True}
    with torch.inference_mode():
        theirs = find("chunk_kda")(**keywords)[2]
        fla_backend.register()
        ours = find("chunk_kda")(**keywords)[2]
    assert ours.dtype == theirs.dtype and not same_bits(ours, theirs)
    assert_close(ours[0], theirs[0], 2 * HALF_TOLERANCE + torch.finfo(torch.bfloat16).eps / 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["fused_recurrent_kda", "fused_recurrent_gdn2", pytest.param("chunk_gated_delta_rule", marks=pytest.mark.sweep)],
)
def test_it_agrees_with_the_kernels_that_it_replaces(dispatcher, name):
    keywords, _ = layer_call(name, "cuda")
    with torch.no_grad():
        theirs = find(name)(**keywords)
        fla_backend.register()
        ours = find(name)(**keywords)
    assert not same_bits(ours[1], theirs[1]), "the same kernel ran twice"
    # Each of the two is within one tolerance of the truth, and both outputs are rounded to bf16.
    tolerance = 2 * (HALF_TOLERANCE if "chunk" in name else DECODE_TOLERANCE)
    assert_close(ours[0], theirs[0], tolerance + torch.finfo(torch.bfloat16).eps / 2)
    assert_close(ours[1], theirs[1], tolerance)
