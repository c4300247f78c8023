"""Generate text with a transformers model whose GDN or KDA layers run on flashdelta."""

import argparse
import time
from typing import Any, NamedTuple

import torch

from ..adapters.transformers import patch, unpatch
from ..tools.bench.workloads import DTYPES
from ..tools.machine import device_name
from ..tools.table import Table
from .common import (
    CommandError,
    add_device_argument,
    choose_backend,
    open_device,
    positive_int,
    print_table,
    require_extra,
)


class Generation(NamedTuple):
    tokens: list[int]
    first_token_s: float
    later_tokens_s: float


class _Stopwatch:
    """A transformers streamer. It is handed the prompt, then each token once that has reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub id or a folder")
    parser.add_argument("--prompt", required=True, help="the text to continue, greedily")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument("--max-new-tokens", type=positive_int, default=64, metavar="N", help="default: 64")
    parser.add_argument("--compare", action="store_true", help="also run the stock kernels")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    add_device_argument(parser)


def run(args: argparse.Namespace) -> None:
    require_extra("transformers", "transformers")
    device = open_device(args.device)
    dtype = DTYPES[args.dtype or ("bfloat16" if device.type == "cuda" else "float32")]
    for phase in ("prefill", "decode"):
        choose_backend(phase, device, dtype)  # refuses a bad FLASHDELTA_BACKEND before the weights are read
    try:
        if not (families := patch()):
            raise CommandError("flashdelta does not know this version of transformers")
        tokenizer, model = _load(args.model, dtype, families)
        prompt = _encode(tokenizer, args.prompt, args.chat).to(device)
        model.to(device)
        runs = {"flashdelta": _generate(model, prompt, args.max_new_tokens)}
    finally:
        unpatch()
    print(_text(tokenizer, runs["flashdelta"]))
    if args.compare:
        runs["stock"] = _generate(model, prompt, args.max_new_tokens)

    lines = [
        [name, str(len(tokens)), f"{first * 1e3:.1f}", f"{(len(tokens) - 1) / later:.1f}" if later else ""]
        for name, (tokens, first, later) in runs.items()
    ]
    header = ["kernels", "new tokens", "first token, ms", "tokens per second"]
    print_table(Table(f"{device_name(device)}: a prompt of {prompt.shape[1]} tokens", header, lines))
    if args.compare:
        ours, stock = runs.values()
        if ours.tokens == stock.tokens:
            print("\nThe stock kernels give the same tokens.")
        else:
            same = next(i for i, (a, b) in enumerate(zip(ours.tokens, stock.tokens, strict=False)) if a != b)
            print(f"\nThe stock kernels give the same first {same} tokens, then differ:\n{_text(tokenizer, stock)}")


def _load(name: str, dtype: torch.dtype, families: list[str]) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not set(type(config.get_text_config()).__module__.split(".")) & set(families):
            raise CommandError(f"{name} is a {config.model_type} model; flashdelta serves {', '.join(families)}")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return tokenizer, AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except CommandError:
        raise
    except Exception as error:  # the hub, the tokenizer and the weights' reader each raise their own types
        raise CommandError(f"cannot load {name}: {error}") from None


def _encode(tokenizer: Any, text: str, chat: bool) -> torch.Tensor:
    if chat:
        if not tokenizer.chat_template:
            raise CommandError("--chat needs a chat template, and this model has none")
        turns = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(text, add_special_tokens=not chat).input_ids
    if not tokens:
        raise CommandError("--prompt has no tokens")
    return torch.tensor([tokens])


def _generate(model: Any, prompt: torch.Tensor, new_tokens: int) -> Generation:
    time_generation(model, prompt, 2)  # keeps compiling out of the times
    return time_generation(model, prompt, new_tokens)


def time_generation(model: Any, prompt: torch.Tensor, new_tokens: int) -> Generation:
    """Continue one prompt greedily and eagerly, by the wall clock."""
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "num_beams": 1, "disable_compile": True}
    stopwatch = _Stopwatch()
    sequence = model.generate(prompt, max_new_tokens=new_tokens, streamer=stopwatch, **options)[0]
    start, first, last = stopwatch.times[0], stopwatch.times[1], stopwatch.times[-1]
    return Generation(sequence[prompt.shape[1] :].tolist(), first - start, last - first)


def _text(tokenizer: Any, generation: Generation) -> str:
    return tokenizer.decode(generation.tokens, skip_special_tokens=True)
