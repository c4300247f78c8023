"""Which cases the benchmark's chart shows, and what it says of them."""

from pathlib import Path

import pytest

from flashdelta.cli import main
from flashdelta.tools.bench.presets import HEADLINES, PRESETS
from flashdelta.tools.bench.results import Results, ResultsError, Row

chart = pytest.importorskip("flashdelta.tools.bench.chart", reason="needs matplotlib")
TIMES = "\N{MULTIPLICATION SIGN}"


def drawn(*timings):
    rows = [
        Row(case.kind, case.rule, case.name, contender, contender == "flashdelta", 1.0, graph_us=us)
        for case, times in timings
        for contender, us in times.items()
    ]
    (axes,) = chart.draw_chart(Results("A card", 3000.0, {}, rows)).axes
    return [label.get_text() for label in axes.get_yticklabels()], [text.get_text() for text in axes.texts], axes


def test_the_layer_preset_has_every_headline():
    assert set(HEADLINES.values()) <= set(PRESETS["layer"])


def test_only_the_headlines_are_drawn_each_beside_its_fastest_rival():
    labels, texts, axes = drawn(
        (PRESETS["prefill"][0], {"flashdelta": 1.0, "fla": 9.0}),
        (HEADLINES["Qwen3.5-35B, decode at batch 1"], {"flashdelta": 5.0, "vllm": 12.0, "vllm-mtp": 10.0}),
        (HEADLINES["Kimi-K3, one 8k prompt"], {"flashdelta": 1250.0, "vllm": 1000.0}),
    )
    assert labels == ["Kimi-K3, one 8k prompt", "Qwen3.5-35B, decode at batch 1"]
    assert texts[:3] == ["flashdelta, 1,250 µs", "vLLM, 1,000 µs", f"1.25{TIMES} slower"]
    assert texts[3:] == ["flashdelta, 5.0 µs", "vLLM, 10.0 µs", f"2.00{TIMES} faster"]
    assert [bar.get_width() for bar in axes.patches] == [1, 0.8, 0.5, 1]


@pytest.mark.parametrize(
    ("rivals", "verdict"), [({}, "no rival"), ({"fla": None}, "no rival"), ({"fla": 500.5}, "a tie")]
)
def test_without_a_headline_a_case_goes_by_its_own_name(rivals, verdict):
    labels, texts, _ = drawn((PRESETS["prefill"][0], {"flashdelta": 500.0, **rivals}))
    assert (labels, texts[-1]) == (["prefill gdn/1x8192/h16:32/d128"], verdict)


def test_a_chart_needs_a_time_of_ours():
    with pytest.raises(ResultsError, match="nothing to chart"):
        drawn((PRESETS["layer"][0], {"flashdelta": None, "vllm": 3.0}))


@pytest.mark.slow
def test_the_published_results_render(tmp_path):
    stored = Path(__file__).parents[2] / "docs/results/h100.json"
    assert main(["bench", "--from", str(stored), "--chart", str(tmp_path / "chart.svg")]) == 0
    assert "faster" in (tmp_path / "chart.svg").read_text()
