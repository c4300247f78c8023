"""Check results, whole pools, hostile indices and repeatability on this device, and print a report."""

import argparse
import collections
import os
import platform
import sys
import textwrap

import torch

from ..backends.device import CARDS, Device
from ..backends.triton.tiling.table import user_entries
from ..runtime.controls import read_controls
from ..runtime.dispatch import BACKENDS
from ..tools.checking.cards import card_checks
from ..tools.checking.check import Check, Outcome
from ..tools.checking.kernel import Backend
from ..tools.checking.suite import own_checks
from ..tools.machine import versions
from ..tools.table import Table
from ..tools.workers import WorkerError, Workers, default_jobs
from .common import CommandError, add_device_argument, choose_backend, open_device, positive_int, print_table
from .info import describe_device, tile_sources

_BYTES_A_JOB = 2 << 30  # of the card's memory, its context included


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--backend", nargs="+", choices=BACKENDS, help="default: each that dispatch can pick here")
    what.add_argument(
        "--cards",
        nargs="*",
        choices=CARDS,
        metavar="ARCH",
        help=f"check these cards' Triton tile settings instead (default: all the others of {', '.join(CARDS)})",
    )
    parser.add_argument("--filter", nargs="+", metavar="WORD", help="keep the checks whose name has any of these")
    parser.add_argument("--jobs", type=positive_int, help="processes (default: as cores and the card's memory allow)")
    parser.add_argument("--timeout", type=positive_int, default=600, help="seconds for one check (default: 600)")


def run(args: argparse.Namespace) -> None:
    device = open_device(args.device)
    checks = _chosen_checks(args, device)
    if (card := Device.of(device)).is_gpu and card.triton:
        user_entries(card)  # a bad table is one error here, not one in each check
    outcomes: dict[int, Outcome] = {}
    print(f"running {len(checks)} checks; those that compile take longer", file=sys.stderr)
    try:
        with Workers(device, args.timeout, args.jobs or _default_jobs(device)) as workers:
            tasks, groups = [(check,) for check in checks], [check.group for check in checks]
            for index, result in workers.map(Check.run, tasks, groups):
                outcome = Outcome("FAILED", detail=str(result)) if isinstance(result, WorkerError) else result
                outcomes[index] = outcome
                print(f"[{len(outcomes)}/{len(checks)}] {outcome.status} {_title(checks[index])}", file=sys.stderr)
    finally:  # an interrupted run still reports what it finished
        _print_report(device, [(checks[index], outcomes[index]) for index in sorted(outcomes)], len(checks))
    counts = collections.Counter(outcome.status for outcome in outcomes.values())
    if counts["FAILED"]:
        raise CommandError(f"{counts['FAILED']} of {len(checks)} checks failed")
    if not counts["ok"]:
        raise CommandError("none of these checks can run here")


def _chosen_checks(args: argparse.Namespace, device: torch.device) -> list[Check]:
    backends = ["triton"] if args.cards is not None else args.backend or _default_backends(device)
    for name in backends:
        choose_backend("decode", device, torch.bfloat16, backend=name)  # raises, with the reason, if it cannot run
    if args.cards is None:
        checks = [check for name in dict.fromkeys(backends) for check in own_checks(Backend(name, str(device)))]
    else:
        archs = args.cards or [arch for arch in CARDS if arch != Device.of(device).arch]
        checks = list(card_checks(dict.fromkeys(archs), str(device)))
    checks = [check for check in checks if not args.filter or any(word in check.name for word in args.filter)]
    if not checks:
        raise CommandError(f"--filter {' '.join(args.filter)} matches no check")
    return checks


def _default_backends(device: torch.device) -> list[str]:
    """Triton takes the calls that a CUDA back end refuses."""
    fastest = choose_backend("decode", device, torch.bfloat16).backend
    has_refusals = Backend(fastest, str(device)).is_cuda and read_controls().backend == "auto"
    return [fastest, "triton"] if has_refusals else [fastest]


def _default_jobs(device: torch.device) -> int:
    if device.type != "cuda":
        return default_jobs()
    return max(1, min(default_jobs(), torch.cuda.mem_get_info(device)[0] // _BYTES_A_JOB))


def _title(check: Check) -> str:
    return f"{check.name} on {check.backend.name}"


def _print_report(device: torch.device, results: list[tuple[Check, Outcome]], total: int) -> None:
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("FLASHDELTA_", "TRITON_"))]
    print(f"Device: {describe_device(device)}")
    if (card := Device.of(device)).is_gpu and card.triton:
        print(f"Triton tiles: {tile_sources(card)}")
    print(f"System: {platform.platform()}")
    print(f"Versions: {', '.join(f'{name} {version}' for name, version in versions().items())}")
    print(f"Environment: {' '.join(sorted(variables)) or 'no FLASHDELTA_ or TRITON_ variables'}")

    header = ["check", "back end", "result", "error", "limit", "seconds"]
    title = "Relative error against float64: in each check, the one nearest its limit"
    print_table(Table(title, header, [_line(*result) for result in results], 3))
    for check, outcome in results:
        if outcome.status == "FAILED":
            print(f"\nFAILED {_title(check)}:\n{textwrap.indent(outcome.detail, '    ')}")
    reasons = collections.Counter(outcome.detail for _, outcome in results if outcome.status == "skipped")
    print("".join(f"\nSkipped {count}: {reason}" for reason, count in reasons.items()))
    counts = collections.Counter(outcome.status for _, outcome in results)
    not_run = f", {total - len(results)} not run" if len(results) < total else ""
    print(f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped{not_run}")


def _line(check: Check, outcome: Outcome) -> list[str]:
    figures = ["", ""] if outcome.error is None else [f"{figure:.1e}" for figure in outcome.error]
    return [check.name, check.backend.name, outcome.status, *figures, f"{outcome.seconds:.1f}"]
