"""Time to first token and time per output token in transformers: the stock code, FLA and flashdelta.

    python benchmarks/transformers_end_to_end.py --json transformers.json

The model has Qwen3.5-0.8B's geometry and random weights. All arms share it, in one process, and each round runs them
forwards and then backwards. The FLA arm is what transformers does where FLA is installed and causal-conv1d is not: the
delta rule is FLA's, and the convolution and the norm are PyTorch's.
"""

import argparse
import contextlib
import copy
import inspect
import json
import math
import statistics
import sys
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from flashdelta import select_backend
from flashdelta.adapters.transformers import patch, unpatch
from flashdelta.cli.generate import time_generation
from flashdelta.tools.machine import device_name, versions

GEOMETRY = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
LAYERS = ["linear_attention"] * 3 + ["full_attention"]
RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
RULE_OPTIONS = "g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"
CHECKED_STEPS = 4
ALLOWED_ERROR = 2.0  # times the stock code's own distance from fp32


def stock():
    """transformers' PyTorch code, whatever else is installed."""
    names = *RULES, "causal_conv1d_fn", "causal_conv1d_update"
    return mock.patch.multiple(modeling, **{name: inspect.unwrap(getattr(modeling, name)) for name in names})


@contextlib.contextmanager
def fla():
    # transformers hides a failed import of FLA behind its PyTorch code, so bind the two functions here.
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    def bound(rule):
        return lambda *qkv, **options: rule(*qkv, **{name: options[name] for name in RULE_OPTIONS})

    rules = map(bound, (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule))
    with stock(), mock.patch.multiple(modeling, **dict(zip(RULES, rules, strict=True))):
        yield


@contextlib.contextmanager
def flashdelta():
    if "qwen3_5" not in patch():
        sys.exit("flashdelta does not know this version of transformers")
    try:
        yield
    finally:
        unpatch()


ARMS = {"stock": stock, "fla": fla, "flashdelta": flashdelta}


def build_model(geometry, layers, device):
    config = Qwen3_5TextConfig(**geometry, num_hidden_layers=len(layers), layer_types=layers, tie_word_embeddings=True)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    model.generation_config.eos_token_id = None
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):  # some heads must remember, or a wrong state would not reach the logits
            parameter.uniform_(math.log(1e-4), math.log(1e-1))
    return model


@torch.no_grad()
def last_logits(model, prompt, continuation):
    """The logits after the prompt, and after each token that is then fed in."""
    cache, logits = None, []
    for tokens in (prompt, *continuation.split(1, dim=1)):
        result = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        logits.append(result.logits.float().flatten())
    return torch.stack(logits)


def logit_errors(model, prompt, arms):
    """Each arm's worst relative distance from the stock code in fp32."""
    continuation, errors = prompt[:, :CHECKED_STEPS], {}
    with stock():
        exact = last_logits(copy.deepcopy(model).float(), prompt, continuation)
    for arm in arms:
        with ARMS[arm]():
            logits = last_logits(model, prompt, continuation)
        errors[arm] = ((logits - exact).norm(dim=1) / exact.norm(dim=1)).max().item()
        print(f"{arm}: logits err by {errors[arm]:.2e}", flush=True)
    return errors


def measure(model, prompt, arms, new_tokens, rounds):
    samples = {arm: {"first_token_ms": [], "output_token_ms": []} for arm in arms}
    for turn, arm in enumerate(arms + (arms + arms[::-1]) * rounds):
        with ARMS[arm]():
            run = time_generation(model, prompt, new_tokens)
        if turn >= len(arms):  # each arm's first run warms it up
            samples[arm]["first_token_ms"].append(1e3 * run.first_token_s)
            samples[arm]["output_token_ms"].append(1e3 * run.later_tokens_s / (len(run.tokens) - 1))
    return samples


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--prompt-tokens", type=int, default=8192)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3, help="each runs every arm twice")
    parser.add_argument("--blocks", type=int, default=6, help="of three GDN layers and one attention layer")
    parser.add_argument("--without-fla", action="store_true")
    parser.add_argument("--json", type=Path, help="write every sample here")
    args = parser.parse_args(arguments)
    if min(args.prompt_tokens, args.new_tokens) < 2 or min(args.rounds, args.blocks) < 1:
        parser.error("it needs at least 2 prompt tokens, 2 new tokens, 1 round and 1 block")

    torch.manual_seed(0)
    arms = [arm for arm in ARMS if arm != "fla" or not args.without_fla]
    model = build_model(GEOMETRY, LAYERS * args.blocks, args.device)
    prompt = torch.randint(GEOMETRY["vocab_size"], (1, args.prompt_tokens), device=args.device)
    errors = logit_errors(model, prompt, arms)
    wrong = [arm for arm in arms if not errors[arm] <= ALLOWED_ERROR * errors["stock"]]
    samples = measure(model, prompt, arms, args.new_tokens, args.rounds)

    print(f"\n{device_name(args.device)}, {args.prompt_tokens} prompt tokens: median (least to most), ms")
    print(f"{'':12}{'first token':>28}{'each output token':>28}")
    for arm in arms:
        cells = (f"{statistics.median(ms):.2f} ({min(ms):.2f} to {max(ms):.2f})" for ms in samples[arm].values())
        print(f"{arm:12}" + "".join(f"{cell:>28}" for cell in cells))
    if args.json:
        report = {
            "device": device_name(args.device),
            "versions": versions(),
            "backends": {phase: select_backend(phase, device=args.device).backend for phase in ("prefill", "decode")},
            "model": GEOMETRY | {"layers": len(LAYERS) * args.blocks},
            "prompt_tokens": args.prompt_tokens,
            "new_tokens": args.new_tokens,
            "arms": {arm: samples[arm] | {"logit_error": errors[arm], "agrees": arm not in wrong} for arm in arms},
        }
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if wrong:
        sys.exit(f"the logits of {', '.join(wrong)} disagree with the stock code's, so these times mean nothing")


if __name__ == "__main__":
    main()
