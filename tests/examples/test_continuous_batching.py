"""The continuous-batching example runs, and its comparison has teeth."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch
from cases import RULES


@pytest.fixture
def example(monkeypatch):
    path = Path(__file__).parents[2] / "examples" / "continuous_batching.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module


def run_small(example, *arguments):
    """Three requests share two rows, so one takes over another's slots."""
    example.BATCH, example.LAYERS = 2, 2
    example.main(["--device", "cpu", "--requests", "3", *arguments])


def check_report(example, report):
    for method in example.METHODS:
        assert re.search(rf"^{method.name} +\d+\.\d ", report, re.MULTILINE)
    drafts = re.findall(r"(\d+)/(\d+)$", report, re.MULTILINE)
    assert len(drafts) == sum(method.width > 1 for method in example.METHODS)
    assert all(0 < int(kept) < int(drafted) for kept, drafted in drafts)
    assert "Every method gave the same" in report


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_every_method_gives_the_same_tokens(example, rule, capsys):
    run_small(example, "--rule", rule)
    check_report(example, capsys.readouterr().out)


@pytest.mark.gpu
def test_every_method_gives_the_same_tokens_in_graphs(example, capsys):
    example.main(["--device", "cuda"])
    check_report(example, capsys.readouterr().out)


@pytest.mark.parametrize("option", ["accepted", "has_state"])
def test_resuming_from_a_wrong_state_is_noticed(example, option):
    forward = example.Model.forward

    def faulty(model, *arguments, **options):
        if option in options:
            options[option] = torch.ones_like(options[option])
        return forward(model, *arguments, **options)

    example.Model.forward = faulty
    with pytest.raises((AssertionError, ValueError), match=r"different tokens|accepted must be given"):
        run_small(example)
