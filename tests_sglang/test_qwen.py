"""Qwen3.5's whole layer, whose norm the plugin takes."""

import functools

import pytest
import stand_ins
import torch
from engine import lifetime, serving
from models import VERIFIES, Model
from place import ON_CARD
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet

from flashdelta.adapters.sglang import backends
from flashdelta.adapters.sglang.qwen import run_stock, taken_norm

each_gate = pytest.mark.parametrize("gate", ["swish", "sigmoid"])


def count_norms(engine):
    """A list that grows with each call of SGLang's own norm."""
    calls = []
    for layer in engine.layers:
        layer.norm.register_forward_hook(lambda *_: calls.append(None))
    return calls


@each_gate
@pytest.mark.parametrize("name", ["gdn-tuples", "gdn-snapshots", "gdn-trees"])
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_every_phase_takes_the_norm(gate, name, graph):
    with serving(Model("gdn", drafts=5, qwen_gate=gate, **VERIFIES[name][1])) as engine:
        norms = count_norms(engine)
        lifetime(engine, graph=graph)
    assert not norms


def test_padding_for_data_parallelism():
    with serving(Model("gdn", drafts=5, tuples=True, qwen_gate="swish")) as engine:
        norms, requests = count_norms(engine), [engine.arrive(), engine.arrive(length=4)]
        engine.extend(requests, [65, 6], padding=2, spare_tokens=5)
        engine.decode(requests, padding=2, relabelled=True)
        engine.verify(requests, [2, 4], spare_tokens=3)
        engine.idle_verify(0)
    assert not norms


def test_a_norm_that_is_updated_or_replaced_while_serving():
    with serving(Model("gdn", qwen_gate="swish")) as engine:
        norms, requests = count_norms(engine), [engine.arrive(length=5)]
        engine.decode(requests)
        engine.layers[0].norm.weight.mul_(2)
        engine.layers[1].norm.weight = torch.nn.Parameter(engine.layers[1].norm.weight * 3)
        engine.decode(requests)
    assert not norms


def test_weights_keep_their_names():
    with (model := Model("gdn", qwen_gate="swish")).runner() as runner:
        names = list(runner.model.state_dict())
        model.backend(runner)
        assert list(runner.model.state_dict()) == names
        assert all(taken_norm(layer.attn) for layer in runner.model)


@each_gate
def test_a_call_that_goes_to_sglangs_kernels_gets_its_norm(gate, monkeypatch):
    monkeypatch.setattr(backends._FlashDelta, "_declines", lambda *_: True)
    if not ON_CARD:
        stand_ins.interpret_sglangs_kernels(monkeypatch)
    dtype = torch.bfloat16 if ON_CARD else torch.float16  # SGLang's prefill takes no fp32
    with serving(Model("gdn", dtype=dtype, drafts=5, tuples=True, qwen_gate=gate)) as engine:
        assert all(taken_norm(layer.attn) for layer in engine.layers)
        norms, requests = count_norms(engine), [engine.arrive(length=5), engine.arrive(length=2)]
        engine.extend(requests, [9, 2])
        engine.decode(requests)
        engine.verify(requests, [3, 0])
    assert len(norms) == 3 * len(engine.layers)


def test_another_plugins_hook_on_the_layer_is_not_bypassed(monkeypatch, caplog):
    stock = Qwen3_5GatedDeltaNet.forward
    monkeypatch.setattr(Qwen3_5GatedDeltaNet, "forward", functools.wraps(stock)(lambda *args: stock(*args)))
    with serving(Model("gdn", drafts=5, qwen_gate="swish")) as engine:
        norms = count_norms(engine)
        lifetime(engine)
    assert len(norms) == 3 * len(engine.layers)
    assert "leaves the norm of Qwen3.5's layers alone: another plugin" in caplog.text


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"pool": {"enable_linear_replayssm": True}}, "ReplaySSM"),
        ({"settings": {"forward_hooks": [{"target_modules": ["*.norm"]}]}}, "--forward-hooks"),
        ({"settings": {"debug_tensor_dump_output_folder": "dumps"}}, "tensor dumps"),
    ],
    ids=["replay", "hooks", "dumps"],
)
def test_settings_that_keep_sglangs_norm(options, reason, caplog):
    with serving(Model("gdn", qwen_gate="swish", **options)) as engine:
        norms = count_norms(engine)
        engine.extend([engine.arrive()], [70])
    assert len(norms) == len(engine.layers)
    assert reason in caplog.text


def test_an_output_of_sglangs_without_its_padding_tokens_is_padded():
    with serving(Model("gdn", qwen_gate="swish")) as engine:
        layer, norm = engine.layers[0].attn, engine.layers[0].norm
        like = {"dtype": norm.weight.dtype, "device": norm.weight.device}
        qkvz, ba = torch.randn(3, engine.model.channels + layer.v_dim, **like), torch.zeros(3, 2, **like)
        short = torch.randn(1, 2, layer.num_v_heads, layer.head_v_dim, **like)
        out = run_stock(lambda *_: short, layer, None, qkvz, ba, ba)
        assert out.size(1) == 3 and out[0, :2].all() and not out[0, 2].any()
