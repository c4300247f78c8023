"""A layer loaded from one of FLA gives that layer's results. Without a card, FLA's kernels run in the interpreter."""

import importlib

import pytest
import torch
from harness import FP32_TOLERANCE, TF32_TOLERANCE, assert_close
from torch import nn

import flashdelta as fd

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore:ShortConvolution is crucial")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = TF32_TOLERANCE if DEVICE == "cuda" else FP32_TOLERANCE
GDN, KDA, GDN2 = "GatedDeltaNet", "KimiDeltaAttention", "GatedDeltaNet2"
SMALL = {"head_dim": 16, "num_heads": 2, "expand_v": 1}
OTHER = {"num_v_heads": 4, "expand_v": 2, "conv_size": 3, "conv_bias": True, "allow_neg_eigval": True, "norm_eps": 0.01}
load = fd.GatedDeltaLayer.from_module


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    pytest.importorskip("fla.layers", reason="needs flash-linear-attention, since fla-core has no layers")
    monkeypatch.setenv("FLA_FLASHDELTA", "0")
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0])  # timing needs a card


def fla_layer(name, **settings):
    """With every parameter random, and a decay slow enough that a wrong state shows in later tokens."""
    torch.manual_seed(0)
    module = getattr(importlib.import_module("fla.layers"), name)(hidden_size=24, layer_idx=0, **settings)
    for path, parameter in module.requires_grad_(False).named_parameters():
        parameter.normal_(-3.0 if path == "dt_bias" else 0.0, 0.3)
    return module.to(DEVICE).eval()


@torch.no_grad()
def assert_same_results(module, lengths):
    layer, theirs = load(module), importlib.import_module("fla.models.utils").Cache()
    ours = layer.new_cache(1)
    for length in lengths:
        hidden = torch.randn(1, length, 24, device=DEVICE)
        expected = module(hidden, past_key_values=theirs, use_cache=True)[0]
        assert_close((layer.decode if length == 1 else layer.prefill)(hidden, ours), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (GDN, {}),
        (GDN, OTHER | {"output_gate_activation": "sigmoid"}),
        (KDA, {}),
        (KDA, OTHER | {"lower_bound": -5.0, "safe_gate": True}),
        (GDN2, {}),
        (GDN2, OTHER),
    ],
    ids=lambda value: value if isinstance(value, str) else "other" if value else "usual",
)
def test_prefill_and_decode_give_its_results(name, settings):
    assert_same_results(fla_layer(name, **SMALL | settings), lengths=(5, 1, 3, 1))


class LoopIndex(int):
    """FLA's scan casts its loop index, which in the interpreter is a plain integer."""

    def to(self, _):
        return self


@pytest.fixture
def mended_interpreter(monkeypatch):
    from flashdelta.backends.triton.interpreter import boolean_comparisons

    if DEVICE == "cpu":
        scan = importlib.import_module("fla.ops.common.chunk_delta_h")
        monkeypatch.setattr(scan, "range", lambda *bounds: map(LoopIndex, range(*bounds)), raising=False)
    with boolean_comparisons():
        yield


@pytest.mark.parametrize(
    ("name", "settings"), [(GDN, {}), (KDA, {"lower_bound": -2.0}), (GDN2, {})], ids=[GDN, KDA, GDN2]
)
@pytest.mark.usefixtures("mended_interpreter")
def test_a_prompt_long_enough_for_its_chunked_kernels(name, settings):
    assert_same_results(fla_layer(name, **SMALL | {"num_heads": 1} | settings), lengths=(66, 1))


def test_the_default_head_sizes_of_gdn():
    module = fla_layer(GDN, num_heads=1)
    assert (module.head_k_dim, module.head_v_dim) == (256, 512)
    assert_same_results(module, lengths=(2, 1))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        *((name, {"use_short_conv": False}, "no short convolution") for name in (GDN, KDA, GDN2)),
        (GDN, {"use_gate": False}, "no output gate"),
        (GDN, {"expand_v": 33}, "value_dim must be from 1 to 512"),
        (KDA, {"conv_size": 5}, "conv_width must be from 2 to 4"),
    ],
)
def test_an_option_that_cannot_be_reproduced_is_named(name, settings, cause):
    with pytest.raises(ValueError, match=cause):
        load(fla_layer(name, **SMALL | settings))


def test_a_changed_part_is_named():
    longer, linear = fla_layer(KDA, **SMALL), fla_layer(KDA, **SMALL)
    longer.f_proj.append(nn.Tanh())
    with pytest.raises(ValueError, match=r"no place for its f_proj\.2"):
        load(longer)
    linear.k_conv1d.activation = None
    with pytest.raises(ValueError, match="convolution's activation is None"):
        load(linear)


def test_a_related_layer_is_refused():
    with pytest.raises(TypeError, match=r"^cannot load a fla\.layers\.gated_deltaproduct"):
        load(fla_layer("GatedDeltaProduct", **SMALL))
