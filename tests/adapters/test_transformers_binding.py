"""A patched layer binds its calls once, and again when its weights or its cache's tensors are replaced."""

import copy
import weakref

import pytest
import torch
from small_models import VOCABULARY, error, layer_of, new_cache, small_model

import flashdelta as fd
from flashdelta.adapters.transformers import forward, patch, unpatch


@pytest.fixture
def bindings(monkeypatch):
    made = []
    monkeypatch.setattr(forward, "bind", lambda call, **fixed: made.append(call) or fd.bind(call, **fixed))
    with torch.no_grad():
        yield made
    unpatch()


def assign_other_weights(layer, cache):
    layer.load_state_dict({name: weight.flip(0) for name, weight in layer.state_dict().items()}, assign=True)


def give_new_data(layer, cache):
    layer._apply(lambda weight: weight.flip(0))  # as `to` does


CHANGES = {
    "assign": assign_other_weights,
    "to": give_new_data,
    "reorder": lambda layer, cache: cache.reorder_cache(torch.tensor([1, 1])),
    "hook": lambda layer, cache: layer.norm.register_forward_hook(lambda module, inputs, out: 2 * out),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_step_after_a_change_equals_the_stock_one(change, bindings, monkeypatch):
    layer, cache, hidden = layer_of("qwen3_5", monkeypatch), new_cache(), torch.randn(2, 8, 32)
    patch()
    for piece in hidden[:, :7].split((5, 1, 1), dim=1):
        layer(piece, cache)
    assert bindings == [fd.prefill, fd.decode]

    change(layer, cache)
    stock_cache = copy.deepcopy(cache)
    out = layer(hidden[:, 7:], cache)
    unpatch()
    assert error(out, layer(hidden[:, 7:], stock_cache)) < 1e-5
    assert error(cache.layers[0].recurrent_states[0], stock_cache.layers[0].recurrent_states[0]) < 1e-5


def test_beam_search_finds_the_stock_beams(bindings, monkeypatch):
    model, prompt = small_model("qwen3_5", monkeypatch), torch.randint(1, VOCABULARY, (1, 5))
    options = {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 3, "do_sample": False}
    stock = model.generate(prompt, **options)
    patch()
    assert torch.equal(model.generate(prompt, **options), stock)
    assert fd.decode in bindings


def test_tensors_that_a_cache_lets_go_of_are_freed_at_once(bindings, monkeypatch):
    layer, cache = layer_of("qwen3_5", monkeypatch), new_cache()
    patch()
    for tokens in (5, 1):
        layer(torch.randn(2, tokens, 32), cache)
    entry = cache.layers[0]
    memory = [weakref.ref(tensors[0].untyped_storage()) for tensors in (entry.recurrent_states, entry.conv_states)]
    for tensors in (entry.recurrent_states, entry.conv_states):
        tensors[0] = tensors[0].clone()  # as offloading does
    assert len(bindings) == 2
    assert not any(reference() for reference in memory)
