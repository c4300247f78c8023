"""The headline chart: for each of a few cases, our time beside its fastest rival's."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .presets import HEADLINES
from .results import Results, ResultsError, Row, best_rival, first_of_ours
from .workloads import TIMED_KINDS

_OUR_COLOUR, _RIVAL_COLOUR, _NOTE_COLOUR = "#0a66c2", "#c9ced4", "#555555"
_RIVAL_NAMES = {
    "fla": "FLA",
    "flashinfer": "FlashInfer",
    "cudnn": "cuDNN",
    "flashkda": "FlashKDA",
    "vllm": "vLLM",
    "vllm-mtp": "vLLM",
}
_CASE_INCHES = 0.56
_BAR_HEIGHT = 0.36
_AXIS_END = 1.4  # leaves room for the label of a bar of length 1


def save_chart(results: Results, path: Path) -> None:
    """In the format that the path's suffix names."""
    draw_chart(results).savefig(path, dpi=150)


def draw_chart(results: Results) -> Figure:
    """Of the headline cases. Results that have none of them get a row for each case, under its own name."""
    timed = {
        (kind, name): rows for kind in TIMED_KINDS for name, rows in results.cases(kind).items() if first_of_ours(rows)
    }
    if not timed:
        raise ResultsError("there is nothing to chart: no case has a time for flashdelta")
    headlines = {label: rows for label, case in HEADLINES.items() if (rows := timed.get((case.kind, case.name)))}
    cases = headlines or {f"{kind} {name}": rows for (kind, name), rows in timed.items()}

    figure = Figure(figsize=(9 if headlines else 11, 0.9 + _CASE_INCHES * len(cases)), layout="constrained")
    subject = "one whole layer (convolution, gates, recurrence and norm)" if headlines else "one call"
    figure.suptitle(f"Time for {subject}", fontweight="bold")
    in_graphs = ", in a CUDA graph" if any(row.graph_us for row in results.rows) else ""
    note = f"Shorter is faster. Each row has its own scale, and its fastest rival. {results.device}{in_graphs}."
    figure.supxlabel(note, size=9, color=_NOTE_COLOUR)
    axes = figure.subplots()
    for line, rows in enumerate(cases.values()):
        _draw_case(axes, line, rows)
    axes.set_yticks(range(len(cases)), list(cases), fontsize=11)
    axes.set(xlim=(0, _AXIS_END), ylim=(len(cases) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0, pad=8)
    return figure


def _draw_case(axes: Axes, line: int, rows: list[Row]) -> None:
    ours, rival = first_of_ours(rows), best_rival(rows)
    assert ours and ours.us
    bars = [("flashdelta", ours.us, _OUR_COLOUR)]
    verdict, colour = "no rival", _NOTE_COLOUR
    if rival and rival.us:
        bars.append((_RIVAL_NAMES.get(rival.contender, rival.contender), rival.us, _RIVAL_COLOUR))
        ratio = f"{max(rival.us / ours.us, ours.us / rival.us):.2f}"
        if ratio == "1.00":
            verdict = "a tie"
        elif ours.us < rival.us:
            verdict, colour = f"{ratio}\N{MULTIPLICATION SIGN} faster", _OUR_COLOUR
        else:
            verdict = f"{ratio}\N{MULTIPLICATION SIGN} slower"

    longest = max(us for _, us, _ in bars)
    for index, (name, us, fill) in enumerate(bars):
        bar = axes.barh(line + _BAR_HEIGHT * (index - (len(bars) - 1) / 2), us / longest, _BAR_HEIGHT, color=fill)
        axes.bar_label(bar, [f"{name}, {us:,.{1 if us < 100 else 0}f} µs"], padding=4, fontsize=9)
    axes.text(_AXIS_END, line, verdict, va="center", fontsize=11, fontweight="bold", color=colour)
