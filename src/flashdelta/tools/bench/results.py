"""The results of a run, and the JSON file that holds them."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from ...spec.problem import Rule
from ...support.files import write_atomically
from .workloads import Kind

FORMAT = "flashdelta-bench"
VERSION = 1


class ResultsError(Exception):
    """A results file cannot be used."""


@dataclass
class Row:
    """One contender on one case. Only a row whose status is `ok` has times.

    Attributes:
        note: Why the status is not `ok`.
        out_error: The output's relative L2 error in the worst sequence; `None` where it is not finite.
        first_call_s: The first call and its check, with any imports, compiling and tuning.
        peak_mb: The most memory that one call allocates; `scratch_mb` leaves out its results.
        states_per_row: The memory that one request of a verify holds, in states.
        unfused: The fusion that this arm of an A/B test switches off.
        baseline: The contender that has it on, and was faster in `fused_wins` rounds and slower in `fused_losses`.
        stages: Microseconds per kernel.
    """

    kind: Kind
    rule: Rule
    case: str
    contender: str
    ours: bool
    floor_us: float | None
    status: Literal["ok", "wrong", "failed", "unsupported"] = "ok"
    note: str = ""
    out_error: float | None = None
    state_error: float | None = None
    first_call_s: float | None = None
    graph_us: float | None = None
    eager_us: float | None = None
    host_us: float | None = None
    peak_mb: float | None = None
    scratch_mb: float | None = None
    states_per_row: float | None = None
    unfused: str = ""
    baseline: str = ""
    fused_wins: int = 0
    fused_losses: int = 0
    stages: dict[str, float] = field(default_factory=dict)

    @property
    def us(self) -> float | None:
        """The time that contenders are ranked by: in a graph where the device has them."""
        return self.graph_us or self.eager_us

    @property
    def is_layer(self) -> bool:
        return "layer" in self.case.split("/")

    @property
    def broken(self) -> bool:
        return self.status in ("wrong", "failed")


@dataclass
class Results:
    """A run's rows, the device and software that gave them, and that device's copy rate in GB/s, if timed."""

    device: str
    copy_gbs: float | None
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def cases(self, kind: Kind) -> dict[str, list[Row]]:
        """The rows of each case of one kind, in the order they ran."""
        cases: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.kind == kind:
                cases.setdefault(row.case, []).append(row)
        return cases

    def save(self, path: Path) -> None:
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        write_atomically(path, f"{json.dumps(document, indent=1, allow_nan=False)}\n".encode())

    @classmethod
    def load(cls, paths: Sequence[Path]) -> Self:
        """Merge files from one kind of device. Where two hold the same row, the later file's wins."""
        runs = [_read(path) for path in paths]
        for path, run in zip(paths, runs, strict=True):
            if run.device != runs[0].device:
                raise ResultsError(f"{path} was measured on {run.device}, but {paths[0]} on {runs[0].device}")
        versions = {name: version for run in runs for name, version in run.versions.items()}
        rows = {(row.kind, row.case, row.contender): row for run in runs for row in run.rows}
        copy_gbs = next((run.copy_gbs for run in reversed(runs) if run.copy_gbs), None)
        return cls(runs[-1].device, copy_gbs, versions, list(rows.values()))


def first_of_ours(rows: Sequence[Row]) -> Row | None:
    """The row that stands for flashdelta in a case: that of the first back end that has a time."""
    return next((row for row in rows if row.ours and row.us and not row.unfused), None)


def best_rival(rows: Sequence[Row]) -> Row | None:
    return min((row for row in rows if not row.ours and row.us), key=lambda row: row.us or math.inf, default=None)


def _read(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ResultsError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ResultsError(f"{path} is damaged or is not JSON: {error}") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise ResultsError(f"{path} was not written by flashdelta bench")
    version = document.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise ResultsError(f"{path} has format version {version}, newer than this flashdelta's {VERSION}: upgrade it")
    if version != VERSION:
        raise ResultsError(f"{path} is damaged: its format version is {version!r}")
    try:
        return _build(Results, {**document, "rows": [_build(Row, row) for row in document.get("rows", ())]})
    except TypeError as error:
        raise ResultsError(f"{path} is damaged: {error}") from None


def _build(record: type, values: dict[str, Any]) -> Any:
    built = record(**values)
    for entry in dataclasses.fields(record):
        if not _conforms(value := getattr(built, entry.name), entry.type):
            raise TypeError(f"{entry.name} cannot be {value!r}")
    return built


def _conforms(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in arguments
    if origin is dict:
        return isinstance(value, dict) and all(_conforms(item, arguments[1]) for item in value.values())
    if origin is list:
        return isinstance(value, list)
    if arguments:  # a union
        return any(_conforms(value, option) for option in arguments)
    if annotation is float:
        return isinstance(value, int | float) and 0 <= value < math.inf
    return isinstance(value, annotation)
