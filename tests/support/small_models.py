"""Randomly initialised transformers models, small enough for a CPU, and what their tests share."""

import importlib
import importlib.util
import inspect
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.cache_utils import Cache, LinearAttentionLayer

from flashdelta.adapters.transformers import families, unpatch
from flashdelta.runtime import execute

VOCABULARY = 64
MODELS = ["qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear"]
KERNELS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
CONVOLUTIONS = ("causal_conv1d_fn", "causal_conv1d_update")
LAYERS = ["linear_attention", "linear_attention", "full_attention"]


def small_model(family, monkeypatch, head_size=16):
    """A model whose stock kernels are transformers' own PyTorch code, even where FLA is installed."""
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": len(LAYERS),
        "layer_types": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    gdn = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size,
    }
    kda = {"linear_num_heads": 2, "linear_head_dim": head_size, "kv_lora_rank": 16}
    config_class, options = {
        "qwen3_5": (transformers.Qwen3_5TextConfig, gdn | {"head_dim": 32}),
        "qwen3_next": (transformers.Qwen3NextConfig, gdn | {"head_dim": 32, "mlp_only_layers": [0, 1, 2]}),
        "olmo_hybrid": (transformers.OlmoHybridConfig, gdn),
        "kimi_linear": (transformers.KimiLinearConfig, kda | {"mlp_layer_types": ["dense"] * len(LAYERS)}),
    }[family]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**common, **options)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            torch.nn.init.constant_(parameter, -5.0)  # slow decay, so that a wrong state shows in later logits
    use_pytorch_kernels(sys.modules[type(model).__module__], monkeypatch)
    return model


def use_pytorch_kernels(module, monkeypatch):
    for name in {*KERNELS, *CONVOLUTIONS} & set(vars(module)):
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))


def small_layer(module, name, monkeypatch, **settings):
    """One delta-rule layer of any family, with no model around it, and every parameter random."""
    config = {
        "hidden_size": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-3,
        "layer_types": LAYERS,
        "output_gate_type": "sigmoid",
        **dict.fromkeys(("linear_conv_kernel_dim", "short_conv_kernel_size"), 4),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_heads", "num_attention_heads"), 2),
        **dict.fromkeys(("linear_key_head_dim", "linear_head_dim", "head_dim"), 8),
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 16,
        "linear_lower_bound": -5.0,
        "kda_lower_bound": -5.0,
        "kda_safe_gate": True,
        "linear_allow_neg_eigval": True,
        "linear_a_log_min": 1.0,
        "linear_a_log_max": 2.0,
        "linear_dt_min": 0.01,
        "linear_dt_max": 0.1,
        "linear_dt_init_floor": 0.0,
    }
    torch.manual_seed(0)
    layer = getattr(module, name)(SimpleNamespace(**config | settings), 0).requires_grad_(False)
    for name, parameter in layer.named_parameters():
        parameter.normal_(-3.0 if name.endswith("dt_bias") else 0.0, 0.3)
    use_pytorch_kernels(module, monkeypatch)
    return layer


def layer_of(family, monkeypatch, **settings):
    if importlib.util.find_spec(f"transformers.models.{family}") is None:
        pytest.skip(f"this transformers has no {family}")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return small_layer(module, families.FAMILIES[family].layer, monkeypatch, **settings)


def new_cache():
    return Cache(layers=[LinearAttentionLayer()])


def outputs_in_pieces(layer, hidden, cache, lengths=(2, 1, 20, 1)):
    return torch.cat([layer(piece, cache) for piece in hidden.split(lengths, dim=1)], dim=1)


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def count_calls(monkeypatch):
    """Counts the calls that reach flashdelta, by phase and by what they fuse, and unpatches afterwards."""
    counts, plan = Counter(), execute.plan

    def counting(x, options, controls):
        kind = "unfused " if x.conv_weight is None else "normless " if x.norm_weight is None else ""
        counts[kind + options.phase] += 1
        return plan(x, options, controls)

    monkeypatch.setattr(execute, "plan", counting)
    yield counts
    unpatch()
