"""flashdelta beside transformers' own PyTorch code on a CPU: the delta rule alone, a layer, and small whole models.

    python benchmarks/cpu_transformers.py --threads 1

The arms take turns in one process, and each one's median call counts, so other load on the machine mostly cancels. A
case is timed only after its outputs and states have matched.
"""

import argparse
import contextlib
import inspect
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import flashdelta as fd
from flashdelta.adapters.transformers import patch, unpatch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import small_models

HEADS, SIZE = 16, 128
SHAPES = [(1, 1), (4, 1), (16, 1), (1, 4), (1, 16), (1, 64), (1, 512), (4, 128)]  # rows and tokens
MASKED_SHAPES = [(4, 1), (2, 12), (4, 64), (8, 32), (8, 64), (32, 64), (4, 256)]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # in bf16 the stock code rounds between its steps
REAL_LAYERS = {
    "qwen3_5": {
        "hidden_size": 1024,
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), HEADS),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), SIZE),
    },
    "kimi_linear": {"hidden_size": 1024, "linear_num_heads": HEADS, "linear_head_dim": SIZE},
}

# Makes one call, and returns its output and states.
Call = Callable[[], list[torch.Tensor]]
Case = tuple[str, Call, Call]  # its name, then the stock call and ours


@contextlib.contextmanager
def patched() -> Iterator[None]:
    patch()
    try:
        yield
    finally:
        unpatch()


def rule_cases(dtype: torch.dtype) -> Iterator[Case]:
    for rows in (1, 4, 16):
        for form in ("pool", "plain state"):
            yield f"Delta rule, {form}, {rows} x 1", *rule_calls(rows, form, dtype)


def rule_calls(rows: int, form: str, dtype: torch.dtype) -> tuple[Call, Call]:
    q, k, v = torch.randn(3, rows, 1, HEADS, SIZE, dtype=dtype)
    inputs = q, k, v, trained_decays(rows), torch.rand(rows, 1, HEADS, dtype=dtype)
    initial = torch.randn(rows, HEADS, SIZE, SIZE)
    state = fd.StatePool(initial.clone(), layout="kv") if form == "pool" else initial
    stock = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)
    settings = {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return lambda: list(stock(*inputs, **settings)), lambda: list(fd.decode(*inputs, state=state, layout="kv"))


def trained_decays(rows: int) -> torch.Tensor:
    """Spread as those of Qwen3.6's heads are, from -6e-5 to -92 with a median of -0.067, in a random order."""
    quantiles = torch.special.ndtri((torch.randperm(HEADS) + 0.5) / HEADS)
    return -0.067 * (2.2 * quantiles).exp().repeat(rows, 1, 1)


def layer_cases(dtype: torch.dtype, monkeypatch: pytest.MonkeyPatch) -> Iterator[Case]:
    for family, settings in REAL_LAYERS.items():
        layer = small_models.layer_of(family, monkeypatch, **settings).to(dtype)
        for weight in (parameter for parameter in layer.parameters() if parameter.ndim == 2):
            weight.normal_(0, weight.size(1) ** -0.5)
        for rows, tokens in SHAPES:
            hidden = torch.randn(rows, tokens, settings["hidden_size"], dtype=dtype)
            calls = (continuing(layer, hidden, small_models.new_cache) for _ in range(2))
            yield f"{family} layer, {rows} x {tokens}", *calls


def model_cases(dtype: torch.dtype, monkeypatch: pytest.MonkeyPatch) -> Iterator[Case]:
    for family in small_models.MODELS:
        model = small_models.small_model(family, monkeypatch).to(dtype)

        def logits(ids, cache, model=model):
            return model(ids, past_key_values=cache).logits

        def new_cache(model=model):
            return transformers.DynamicCache(config=model.config)

        for rows, tokens in SHAPES:
            ids = torch.randint(1, small_models.VOCABULARY, (rows, tokens))
            yield f"Small {family}, {rows} x {tokens}", *(continuing(logits, ids, new_cache) for _ in range(2))
        for rows, tokens in MASKED_SHAPES:
            ids = torch.randint(1, small_models.VOCABULARY, (rows, tokens))
            for place, mask in masks(rows, tokens).items():

                def masked(ids, cache, model=model, mask=mask):
                    whole = torch.nn.functional.pad(mask.long(), (cache.get_seq_length(), 0), value=1)
                    return model(ids, attention_mask=whole, past_key_values=cache).logits

                # The stock code lets masked tokens change their rows, so only row 0 can be compared.
                calls = (continuing(masked, ids, new_cache, compared=slice(1)) for _ in range(2))
                yield f"Small {family}, {rows} x {tokens}, masked {place}", *calls


def masks(rows: int, tokens: int) -> dict[str, torch.Tensor]:
    """Row 0 keeps every token, and each other row loses another number of them."""
    if tokens == 1:
        return {"rows": torch.arange(rows)[:, None] % 2 == 0}
    left = torch.arange(tokens) >= torch.arange(rows)[:, None] * max(1, tokens // rows // 2)
    return {"left": left, "right": left.flip(1), "inside": left[:, torch.randperm(tokens)]}


def continuing(forward: Callable, inputs: torch.Tensor, new_cache: Callable, compared: slice = slice(None)) -> Call:
    """A prompt starts from an empty cache. A single token follows the earlier ones."""
    kept = new_cache() if inputs.size(1) == 1 else None
    if kept is not None:
        forward(inputs, kept)

    def call() -> list[torch.Tensor]:
        cache = new_cache() if kept is None else kept
        return [forward(inputs, cache)[compared], cache.layers[0].recurrent_states[0][compared]]

    return call


def timed(call: Call, repeats: int) -> list[float]:
    # One thread's CPU time leaves out what other processes take. Several threads' would be summed.
    clock, times = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter, []
    for _ in range(repeats):
        start = clock()
        call()
        times.append(clock() - start)
    return times


def compare(name: str, stock: Call, ours: Call, tolerance: float, rounds: int) -> str:
    expected = stock()
    with patched():
        results = ours()
    error = max(small_models.error(got.float(), want.float()) for got, want in zip(results, expected, strict=True))
    if not error <= tolerance:
        return f"| {name} | | | differs by {error:.1e} |"
    repeats = min(30, max(1, int(0.05 / statistics.median(timed(stock, 3)))))
    ours_times, stock_times = [], []
    for _ in range(rounds):
        with patched():
            ours_times += timed(ours, repeats)
        stock_times += timed(stock, repeats)
    ours_time, stock_time = statistics.median(ours_times), statistics.median(stock_times)
    return f"| {name} | {stock_time * 1e3:.3f} | {ours_time * 1e3:.3f} | {ours_time / stock_time:.2f} |"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--filter", default="", help="run only the cases whose names match this regular expression")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)

    print("| Case, rows x tokens | transformers, ms | flashdelta, ms | Ratio |\n|-|-:|-:|-:|")
    with pytest.MonkeyPatch.context() as monkeypatch:
        for cases in (rule_cases(dtype), layer_cases(dtype, monkeypatch), model_cases(dtype, monkeypatch)):
            for name, stock, ours in cases:
                if re.search(args.filter, name):
                    print(compare(name, stock, ours, TOLERANCES[dtype], args.rounds), flush=True)


if __name__ == "__main__":
    main()
