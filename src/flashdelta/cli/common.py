"""What the subcommands share: flag types, errors and printing."""

import argparse
import importlib.util
import re
import sys

import rich.box
import rich.table
import torch
from rich.console import Console

from ..runtime.dispatch import Choice, select_backend
from ..spec.problem import Phase
from ..tools.table import Table

_UNWRAPPED_WIDTH = 240


class CommandError(Exception):
    """A failure that the user can act on. It is printed without a traceback."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def size_pair(text: str) -> tuple[int, int]:
    """Parse `KEY:VALUE`, or one number that stands for both."""
    key, colon, value = text.partition(":")
    return positive_int(key), positive_int(value if colon else key)


def add_device_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def open_device(name: str | None) -> torch.device:
    """Resolve `--device`, and make a GPU the current one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise CommandError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    index = int(match[1] or 0)
    if index >= torch.cuda.device_count():
        raise CommandError(f"--device {name} does not exist: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_backend(
    phase: Phase, device: torch.device, dtype: torch.dtype, sizes: tuple[int, int] = (128, 128), backend: str = "auto"
) -> Choice:
    try:
        return select_backend(phase, device=device, dtype=dtype, key_dim=sizes[0], value_dim=sizes[1], backend=backend)
    except ValueError as error:  # a head size out of range, or an unknown name in FLASHDELTA_BACKEND
        raise CommandError(error) from None


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise CommandError(f"this needs {module}, which is not installed: pip install 'flashdelta[{extra}]'")


def print_table(table: Table) -> None:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.header):
        shown.add_column(heading, justify="left" if index < table.labels else "right", overflow="fold")
    for line in table.lines:
        shown.add_row(*line)
    console = Console(
        markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH
    )
    console.print(f"\n{table.title}", style="bold")
    console.print(shown)
