"""The `flashdelta` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..backends.interface import BackendError
from ..backends.triton.tiling.table import TableError
from ..tools.bench.results import ResultsError
from ..tools.workers import WorkerError
from . import bench, check, demo, generate, info, inspect, tune
from .common import CommandError

__all__ = ["main"]

_COMMANDS = {
    "demo": demo,
    "generate": generate,
    "bench": bench,
    "info": info,
    "check": check,
    "inspect": inspect,
    "tune": tune,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status: 0 on success, 1 on an error, 2 on flags that do not parse."""
    parser = argparse.ArgumentParser(prog="flashdelta", description="Inference kernels for GDN, KDA and GDN-2.")
    parser.add_argument("--version", action="version", version=f"flashdelta {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    args = parser.parse_args(argv)
    try:
        _COMMANDS[args.command].run(args)
    except (CommandError, BackendError, ResultsError, TableError, WorkerError, OSError) as error:
        print(f"flashdelta {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
