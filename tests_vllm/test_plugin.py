"""When the plugin takes a layer over, and what it says."""

import json
import logging
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import stand_ins
import vllm.logger
from models import LAYERS, Model
from vllm.logprobs import Logprob
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot

from flashdelta.adapters.vllm import plugin


@pytest.fixture
def log(caplog, monkeypatch):
    """The plugin's messages, from a logger that has forgotten what it said before."""
    vllm.logger._print_info_once.cache_clear()
    vllm.logger._print_warning_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return lambda: [(r.levelname, r.getMessage()) for r in caplog.records if r.name == plugin.LOGGER]


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "1")
    with mock.patch.object(plugin, "_register_on_first_use") as hook:
        yield hook


def class_of(model, config=None):
    with model.built(config) as (layer, _):
        return type(layer)


@pytest.mark.parametrize("family", LAYERS)
def test_it_says_once_what_it_took_over(family, log):
    (kind,) = {class_of(Model(family)) for _ in range(2)}
    assert kind is not LAYERS[family] and issubclass(kind, LAYERS[family])
    ((level, message),) = log()
    assert level == "INFO" and LAYERS[family].__name__ in message


def test_loading_it_again_changes_nothing(monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "1")
    before = PluggableLayer.__new__
    with stand_ins.named_cuda():
        plugin.register()
    assert PluggableLayer.__new__ is before


@pytest.mark.parametrize("version", ["0.32.1", "0.34.0", "0.330.0", "dev"])
def test_an_unknown_version_keeps_its_own_code(version, hook, log, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with stand_ins.named_cuda():
        plugin.register()
    ((level, message),) = log()
    assert level == "WARNING" and version in message and not hook.called


def test_another_platform_keeps_its_own_code(hook, log):
    plugin.register()
    ((level, message),) = log()
    assert level == "WARNING" and "CUDA" in message and not hook.called


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Model("qwen3_5", head_dim=320), "heads"),
        (Model("kimi_linear", conv_width=5), "width"),
        (Model("kimi_k3", num_spec=64), "63"),
    ],
)
def test_a_layer_that_it_cannot_serve_stays_vllms(model, reason, log):
    assert class_of(model) is LAYERS[model.family]
    ((level, message),) = log()
    assert level == "WARNING" and reason in message


def test_a_layer_with_vllms_own_replay_stays_vllms(log):
    model = Model("kimi_k3", num_spec=2)
    config = model.vllm_config()
    config.cache_config.use_replayssm = config.cache_config.use_kda_recoverssm = True
    assert class_of(model, config) is LAYERS["kimi_k3"]
    assert "replayssm" in log()[0][1]


def test_another_plugins_layer_is_kept(log, monkeypatch):
    theirs = type("Theirs", (LAYERS["kimi_linear"],), {})
    monkeypatch.setitem(op_registry_oot, LAYERS["kimi_linear"].__name__, theirs)
    assert class_of(Model("kimi_linear")) is theirs
    assert "another plugin" in log()[0][1]


def test_loading_it_imports_none_of_the_modules_that_initialise_cuda():
    script = """
import sys, stand_ins
stand_ins.install_platform()
from vllm.plugins import load_general_plugins
with stand_ins.named_cuda():
    load_general_plugins()
assert sys.modules["vllm.model_executor.custom_op"].PluggableLayer.__new__.__module__.startswith("flashdelta.")
assert not [name for name in sys.modules if "flash_linear_attention" in name or "kimi_k3" in name]
"""
    environment = os.environ | {plugin.SWITCH: "1"}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment, check=True)


def test_the_parity_script_hands_its_arguments_to_the_engine_and_records_its_tokens(tmp_path, monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "vllm_parity.py"))
    output = vllm.CompletionOutput(0, "", [7], None, [{7: Logprob(-0.5), 9: Logprob(-2.0)}])
    monkeypatch.setattr(sys, "argv", ["script", "--model", str(tmp_path), "--max-model-len", "8192"])
    with mock.patch.object(vllm.LLM, "from_engine_args") as build:
        build.return_value.generate.return_value = [mock.Mock(outputs=[output])]
        script["generate"](tmp_path / "result.json")
    assert build.call_args.args[0].max_model_len == 8192
    assert json.loads((tmp_path / "result.json").read_text()) == [[["7", {"7": -0.5, "9": -2.0}]]] * 2
