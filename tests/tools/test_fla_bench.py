"""What the benchmark takes from FLA is where it looks, and takes the arguments that it passes."""

import dataclasses
import inspect
import os

import pytest
import torch
from harness import FP32_TOLERANCE, assert_close
from torch.nn.functional import rms_norm, silu

from flashdelta.tools.bench.inputs import Inputs
from flashdelta.tools.bench.rivals import fla
from flashdelta.tools.bench.workloads import RULES, Workload

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
STEP = Workload("decode", "gdn", (1, 1, 1), 2, 2, key_dim=16, value_dim=32, dtype="float32")


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    pytest.importorskip("fla", reason="needs fla-core")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the benchmark sets FLA's switches


def test_the_gated_norm_runs(monkeypatch):
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0.0])  # timing needs a card
    x = Inputs.draw(dataclasses.replace(STEP, norm=True), DEVICE, rotate=False)
    expected = rms_norm(x.v.double(), [32], x.norm.weight.double(), x.norm.eps) * silu(x.norm.gate.double())
    assert_close(fla.gated_norm(x)(x.v), expected, FP32_TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "rule"), [*(("prefill", rule) for rule in RULES), ("decode", "kda"), ("decode", "gdn2")]
)
def test_each_kernel_names_the_options_that_it_is_given(kind, rule, monkeypatch):
    """FLA swallows unknown keywords, so one that it had renamed would be dropped without an error."""
    load = fla.load
    monkeypatch.setattr(fla, "load", lambda *place: inspect.signature(load(*place)).bind)
    x = Inputs.draw(dataclasses.replace(STEP, kind=kind, rule=rule), DEVICE, rotate=False)
    bound = fla.prefill(x)() if kind == "prefill" else fla.decode(x)(x.rotation[0])
    read_from_kwargs = {"use_gate_in_kernel", "A_log", "dt_bias"} if kind == "prefill" else set()
    assert bound.arguments.get("kwargs", {}).keys() <= read_from_kwargs
