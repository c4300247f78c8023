"""Compile the kernels for a card, with no GPU, and show their registers, shared memory and spills."""

import argparse
import dataclasses
import itertools
import json
import re
import sys
from collections import Counter
from typing import Any

from ..backends.device import CARDS, Device
from ..backends.toolchain import probe_nvrtc, probe_triton
from ..backends.triton.tiling.table import user_entries
from ..runtime.dispatch import select_backend
from ..spec.pool import Layout
from ..spec.problem import Rule
from ..tools.bench.workloads import RULES
from ..tools.inspection.calls import CALLS, HEAD_SIZE, blank_call, launches, received
from ..tools.inspection.usage import Usage
from ..tools.table import Table
from ..tools.workers import WorkerError, compilers, default_jobs
from .common import CommandError, positive_int, print_table, require_extra

_COLUMNS = ("rule", "call", "backend", "kernel", "warps", "stages", "registers", "shared_bytes", "spills")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, choices=CARDS, help="the architecture to compile for")
    parser.add_argument("--rule", nargs="+", choices=RULES, default=list(RULES), help="default: all")
    parser.add_argument("--call", nargs="+", choices=CALLS, default=list(CALLS), help="default: all")
    parser.add_argument("--layout", choices=("vk", "kv"), default="vk", help="of the states (default: vk)")
    parser.add_argument("--json", action="store_true", help="print a list with one object per compiled variant")
    parser.add_argument("--jobs", type=positive_int, default=default_jobs(), help="processes that compile")


def run(args: argparse.Namespace) -> None:
    require_extra("triton", "triton")
    card = Device.named(args.target)
    user_entries(card)  # a bad table is one error here, not one in each process
    if CARDS[card.arch].is_new and (fault := probe_triton(card.arch, card.wave_size)):
        raise CommandError(fault)
    if card.capability and (fault := probe_nvrtc(card.arch)):
        card = dataclasses.replace(card, nvrtc_fault=fault)
        print(f"leaving out the CUDA kernels: {fault}", file=sys.stderr)

    tasks = [(rule, call, args.layout, card) for rule, call in itertools.product(args.rule, args.call)]
    results = {}
    with compilers(args.jobs) as workers:
        for index, result in workers.map(_compile, tasks):
            print(f"compiled {' '.join(tasks[index][:2])} for {card.arch}", file=sys.stderr)
            results[index] = ([], [str(result)]) if isinstance(result, WorkerError) else result

    variants: dict[tuple[Any, ...], dict[str, Any]] = {}
    faults: list[str] = []
    for index, (rule, call, *_) in enumerate(tasks):
        usages, errors = results[index]
        for usage in usages:
            variants.setdefault((rule, usage.kernel, usage.code.fingerprint), _row(card, rule, call, usage))
        faults += [f"{rule} {call}: {error}" for error in errors]

    rows = list(variants.values())
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(_table(card, rows))
    if faults:
        raise CommandError("\n".join([f"some kernels cannot run on {card.arch}", *faults]))


def _compile(rule: Rule, call: str, layout: Layout, card: Device) -> tuple[list[Usage], list[str]]:
    """Triton's kernels, and those of the first CUDA back end that can serve the call."""
    from ..tools.inspection.compiler import compile_steps

    x, problem = received(blank_call(CALLS[call], rule, layout))
    refusals = select_backend(CALLS[call].phase, device=card, backend="torch").refusals
    backends = ["triton", *[name for name in ("sm90", "sm80") if name not in refusals][:1]]
    return compile_steps([step for name in backends for step in launches(x, problem, name, card)], card)


def _row(card: Device, rule: Rule, call: str, usage: Usage) -> dict[str, Any]:
    return {
        "target": card.arch,
        "rule": rule,
        "call": call,
        "backend": usage.backend,
        "kernel": CALLS[call].phase if usage.kernel == "recurrence" else usage.kernel,
        "warps": usage.warps,
        "stages": usage.stages,
        "shared_bytes": usage.shared_bytes,
        "shared_limit": card.shared_memory,
        **usage.code._asdict(),
    }


def _table(card: Device, rows: list[dict[str, Any]]) -> Table:
    title = f"{card.arch} ({CARDS[card.arch].name}, {card.shared_memory} bytes of shared memory)"
    header = [*(column.replace("_", " ") for column in _COLUMNS), "matrix instructions"]
    lines = [
        [
            *("" if row[column] is None else str(row[column]) for column in _COLUMNS),
            _summary(row["matrix_instructions"]),
        ]
        for row in rows
    ]
    return Table(f"Kernels for {title} at head size {HEAD_SIZE} in bf16", header, lines, 4)


def _summary(instructions: dict[str, int]) -> str:
    """Such as "96 v_mfma", whatever the shapes and types."""
    kinds: Counter[str] = Counter()
    for name, count in instructions.items():
        kinds[re.split(r"\.|_f\d", name)[0]] += count
    return ", ".join(f"{count} {kind}" for kind, count in kinds.items())
