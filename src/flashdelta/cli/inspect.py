"""Compile the Triton kernels for a card, with no GPU, and show their registers, shared memory and spills."""

import argparse
import contextlib
import itertools
import json
import os
import sys
from typing import Any

import torch

from ..bench.cases import RULES
from ..bench.report import Table
from ..bench.worker import Worker, WorkerError
from ..call import Rule
from ..device import CARDS, Device
from ..inspection.calls import CALLS, HEAD_SIZE, blank_call
from ..inspection.usage import Usage
from ..pool import Layout
from .common import CommandError, print_table, require_extra

_TIMEOUT = 900  # seconds for the kernels of one call
_COLUMNS = ("rule", "call", "kernel", "warps", "stages", "registers", "shared_bytes", "spills")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, choices=CARDS, help="the architecture to compile for")
    parser.add_argument("--rule", nargs="+", choices=RULES, default=list(RULES), help="default: all")
    parser.add_argument("--call", nargs="+", choices=CALLS, default=list(CALLS), help="default: all")
    parser.add_argument("--layout", choices=("vk", "kv"), default="vk", help="of the states (default: vk)")
    parser.add_argument("--json", action="store_true", help="print a list with one object per compiled variant")


def run(args: argparse.Namespace) -> None:
    require_extra("triton", "triton")
    card = Device.named(args.target)
    variants: dict[tuple[Rule, str], dict[str, Any]] = {}
    faults: list[str] = []
    with contextlib.closing(Worker(torch.device("cpu"), _TIMEOUT)) as worker:
        for rule, call in itertools.product(args.rule, args.call):
            print(f"compiling {rule} {call} for {card.arch}", file=sys.stderr)
            try:
                usages, errors = worker.call(_compile, card, rule, call, args.layout)
            except WorkerError as error:
                usages, errors = [], [str(error)]
            for usage in usages:
                variants.setdefault((rule, usage.binary), _row(card, rule, call, usage))
            faults += [f"{rule} {call}: {fault}" for fault in (*errors, *_overflows(card, usages))]

    rows = list(variants.values())
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(_table(card, rows))
    if faults:
        raise CommandError("\n".join([f"some kernels cannot run on {card.arch}", *dict.fromkeys(faults)]))


def _compile(card: Device, rule: Rule, call: str, layout: Layout) -> tuple[list[Usage], list[str]]:
    """Runs in a child process: Triton picks its interpreter on import, and its compilers may print or abort."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    from ..inspection.compiler import compile_call

    return compile_call(*blank_call(CALLS[call], rule, layout), card)


def _overflows(card: Device, usages: list[Usage]) -> list[str]:
    limit = card.shared_memory
    return [
        f"{usage.kernel} needs {usage.shared_bytes} bytes of shared memory, and the card has {limit}"
        for usage in usages
        if usage.shared_bytes > limit
    ]


def _row(card: Device, rule: Rule, call: str, usage: Usage) -> dict[str, Any]:
    return {
        "target": card.arch,
        "rule": rule,
        "call": call,
        "kernel": usage.kernel,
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
        [*(str(row[column]) for column in _COLUMNS), str(sum(row["matrix_instructions"].values()))] for row in rows
    ]
    return Table(f"Triton kernels for {title} at head size {HEAD_SIZE} in bf16", header, lines, 3)
