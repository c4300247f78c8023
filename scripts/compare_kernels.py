"""Shows which kernels compile to other code than at a git revision, with their registers and spills. It needs no GPU.

    python scripts/compare_kernels.py main --target sm_90 --rule kda

The options after the revision go to `flashdelta inspect`. As with `diff`, the exit status is 1 if anything differs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from flashdelta.cli.common import print_table
from flashdelta.tools.table import Table

ROOT = Path(__file__).parents[1]
KEY = ("rule", "call", "backend", "kernel")
FIGURES = ("registers", "spills", "shared_bytes")

Kernels = dict[tuple[str, ...], dict[str, Any]]


def inspect(source: Path, options: list[str]) -> Kernels:
    command = [sys.executable, "-m", "flashdelta", "inspect", "--json", *options]
    listed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=subprocess.PIPE, check=True)
    return by_name(json.loads(listed.stdout))


def by_name(rows: list[dict[str, Any]]) -> Kernels:
    """A call may launch several variants of one kernel, so a name ends in a count."""
    kernels: Kernels = {}
    for row in rows:
        name = tuple(row[field] for field in KEY)
        kernels[*name, str(1 + sum(other[:-1] == name for other in kernels))] = row
    return kernels


def differences(old: Kernels, new: Kernels) -> list[list[str]]:
    pairs = ((name, old.get(name, {}), new.get(name, {})) for name in old | new)
    return [
        [*name, *(f"{before.get(figure, '-')} -> {after.get(figure, '-')}" for figure in FIGURES)]
        for name, before, after in pairs
        if before.get("fingerprint") != after.get("fingerprint")
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.revision, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        old, new = inspect(Path(folder, "src"), options), inspect(ROOT / "src", options)
    lines = differences(old, new)
    title = f"{len(lines)} of {len(old | new)} kernels differ from {args.revision}"
    print_table(Table(title, [*KEY, "variant", *FIGURES], lines, len(KEY)))
    return int(bool(lines))


if __name__ == "__main__":
    sys.exit(main())
