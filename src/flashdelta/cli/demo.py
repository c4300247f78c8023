"""Run prefill and then decode for each rule, and compare them with the float64 reference."""

import argparse
from collections.abc import Callable

import torch
from rich.console import Console

from ..api import decode, prefill
from ..reference import reference
from ..spec.pool import StatePool
from ..spec.problem import Rule
from ..tools.bench.inputs import Inputs
from ..tools.bench.timer import time_alone
from ..tools.bench.workloads import DTYPES, RULES, Workload
from ..tools.checking.compare import worst_error
from ..tools.machine import device_name
from ..tools.table import Table
from .common import CommandError, add_device_argument, choose_backend, open_device, positive_int, print_table

_SEQUENCES, _HEADS, _STEPS = 2, 4, 8
_TOLERANCES = {"bfloat16": 1e-2, "float16": 1e-2, "float32": 1e-4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument("--tokens", type=positive_int, default=256, help="the length of each prompt (default: 256)")


def run(args: argparse.Namespace) -> None:
    device = open_device(args.device)
    dtype = args.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    backends = [choose_backend(phase, device, DTYPES[dtype]).backend for phase in ("prefill", "decode")]
    print(f"{device_name(device)}: {_SEQUENCES} sequences, {_HEADS} heads of size 128, {dtype}")

    lines, wrong, tolerance = [], [], _TOLERANCES[dtype]
    for rule, title in RULES.items():
        with Console(stderr=True).status(f"{title} (a GPU compiles each kernel at its first call)"):
            outcomes = _prompt_then_steps(rule, args.tokens, dtype, device)
        calls = f"prefill, {args.tokens} tokens", f"decode, each of {_STEPS} steps"
        for call, backend, (out_error, state_error, us) in zip(calls, backends, outcomes, strict=True):
            lines.append([title, call, backend, f"{out_error:.1e}", f"{state_error:.1e}", f"{us:,.0f}"])
            if not (out_error <= tolerance and state_error <= tolerance):
                wrong.append(f"{title} {call}")
    header = ["rule", "call", "back end", "output error", "state error", "us"]
    print_table(Table("Relative error against float64, and time per eager call", header, lines, 3))
    if wrong:
        raise CommandError(f"wrong results, with an error above {tolerance:.0e}: {'; '.join(wrong)}")
    print(f"\nEvery error is within {tolerance:.0e}.")


@torch.inference_mode()
def _prompt_then_steps(rule: Rule, tokens: int, dtype: str, device: torch.device) -> list[tuple[float, float, float]]:
    """The output error, state error and time of a prefill into a pool, and of the decode steps that continue it."""
    x = Inputs.draw(
        Workload("prefill", rule, (tokens + _STEPS,) * _SEQUENCES, _HEADS, _HEADS, packed=False, dtype=dtype), device
    )
    prompt = [t[:, :tokens].contiguous() for t in x.batched]
    reply = [t[:, tokens:] for t in x.batched]
    steps = [[t[:, step].clone() for t in reply] for step in range(_STEPS)]
    gates, pool = x.gates, StatePool.zeros(_SEQUENCES, _HEADS, key_dim=128, value_dim=128, device=device)

    def run_prompt() -> torch.Tensor:
        return prefill(*prompt, gates=gates, state=pool).out

    def run_steps() -> torch.Tensor:
        return torch.stack([decode(*step, gates=gates, state=pool).out for step in steps], dim=1)

    def microseconds(call: Callable[[], object]) -> float:
        return time_alone(call, device).eager_us

    want_out, want_state = reference(*prompt, gates=gates)
    prefill_errors = worst_error([run_prompt()], [want_out]), worst_error([pool.tensor], [want_state])
    want_out, want_state = reference(*reply, gates=gates, state=pool)
    decode_errors = worst_error([run_steps()], [want_out]), worst_error([pool.tensor], [want_state])
    return [(*prefill_errors, microseconds(run_prompt)), (*decode_errors, microseconds(run_steps) / _STEPS)]
