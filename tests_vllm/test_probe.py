"""A release that the plugin does not know: the newest, under another number, with and without planted changes."""

import contextlib
import functools
from unittest import mock

import pytest
import stand_ins
import torch
import vllm
from engine import Engine, Row, started
from models import LAYERS, PREFIX, Model
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointBuilder
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen

QWEN = LAYERS["qwen3_5"]


@pytest.fixture(autouse=True)
def next_release(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.setattr(stand_ins.CardlessPlatform, "is_cuda_alike", lambda _: True)  # so Qwen's offers checkpoints


@contextlib.contextmanager
def probed(model):
    with model.built() as (layer, config):
        assert type(layer) is LAYERS[model.family]
        with stand_ins.interpreting_vllms_kernels():
            layer.get_kv_cache_config(config)
        yield layer, config


def objection(model, log):
    with probed(model) as (layer, _):
        assert type(layer) is LAYERS[model.family] and not hasattr(layer, "kv_cache")
    level, message = log()[-1]
    assert level == "WARNING"
    return message


@pytest.mark.parametrize(
    "model",
    [
        Model("qwen3_5", num_spec=2, prefix_cache=True),
        Model("qwen3_next", ring=2),
        Model("qwen3_5", num_spec=1, ring=2),
        Model("olmo"),
        Model("kimi_linear", prefix_cache=True),
        Model("kimi_k3", num_spec=1),
        Model("glm"),
    ],
    ids=lambda model: f"{model.family}-{model.num_spec}-{model.ring}",
)
def test_a_release_that_changes_nothing_is_taken_over(model, log):
    with probed(model) as (layer, config):
        assert log()[-1][0] == "INFO" and "agreed" in log()[-1][1]
        assert type(layer).__module__.startswith("flashdelta.")
        started(Engine(model, layer, config), 5)
