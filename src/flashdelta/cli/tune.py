"""Find the fastest tiles of the Triton kernels on this card, and store them for later runs."""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Sequence

import torch

from ..backends.device import Device
from ..backends.triton.tiling.setting import KERNELS, Setting, Use
from ..backends.triton.tiling.table import load, save, user_entries, user_path
from ..tools.bench.workloads import DTYPES, RULES
from ..tools.machine import device_name
from ..tools.table import Table
from ..tools.tuning.candidates import candidates, compile_candidate
from ..tools.tuning.samples import sample_workloads
from ..tools.tuning.search import Finding, search
from ..tools.tuning.trial import Rig
from ..tools.workers import WorkerError, Workers, compilers, default_jobs
from .common import (
    CommandError,
    add_device_argument,
    choose_backend,
    open_device,
    positive_int,
    print_table,
    require_extra,
    size_pair,
)

_TIMEOUT = 180  # seconds for one setting, which may include starting the process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--rule", nargs="+", choices=RULES, default=list(RULES), help="default: all")
    parser.add_argument("--kernel", nargs="+", choices=KERNELS, default=list(KERNELS), help="default: all")
    parser.add_argument("--head-size", type=size_pair, default=(128, 128), metavar="K[:V]", help="default: 128")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="of the activations (default: bfloat16)")
    parser.add_argument("--layout", choices=("vk", "kv"), default="vk", help="of the states (default: vk)")
    parser.add_argument("--jobs", type=positive_int, default=default_jobs(), help="processes that compile")
    parser.add_argument("--dry-run", action="store_true", help="only show how far the settings in force are from best")


def run(args: argparse.Namespace) -> None:
    require_extra("triton", "triton")
    device = open_device(args.device)
    card = Device.of(device)
    if not card.is_gpu or card.interpreted:
        raise CommandError("tuning needs a GPU, without TRITON_INTERPRET; `flashdelta inspect` needs none")
    choose_backend("prefill", device, DTYPES[args.dtype], args.head_size, backend="triton")
    path, entries = user_path(card), dict(user_entries(card))
    if entries and not args.dry_run and (other := load(path, card).card) != device_name(device):
        _tell(f"{path} was tuned on {other}, so none of its entries will be kept")
        entries = {}
    if not args.dry_run:  # fail now, and not after the search
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()

    pairs, (key_dim, value_dim) = dict.fromkeys(itertools.product(args.rule, args.kernel)), args.head_size
    uses = [Use(rule, kernel, key_dim, value_dim, args.dtype, args.layout) for rule, kernel in pairs]
    findings = _measure(_compile(uses, card, args.jobs), device)
    if found := {use: tuple(finding.chosen for finding in findings[use]) for use in uses if findings[use]}:
        _report(list(itertools.chain(*findings.values())), device)
        if not args.dry_run:
            save(path, card, device_name(device), entries | found)
            print(f"Wrote {path}. Processes that start from now on use it.")
    if failed := [f"{use.rule} {use.kernel}" for use in uses if use not in found]:
        raise CommandError(f"no setting passed for {', '.join(failed)}")


def _compile(uses: Sequence[Use], card: Device, jobs: int) -> dict[Use, list[Setting]]:
    """The candidates that can run."""
    usable = {use: candidates(use, card) for use in uses}
    tasks = [(use, setting, card) for use in uses for setting in usable[use]]
    _tell(f"compiling {len(tasks)} candidates in {jobs} processes")
    with compilers(jobs) as workers:
        for count, (index, faults) in enumerate(workers.map(compile_candidate, tasks), start=1):
            use, setting, _ = tasks[index]
            if faults:
                _reject(use, setting, str(faults) if isinstance(faults, WorkerError) else faults[0])
                usable[use].remove(setting)
            if count % 20 == 0 or count == len(tasks):
                _tell(f"compiled {count} of {len(tasks)}")
    return usable


def _measure(usable: dict[Use, list[Setting]], device: torch.device) -> dict[Use, list[Finding]]:
    findings: dict[Use, list[Finding]] = {use: [] for use in usable}
    with Workers(device, _TIMEOUT) as workers:
        for count, (use, settings) in enumerate(usable.items(), start=1):
            _tell(f"timing {len(settings)} settings of {use.rule} {use.kernel} ({count} of {len(usable)})")
            try:
                findings[use] = search(workers, Rig(device), use, settings, sample_workloads(use), _reject)
            except WorkerError as error:  # a setting that had passed, so none of this kernel's is to be trusted
                _tell(f"gave up on {use.rule} {use.kernel}: {error}")
    return findings


def _report(findings: Sequence[Finding], device: torch.device) -> None:
    header = ["rule", "kernel", "work", "in force", "µs", "best", "µs", "gap"]
    lines = [
        [
            *(finding.use.rule, finding.use.kernel, str(finding.work)),
            *(str(finding.in_force), "rejected" if finding.in_force_us is None else f"{finding.in_force_us:.1f}"),
            *(str(finding.best), f"{finding.best_us:.1f}", "" if finding.gap is None else f"{finding.gap:.1%}"),
        ]
        for finding in findings
    ]
    print_table(Table(f"Settings on {device_name(device)}, as tile/warps/stages", header, lines, 2))
    if gaps := [finding.gap for finding in findings if finding.gap is not None]:
        print(f"The settings in force take at most {max(gaps):.1%} longer than the best.")
    if len(gaps) < len(findings):
        print("Some of the settings in force were rejected. Please report this, with the output of `flashdelta info`.")


def _reject(use: Use, setting: Setting, reason: str) -> None:
    _tell(f"rejected {use.rule} {use.kernel} {setting}: {reason.splitlines()[0]}")


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
