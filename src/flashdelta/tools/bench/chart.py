"""The headline chart: for each rule, every case's floor, our time and its best rival's."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from .results import Results, ResultsError, Row, best_rival, first_of_ours
from .workloads import RULES, TIMED_KINDS, Kind

_STYLES: dict[str, dict] = {
    "memory floor": {"marker": "|", "markersize": 11, "markeredgewidth": 2, "color": "#222222", "zorder": 5},
    "flashdelta": {"marker": "o", "markersize": 8, "color": "#0a66c2", "zorder": 4},
    "best rival": {"marker": "D", "markersize": 6.5, "color": "#e07b00", "zorder": 3},
}
_CASE_INCHES = 0.24
_PANEL_INCHES = 0.6


def save_chart(results: Results, path: Path) -> None:
    """Draw a panel per call and rule, in the format that the path's suffix names."""
    panels = {
        (kind, rule): cases
        for kind in TIMED_KINDS
        for rule in RULES
        if (cases := [rows for rows in results.cases(kind).values() if rows[0].rule == rule and first_of_ours(rows)])
    }
    if not panels:
        raise ResultsError("there is nothing to chart: no case has a time for flashdelta")
    heights = [len(cases) for cases in panels.values()]
    figure = Figure(figsize=(10, 0.9 + _CASE_INCHES * sum(heights) + _PANEL_INCHES * len(panels)), layout="constrained")
    first_axes: dict[Kind, Axes] = {}
    for axes, ((kind, rule), cases) in zip(
        figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0], panels.items(), strict=True
    ):
        if first_axes.setdefault(kind, axes) is not axes:
            axes.sharex(first_axes[kind])
        axes.set_title(f"{RULES[rule]} {kind}", loc="left", fontsize=11, fontweight="bold")
        axes.text(1.01, 1, "our time, speed-up", transform=axes.transAxes, va="bottom", fontsize=9, color="#666666")
        _draw_panel(axes, cases)
    in_graphs = " in a CUDA graph" if any(row.graph_us for row in results.rows) else ""
    figure.supxlabel(f"Microseconds per call{in_graphs}, log scale; further left is faster. {results.device}.", size=10)
    handles = [Line2D([], [], linestyle="", label=label, **style) for label, style in _STYLES.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Axes, cases: list[list[Row]]) -> None:
    for line, rows in enumerate(cases):
        ours, rival = first_of_ours(rows), best_rival(rows)
        assert ours and ours.us and ours.floor_us
        times = {"memory floor": ours.floor_us, "flashdelta": ours.us}
        verdict = f"{ours.us:,.1f} µs"
        if rival and rival.us:
            times["best rival"] = rival.us
            verdict += f",  {rival.us / ours.us:.2f}\N{MULTIPLICATION SIGN} over {rival.contender}"
        axes.hlines(line, min(times.values()), max(times.values()), color="#c8c8c8", linewidth=1.5)
        for label, us in times.items():
            axes.plot(us, line, **_STYLES[label])
        axes.text(1.01, line, verdict, transform=axes.get_yaxis_transform(), va="center", fontsize=9)

    axes.set_yticks(range(len(cases)), [rows[0].case for rows in cases], fontsize=9)
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", color="#ececec")
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
