"""Randomly initialised transformers models, small enough for a CPU."""

import inspect
import sys

import torch
import transformers

VOCABULARY = 64
KERNELS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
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
    module = sys.modules[type(model).__module__]
    for name in set(KERNELS) & set(vars(module)):
        monkeypatch.setattr(module, name, inspect.unwrap(getattr(module, name)))
    return model
