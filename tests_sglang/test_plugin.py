"""When the plugin takes over, what it leaves to SGLang, and what it says."""

import functools
import logging
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
import torch
from engine import serving
from models import STOCK, Model, each_rule
from sglang.srt import plugins
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry

from flashdelta.adapters.sglang import backends, refusals, takeover

FACTORY = "_create_linear_attention_backend"


@pytest.fixture
def said(caplog):
    """The plugin's messages at one level."""
    caplog.set_level(logging.INFO, "flashdelta.sglang")
    backends._warn_once.cache_clear()
    return lambda level: [r.message for r in caplog.records if r.name == "flashdelta.sglang" and r.levelname == level]


@pytest.fixture
def start(monkeypatch):
    """Loads the plugins as a new process would, and says whether ours hooked anything."""
    stock = getattr(attention_registry, FACTORY).__wrapped__
    monkeypatch.setattr(attention_registry, FACTORY, stock)
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())

    def load(switch):
        monkeypatch.setenv("FLASHDELTA_SGLANG", switch)
        plugins.load_plugins()
        return getattr(attention_registry, FACTORY) is not stock

    return load


def built(model):
    with model.runner() as runner:
        return model.backend(runner).linear_attn_backend


@pytest.mark.parametrize(("switch", "hooks"), [("1", True), ("0", False), ("", False)])
def test_one_variable_switches_it_on(start, switch, hooks):
    assert start(switch) == hooks


def test_a_misspelt_switch_stops_the_process(start):
    with pytest.raises(SystemExit, match="FLASHDELTA_SGLANG must be 0 or 1"):
        start("yes")


def test_a_missing_hook_stops_the_process(start, monkeypatch):
    monkeypatch.delattr(attention_registry, FACTORY)
    with pytest.raises(SystemExit, match=FACTORY):
        start("1")


def test_a_failure_while_taking_over_stops_the_engine(monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", "sm90")
    with pytest.raises(Exception, match="sm90"):
        built(Model("gdn", head_dim=24))


@pytest.mark.parametrize("version", ["0.5.23", "1.1.0", "1.01.0"])
def test_another_release_is_left_alone(start, said, monkeypatch, version):
    monkeypatch.setattr(sglang, "__version__", version)
    assert not start("1")
    assert said("WARNING") == [f"flashdelta leaves SGLang alone: it knows SGLang 1.0, and this is {version}"]


@each_rule
def test_the_log_says_what_runs(rule, said):
    built(Model(rule))
    assert said("INFO") == [f"flashdelta runs the extend, decode and verify of {STOCK[rule].__name__}, in 2 layers"]
    assert not said("WARNING")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"settings": {"enable_deterministic_inference": True}}, "--enable-deterministic-inference"),
        ({"settings": {"enable_torch_compile": True}}, "torch.compile"),
        (
            {"settings": {"cuda_graph_config": CudaGraphConfig(prefill=PhaseConfig(backend=Backend.TC_PIECEWISE))}},
            "torch.compile",
        ),
        ({"settings": {"enable_nvidia_megakernel": True}}, "--enable-nvidia-megakernel"),
        ({"settings": {"cpu_offload_gb": 1}}, "--cpu-offload-gb"),
        ({"config": {"gdn_round_beta_to_input_dtype": True}}, "beta"),
        ({"head_dim": 272}, "larger than 256 x 512"),
        ({"conv_width": 5}, "width"),
        ({"activation": None}, "not SiLU"),
    ],
)
def test_what_is_left_alone(options, reason, said):
    assert type(built(Model("gdn", **options))) is STOCK["gdn"]
    (warning,) = said("WARNING")
    assert reason in warning and not said("INFO")


def test_another_platform_is_left_alone(said, monkeypatch):
    monkeypatch.setattr(refusals, "is_cuda", lambda: False)
    assert type(built(Model("kda"))) is STOCK["kda"]
    assert "CUDA" in said("WARNING")[0]


def test_states_that_lie_outside_the_pool_are_left_alone(said, monkeypatch):
    monkeypatch.setattr(STOCK["kda"], "_can_fuse_accept_state", lambda *_: True)
    assert type(built(Model("kda", drafts=3))) is STOCK["kda"]
    assert "outside the pool" in said("WARNING")[0]


def test_another_plugins_hook_is_not_bypassed(said, monkeypatch):
    stock = STOCK["gdn"].forward_decode
    monkeypatch.setattr(STOCK["gdn"], "forward_decode", functools.wraps(stock)(lambda *args: stock(*args)))
    assert type(built(Model("gdn"))) is STOCK["gdn"]
    assert "another plugin" in said("WARNING")[0]


def test_a_subclass_is_left_alone(said):
    class Other(STOCK["gdn"]):
        pass

    with Model("gdn").runner() as runner:
        assert type(getattr(attention_registry, FACTORY)(runner, Other)) is Other
    assert "leaves Other alone" in said("WARNING")[0]


def test_a_draft_model_without_these_layers_gives_no_warning(said):
    with (model := Model("gdn")).runner() as runner:
        runner.model = torch.nn.Linear(1, 1)
        assert type(model.backend(runner).linear_attn_backend) is STOCK["gdn"]
    assert not said("WARNING")


@each_rule
@pytest.mark.parametrize(
    "options",
    [
        {"pool": {"enable_linear_replayssm": True}},
        {"pool": {"enable_linear_replayssm_spec": True}, "drafts": 4},
        {"drafts": 65},
    ],
    ids=["replay", "replay-spec", "65-drafts"],
)
def test_steps_that_we_do_not_serve_go_to_sglang(rule, options, said):
    with serving(Model(rule, **options)) as engine:
        backend, layer = engine.ours.linear_attn_backend, engine.layers[0]
        with mock.patch.multiple(STOCK[rule], forward_extend=mock.DEFAULT, forward_decode=mock.DEFAULT) as stock:
            engine.extend([engine.arrive()], [70], track=[64])
            verify = SimpleNamespace(forward_mode=ForwardMode.TARGET_VERIFY)
            for name, method in stock.items():
                assert getattr(backend, name)(layer, verify, 1, 2, 3, q=None) is method.return_value
                method.assert_called_once_with(layer, verify, 1, 2, 3, q=None)
    assert said("INFO") == [f"flashdelta runs the extend of {STOCK[rule].__name__}, in 2 layers"]
    assert "leaves the decode and verify" in said("WARNING")[0]


@each_rule
@pytest.mark.parametrize("method", ["forward_extend", "forward_decode"])
@pytest.mark.parametrize(
    ("fields", "keywords", "reason"),
    [
        ({}, {"beta_scale": 2}, "the unknown keywords ['beta_scale']"),
        ({"multi_item_delimiter_indices": []}, {}, "multi-item scoring"),
        ({"forward_mode": ForwardMode.DRAFT_EXTEND_V2}, {}, "a draft model's extend"),
        ({"ragged_verify_layout": object()}, {}, "trees of several sizes"),
    ],
)
def test_calls_that_we_do_not_serve_reach_sglang_whole(rule, method, fields, keywords, reason, said):
    backend = built(Model(rule, drafts=5, topk=2))
    usual = {"forward_mode": ForwardMode.EXTEND, "multi_item_delimiter_indices": None, "ragged_verify_layout": None}
    arguments = "layer", SimpleNamespace(**usual | fields), "mixed_qkv", "a", "b"
    with mock.patch.object(STOCK[rule], method) as stock:
        for _ in range(2):
            assert getattr(backend, method)(*arguments, **keywords) is stock.return_value
    assert stock.call_args_list == [mock.call(*arguments, **keywords)] * 2
    assert said("WARNING") == [f"flashdelta hands calls with {reason} to SGLang's own kernels"]


@each_rule
def test_a_server_without_scratch_for_drafts_starts(rule):
    """As one that only prefills does."""
    with serving(Model(rule, drafts=4, pool={"allocate_intermediate_ssm": False})) as engine:
        assert engine.ours.linear_attn_backend.serves_steps
        engine.extend([engine.arrive()], [5])


@each_rule
def test_sglang_plans_for_no_prefill_kernel_that_we_replace(rule):
    with (model := Model(rule)).runner() as runner:
        backend = model.backend(runner, stock=True).linear_attn_backend
        dispatcher = backend.kernel_dispatcher
        dispatcher.extend_kernel, dispatcher.prefill_backend = object(), LinearAttnKernelBackend.FLASHINFER
        takeover.take_over(backend, runner)
    assert (
        type(dispatcher.extend_kernel) is {"gdn": gdn_backend.TritonGDNKernel, "kda": kda_backend.TritonKDAKernel}[rule]
    )
    assert rule == "gdn" or dispatcher.prefill_backend.is_triton()


@each_rule
def test_each_layer_waits_until_its_states_are_loaded_from_the_host(rule):
    with serving(Model(rule)) as engine:
        requests, keys = [engine.arrive()], engine.runner.token_to_kv_pool
        keys.layer_transfer_counter = mock.Mock()
        keys.layer_router.load_parts_layer_wise()
        engine.extend(requests, [4])
        engine.decode(requests)
        assert keys.layer_transfer_counter.wait_until.call_args_list == [mock.call(1), mock.call(2)] * 2
        with mock.patch.object(backends, "capture_layer_wait") as in_graph:
            engine.extend(requests, [4], graph=True)
        assert in_graph.call_args_list[-2:] == [mock.call(1), mock.call(2)]
