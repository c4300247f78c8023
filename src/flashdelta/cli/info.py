"""Show the device, the versions, and which back ends can run here."""

import argparse

import torch

from ..backends.device import Device
from ..backends.interface import BackendError
from ..backends.triton.tiling.setting import family
from ..backends.triton.tiling.table import TableError, load, shipped_entries, user_entries, user_path
from ..runtime.dispatch import BACKENDS
from ..spec.problem import Phase
from ..tools.bench.workloads import DTYPES
from ..tools.machine import device_name, versions
from ..tools.table import Table
from .common import add_device_argument, choose_backend, open_device, print_table, size_pair


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="the activations to ask about")
    parser.add_argument("--head-size", type=size_pair, default=(128, 128), metavar="K[:V]", help="default: 128")


def run(args: argparse.Namespace) -> None:
    device = open_device(args.device)
    print(f"Device: {describe_device(device)}")
    if (card := Device.of(device)).is_gpu and card.triton:
        print(f"Triton tiles: {tile_sources(card)}")
    print_table(Table("Versions", ["package", "version"], [list(entry) for entry in versions().items()], 2))
    phases: tuple[Phase, ...] = ("prefill", "decode", "verify")
    lines = [line for phase in phases for line in _verdicts(phase, device, DTYPES[args.dtype], args.head_size)]
    title = f"Back ends for {args.dtype} with K={args.head_size[0]}, V={args.head_size[1]}"
    print_table(Table(title, ["call", "back end", "status", "why"], lines, 4))


def describe_device(device: torch.device) -> str:
    card = Device.of(device)
    if not card.is_gpu:
        return device_name(device)
    memory = torch.cuda.get_device_properties(device).total_memory / 2**30
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{device_name(device)} ({card.arch}, {card.multiprocessors} multiprocessors, {memory:.0f} GiB, {runtime})"


def tile_sources(card: Device) -> str:
    """In the order in which they are consulted. A bad table is what a bug report should show, so it is no error."""
    try:
        path, own = user_path(card), user_entries(card)
        title = f"{path} (tuned on {load(path, card).card})" if own else ""
        tables = {title: own, "the shipped table": shipped_entries(card)}
    except TableError as error:
        return str(error)
    sources = [f"{len(entries)} entries of {name}" for name, entries in tables.items() if entries]
    return ", then ".join([*sources, f"the rule for {family(card)}"])


def _verdicts(phase: Phase, device: torch.device, dtype: torch.dtype, sizes: tuple[int, int]) -> list[list[str]]:
    # torch serves every call, so asking for it yields the others' refusals whatever the environment forces.
    refusals = choose_backend(phase, device, dtype, sizes, backend="torch").refusals
    verdicts = {name: ["unusable", refusals[name]] if name in refusals else ["usable", ""] for name in BACKENDS}
    try:
        choice = choose_backend(phase, device, dtype, sizes)
        verdicts[choice.backend] = ["chosen", choice.reason]
    except BackendError as refusal:
        verdicts["none"] = ["chosen", str(refusal)]
    return [[phase, name, *verdict] for name, verdict in verdicts.items()]
