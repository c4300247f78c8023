"""A layer loaded from one of transformers gives that layer's results, or the load names what stands in its way."""

import subprocess
import sys

import pytest
import torch
import transformers
from harness import FP32_TOLERANCE, assert_close, same_bits
from small_models import MODELS, VOCABULARY, layer_of, new_cache, outputs_in_pieces, small_model
from torch import nn
from torch.nn.utils import parametrizations, prune

import flashdelta as fd
from flashdelta.adapters.transformers import patch, unpatch
from flashdelta.adapters.transformers.families import FAMILIES

load = fd.GatedDeltaLayer.from_module


def assert_same_results(module, tolerance=FP32_TOLERANCE):
    """A prompt, a step, a continued prompt and a step, each library with its own cache."""
    layer = load(module)
    hidden = torch.randn(2, 24, layer.hidden_size).to(layer.in_proj.weight.dtype)
    expected, cache = outputs_in_pieces(module, hidden, new_cache()), layer.new_cache(2)
    pieces = [(layer.decode if x.size(1) == 1 else layer.prefill)(x, cache) for x in hidden.split((2, 1, 20, 1), 1)]
    for got, want in zip(pieces, expected.split((2, 1, 20, 1), 1), strict=True):
        assert_close(got, want, tolerance)
    assert_close(layer(hidden), expected, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_its_own_results(family, monkeypatch):
    assert_same_results(layer_of(family, monkeypatch))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", {"linear_value_head_dim": 512, "hidden_act": "swish"}),
        ("qwen4_exp", {"output_gate_type": None}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("glm5_next", {"linear_lower_bound": None}),
        ("bailing_hybrid", {"kda_safe_gate": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_options_are_carried_over(family, settings, monkeypatch):
    assert_same_results(layer_of(family, monkeypatch, **settings))


def test_a_convolution_s_bias_is_carried_over(monkeypatch):
    module = layer_of("qwen3_5", monkeypatch)
    module.conv1d.bias = nn.Parameter(torch.randn(module.conv_dim), requires_grad=False)
    assert_same_results(module)


def test_each_weight_keeps_its_dtype(monkeypatch):
    module = layer_of("glm5_next", monkeypatch).bfloat16()
    module.conv1d.float()  # as GLM's checkpoints load
    layer = load(module)
    assert layer.in_proj.weight.dtype == layer.norm_weight.dtype == torch.bfloat16
    assert layer.conv_weight.dtype == layer.A_log.dtype == layer.dt_bias.dtype == torch.float32
    assert_same_results(module, 4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("family", MODELS)
def test_a_layer_of_a_model_that_has_run_loads(family, monkeypatch):
    model = small_model(family, monkeypatch)
    model(torch.randint(VOCABULARY, (1, 4)), output_hidden_states=True)  # which leaves hooks in the model
    module = next(part for part in model.modules() if type(part).__name__ == FAMILIES[family].layer)
    assert not any(parameter.requires_grad for parameter in load(module).parameters())
    with torch.no_grad():
        assert_same_results(module)


def test_the_weights_are_copies(monkeypatch):
    module, hidden = layer_of("kimi_linear", monkeypatch), torch.randn(1, 5, 32)
    layer = load(module)
    before = layer(hidden)
    for parameter in module.parameters():
        parameter.zero_()
    assert same_bits(layer(hidden), before)


def test_a_patched_layer_loads(monkeypatch):
    module, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(1, 5, 32)
    expected = module(hidden)
    patch()
    try:
        assert_close(load(module)(hidden), expected, FP32_TOLERANCE)
    finally:
        unpatch()


def test_a_layer_that_accelerate_placed_loads_unless_it_is_offloaded(monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    placed, offloaded = layer_of("qwen3_5", monkeypatch), layer_of("qwen3_5", monkeypatch)
    for part in placed.modules():
        hooks.add_hook_to_module(part, hooks.AlignDevicesHook("cpu"))
    assert_same_results(placed)
    hooks.attach_align_device_hook(offloaded, "cpu", offload=True)
    with pytest.raises(ValueError, match="meta device: it is offloaded"):
        load(offloaded)


def test_lora_is_refused_until_it_is_merged(monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["in_proj_z"], init_lora_weights=False)
    tuned = peft.LoraModel(layer_of("qwen3_5", monkeypatch), config, "default")
    with pytest.raises(ValueError, match=r"in_proj_z is wrapped.*peft"):
        load(tuned.model)
    assert_same_results(tuned.merge_and_unload())


class QuantisedLinear(nn.Linear):
    """The form that bitsandbytes gives a projection."""


class QuantisedTensor(torch.Tensor):
    """The form that torchao gives a weight."""


def put(path, make):
    def change(module):
        owner, _, name = path.rpartition(".")
        owner = module.get_submodule(owner)
        setattr(owner, name, make(getattr(owner, name, None)))

    return change


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


CHANGES = {
    "q_proj is wrapped.*Sequential": put("q_proj", nn.Sequential),
    "o_proj is wrapped, quantised.*QuantisedLinear": put("o_proj", lambda _: QuantisedLinear(16, 32, bias=False)),
    "b_proj is wrapped.*ParametrizedLinear": lambda module: parametrizations.weight_norm(module.b_proj),
    "conv1d is wrapped": put("conv1d", nn.Sequential),
    "o_norm is wrapped.*RMSNorm": put("o_norm", lambda _: nn.RMSNorm(8)),
    "forget_gate is wrapped": put("forget_gate", nn.Sequential),
    "k_proj.weight is a .*QuantisedTensor": put("k_proj.weight", lambda w: frozen(w.as_subclass(QuantisedTensor))),
    "v_proj.weight is torch.int8": put("v_proj.weight", lambda w: frozen(w.to(torch.int8))),
    "is torch.float64": nn.Module.double,
    "several dtypes": lambda module: module.q_proj.half(),
    "meta device": lambda module: module.to("meta"),
    r"g_a_proj.weight has shape \[4, 32\]": put("g_a_proj", lambda _: nn.Linear(32, 4, bias=False)),
    "no place for its q_proj.bias": put("q_proj.bias", lambda _: frozen(torch.ones(16))),
    "no place for its forget_gate.f_b_proj.bias": put("forget_gate.f_b_proj.bias", lambda _: frozen(torch.ones(16))),
    "no place for its skip": put("skip", lambda _: frozen(torch.ones(2))),
    "no place for its v_proj.scale": lambda module: module.v_proj.register_buffer("scale", torch.ones(())),
    "no place for its dropout": put("dropout", lambda _: nn.Dropout()),
    "it has no b_proj": lambda module: delattr(module, "b_proj"),
    "it has a forward hook": lambda module: module.register_forward_hook(lambda _, __, out: 2 * out),
    "k_proj has a forward hook": lambda module: prune.l1_unstructured(module.k_proj, "weight", 0.5),
    "o_norm has a replaced forward": put("o_norm.forward", lambda _: torch.mul),
    "convolution's activation is 'gelu'": put("activation", lambda _: "gelu"),
    "output gate's activation is 'tanh'": put("o_norm.activation", lambda _: "tanh"),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_what_cannot_be_reproduced_is_named(cause, monkeypatch):
    module = layer_of("kimi_linear", monkeypatch)
    CHANGES[cause](module)
    with pytest.raises(ValueError, match=f"^cannot load this KimiLinearDeltaAttention: .*{cause}"):
        load(module)


@pytest.mark.parametrize(
    ("settings", "name"), [({"linear_conv_kernel_dim": 5}, "conv_width"), ({"linear_key_head_dim": 264}, "key_dim")]
)
def test_a_size_beyond_the_kernels_is_named(settings, name, monkeypatch):
    with pytest.raises(ValueError, match=f"^{name} must be from"):
        load(layer_of("qwen3_5", monkeypatch, **settings))


def test_an_unknown_class_is_refused_even_under_a_known_name(monkeypatch):
    module = layer_of("qwen3_5", monkeypatch)
    module.__class__ = type(type(module).__name__, (type(module),), {"__module__": "transformers_modules.remote"})
    for unknown in (module, nn.Linear(2, 2), module.state_dict()):
        with pytest.raises(TypeError, match=f"^cannot load a .*{type(unknown).__name__}. The known classes"):
            load(unknown)


@pytest.mark.parametrize("version", ["5.16.1", "5.28.0.dev0"])
def test_an_unknown_release_warns(version, monkeypatch):
    module = layer_of("qwen3_5", monkeypatch)
    monkeypatch.setattr(sys.modules[transformers.__name__], "__version__", version)
    with pytest.warns(UserWarning, match=f"transformers 5.17 to 5.27, and this is {version}") as warned:
        load(module)
    assert warned[0].filename == __file__


@pytest.mark.slow
def test_the_loader_imports_neither_library():
    script = "import sys, flashdelta.layer.loading; print(sorted({'transformers', 'fla'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
