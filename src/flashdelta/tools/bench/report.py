"""Results as tables, for a terminal or as Markdown."""

import statistics
from collections.abc import Callable, Iterator

from ..table import Table
from .results import Results, Row, best_rival, first_of_ours
from .workloads import RULES, TIMED_KINDS, Kind

_MAX_KERNEL_NAME = 60


def tables(results: Results) -> list[Table]:
    found: list[Table] = []
    for kind in TIMED_KINDS:
        found += _kind_tables(kind, results.cases(kind))
    found.append(_grid("Accuracy: relative error against float64, output / state", results.cases("accuracy"), _errors))
    found += [_drafts_memory(results), _pairs(results), _summary(results), _stages(results), _problems(results)]
    return [table for table in found if table.lines]


def caption(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    rate = f"; copy rate {results.copy_gbs:.0f} GB/s" if results.copy_gbs else ""
    return f"{results.device}{rate}; {versions}"


def markdown(results: Results) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"

    text = [caption(results)]
    for title, header, lines, labels in tables(results):
        alignment = ["-" if column < labels else "-:" for column in range(len(header))]
        text += ["", f"### {title}", "", *map(line, [header, alignment, *lines])]
    return "\n".join(text) + "\n"


def _kind_tables(kind: Kind, cases: dict[str, list[Row]]) -> Iterator[Table]:
    rows, title = [row for case in cases.values() for row in case], kind.capitalize()
    if not any(row.us for row in rows):
        yield _grid(f"{title}: relative error, output / state", cases, _errors)
        return
    in_graphs = any(row.graph_us for row in rows)
    times = _grid(f"{title}: us per call{' in a CUDA graph' * in_graphs}", cases, lambda row: _figures(row.us))
    times.header.extend(["floor", "over floor", "speed-up"])
    for line, case in zip(times.lines, cases.values(), strict=True):
        ours, rival = first_of_ours(case), best_rival(case)
        line.append(_figures((ours or case[0]).floor_us))
        line.append(f"{ours.us / ours.floor_us:.2f}x" if ours and ours.us and ours.floor_us else "")
        line.append(f"{rival.us / ours.us:.2f}x" if ours and ours.us and rival and rival.us else "")
    yield times
    if in_graphs:
        yield _grid(f"{title}: us per eager call / on the host", cases, lambda row: _figures(row.eager_us, row.host_us))
    if any(row.peak_mb for row in rows):
        yield _grid(f"{title}: MB allocated / as scratch", cases, lambda row: _figures(row.peak_mb, row.scratch_mb))


def _grid(title: str, cases: dict[str, list[Row]], cell: Callable[[Row], str]) -> Table:
    """A line per case and a column per contender, ours first."""
    offered = [row for rows in cases.values() for row in rows if row.status != "unsupported"]
    names = list(dict.fromkeys(row.contender for row in sorted(offered, key=lambda row: not row.ours)))
    lines = []
    for case, rows in cases.items():
        cells = {row.contender: row.status if row.broken else cell(row) for row in rows if row.status != "unsupported"}
        lines.append([case, *(cells.get(name, "") for name in names)])
    return Table(title, ["case", *names], lines)


def _drafts_memory(results: Results) -> Table:
    """For the cases where a journal makes the contenders differ from one state per draft."""
    cases = {
        case: rows
        for case, rows in results.cases("verify").items()
        if any(row.states_per_row and row.states_per_row % 1 for row in rows)
    }
    return _grid("Verify: memory per request, in states", cases, lambda row: _figures(row.states_per_row))


def _pairs(results: Results) -> Table:
    times = {(row.kind, row.case, row.contender): row.us for row in results.rows}
    lines = []
    for row in results.rows:
        if row.us and (fused := times.get((row.kind, row.case, row.baseline))):
            figures = _figures(fused), _figures(row.us), f"{row.us / fused:.2f}x"
            lines.append([row.case, row.baseline, row.unfused, *figures, str(row.fused_wins), str(row.fused_losses)])
    header = ["case", "ours", "fusion", "on", "off", "speed-up", "wins", "losses"]
    return Table("Fusions: us per call, and the paired rounds that each won and lost", header, lines, 3)


def _summary(results: Results) -> Table:
    speedups: dict[tuple[str, str, str], list[float]] = {}
    for kind in TIMED_KINDS:
        for rows in results.cases(kind).values():
            rival = best_rival(rows)
            for row in rows:
                if row.ours and row.us and not row.unfused and rival and rival.us:
                    call = f"layer {kind}" if row.is_layer else kind
                    speedups.setdefault((call, RULES[row.rule], row.contender), []).append(rival.us / row.us)
    lines = [
        [*group, str(len(ratios)), f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"]
        for group, ratios in speedups.items()
    ]
    return Table(
        "Speed-up over each case's best rival", ["call", "rule", "ours", "cases", "geomean", "least"], lines, 3
    )


def _stages(results: Results) -> Table:
    lines = [
        [*(["", ""] if index else [row.case, row.contender]), kernel[:_MAX_KERNEL_NAME], _figures(us)]
        for row in results.rows
        for index, (kernel, us) in enumerate(row.stages.items())
    ]
    return Table("Stages: us per call", ["case", "contender", "kernel", "us"], lines, 3)


def _problems(results: Results) -> Table:
    """Every failure, and every case that one of our back ends declined while no other took it."""
    served = {(row.kind, row.case) for row in results.rows if row.ours and row.status != "unsupported"}
    lines = [
        [row.case, row.contender, f"{row.status}: {row.note}"]
        for row in results.rows
        if row.broken or (row.ours and (row.kind, row.case) not in served)
    ]
    return Table("Without a result", ["case", "contender", "why"], lines, 3)


def _figures(*values: float | None) -> str:
    return " / ".join(
        f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}" for value in values if value is not None
    )


def _errors(row: Row) -> str:
    return " / ".join(f"{error:.1e}" for error in (row.out_error, row.state_error) if error is not None)
