"""A patched model is traced, exported and transformed as PyTorch's own operations."""

import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

pytest.importorskip("transformers")

from small_models import VOCABULARY, count_calls, error, layer_of, new_cache, small_model

from flashdelta.adapters.transformers import families, patch

calls = pytest.fixture(count_calls, name="calls")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated"),
]


class Masked(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden, mask):
        return self.layer(hidden, None, mask)


class PromptAndStep(Masked):
    def forward(self, hidden, mask):
        cache = new_cache()
        self.layer(hidden[:, :-1], cache, mask[:, :-1])
        return self.layer(hidden[:, -1:], cache, mask[:, -1:]), cache.layers[0].recurrent_states[0]


def traced(module, inputs):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, inputs, check_trace=False), stored)
    return torch.jit.load(io.BytesIO(stored.getvalue()))


def exported(module, inputs, **options):
    program = torch.export.export(module, inputs, **options).run_decompositions()
    assert not any("flashdelta" in str(node.target) for node in program.graph.nodes)
    return program.module()


def strictly_exported(module, inputs):
    return exported(module, inputs, strict=True)


def made_fx(module, inputs):
    return make_fx(module)(*inputs)


@pytest.mark.parametrize("family", families.FAMILIES)
@torch.no_grad()
def test_a_traced_layer_gives_the_stock_result(family, monkeypatch, calls):
    layer, (example, hidden) = layer_of(family, monkeypatch), torch.randn(2, 2, 7, 32)
    stock = layer(hidden)
    patch()
    assert error(traced(layer, (example,))(hidden), stock) < 1e-5
    assert not calls


@pytest.mark.parametrize(
    ("family", "record"),
    [("qwen3_5", traced), ("kimi_linear", made_fx), ("kimi_linear", exported), ("qwen3_5", strictly_exported)],
)
@torch.no_grad()
def test_a_recorded_layer_reads_its_mask_when_it_runs(family, record, monkeypatch, calls):
    module, (example, hidden) = Masked(layer_of(family, monkeypatch)), torch.randn(2, 2, 7, 32)
    mask = torch.tensor([[1, 1, 0, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1]])
    patch()
    recorded = record(module, (example, torch.ones_like(mask)))
    assert not calls
    assert error(recorded(hidden, mask), module(hidden, mask)) < 1e-4


@torch.no_grad()
def test_a_trace_follows_the_cache(monkeypatch, calls):
    module, (example, hidden) = PromptAndStep(layer_of("qwen3_5", monkeypatch)), torch.randn(2, 2, 6, 32)
    mask = torch.tensor([[1, 1, 1, 0, 0, 1], [0, 1, 1, 1, 1, 0]])
    patch()
    recorded = traced(module, (example, torch.ones_like(mask)))
    torch.testing.assert_close(recorded(hidden, mask), module(hidden, mask), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_an_exported_model_gives_the_stock_logits(monkeypatch, calls):
    model, (example, tokens) = small_model("qwen3_5", monkeypatch), torch.randint(1, VOCABULARY, (2, 2, 7))
    options = {"attention_mask": (torch.arange(7) >= torch.tensor([[3], [0]])).long(), "use_cache": False}
    stock, keep = model(tokens, **options).logits, options["attention_mask"].bool()
    patch()
    assert error(exported(model, (example,), kwargs=options)(tokens, **options).logits[keep], stock[keep]) < 1e-5
    assert not calls


@torch.no_grad()
def test_function_transforms_give_the_stock_result(monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(2, 2, 5, 32)

    def results():
        with torch.autograd.forward_ad.dual_level():
            dual = layer(torch.autograd.forward_ad.make_dual(*hidden))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return tangent, torch.func.jvp(layer, (hidden[0],), (hidden[1],))

    stock = results()
    patch()
    torch.testing.assert_close(results(), stock)


def test_tensors_without_memory_give_shapes(monkeypatch, calls):
    layer = layer_of("qwen3_5", monkeypatch)
    patch()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(torch.empty(2, 5, 32), None, torch.ones(2, 5)).shape == (2, 5, 32)
    assert layer.to("meta")(torch.empty(2, 5, 32, device="meta"), new_cache()).shape == (2, 5, 32)
    assert not calls
