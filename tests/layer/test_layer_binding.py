"""The layer binds its calls once for each cache, and again when a weight, a setting or the cache is replaced."""

import copy
import weakref

import pytest
import torch
from harness import same_bits

import flashdelta as fd
from flashdelta.layer import module

HIDDEN = 24


def make_layer(seed=0):
    torch.manual_seed(seed)
    return fd.GatedDeltaLayer(HIDDEN, key_heads=1, value_heads=2, key_dim=16, value_dim=8, conv_bias=True)


def load_other_weights(layer, **how):
    layer.load_state_dict(make_layer(seed=1).state_dict(), **how)


def swap_to_half(layer):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        layer.half()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = {
    "to": lambda layer: layer.to(torch.bfloat16).to(torch.float16),
    "swap": swap_to_half,
    "load": load_other_weights,
    "assign": lambda layer: load_other_weights(layer, assign=True),
    "no bias": lambda layer: setattr(layer, "conv_bias", None),
    "eps": lambda layer: setattr(layer, "norm_eps", 1.0),
    "bound": lambda layer: setattr(layer, "lower_bound", -5.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_layer_equals_a_copy_that_has_never_run(change):
    layer, hidden = make_layer(), torch.randn(2, HIDDEN)
    cache = layer.new_cache(2)
    layer.decode(hidden, cache)
    unchanged = layer.decode(hidden, copy.deepcopy(cache))
    change(layer)
    fresh, fresh_cache, hidden = copy.deepcopy(layer), copy.deepcopy(cache), hidden.to(layer.conv_weight.dtype)
    out = layer.decode(hidden, cache)
    assert same_bits(out, fresh.decode(hidden, fresh_cache))
    assert same_bits(cache.tensor, fresh_cache.tensor)
    assert not torch.equal(out.float(), unchanged)


def test_it_binds_once_for_each_cache_and_call(monkeypatch):
    bindings = []
    monkeypatch.setattr(module, "bind", lambda call, **fixed: bindings.append(call) or fd.bind(call, **fixed))
    layer = make_layer()
    caches = layer.new_cache(2), layer.new_cache(2, journal=4)
    for tokens in (1, 2, 3):
        for cache in caches:
            layer.prefill(torch.randn(2, tokens, HIDDEN), cache)
            layer.decode(torch.randn(2, tokens, HIDDEN), cache, check=True)
    assert bindings == [fd.prefill, fd.decode] * 2


def test_a_later_call_obeys_its_own_options_and_the_environment(monkeypatch):
    layer, hidden = make_layer(), torch.randn(1, HIDDEN)
    cache, outside = layer.new_cache(1), torch.tensor([5])
    layer.decode(hidden, cache, slots=outside, tolerate=fd.Fault.SLOT)
    with pytest.raises(ValueError, match=r"^slots\[0\] is 5"):
        layer.decode(hidden, cache, slots=outside)
    monkeypatch.setenv("FLASHDELTA_BACKEND", "sm90")
    with pytest.raises(fd.BackendError):
        layer.decode(hidden, cache)


@pytest.mark.parametrize("journal", [None, 4])
def test_a_dropped_cache_is_freed_at_once(journal):
    layer = make_layer()
    cache = layer.new_cache(2, journal=journal)
    layer.decode(torch.randn(2, HIDDEN), cache)
    memory = weakref.ref((cache.pool if journal else cache).tensor.untyped_storage())
    del cache
    assert memory() is None
