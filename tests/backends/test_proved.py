"""Automatic dispatch runs only kernels that have passed on a card, and today's host code still drives them."""

import importlib.metadata
import json
from pathlib import Path

import compiling
import pytest
from cases import LAYER, RULES, make_case, slot_table
from harness import Kernel
from variants import USUAL_CALLS

import flashdelta as fd
from flashdelta.backends.proved import PROVED
from flashdelta.runtime import plans
from flashdelta.runtime.controls import read_controls
from flashdelta.runtime.dispatch import BACKENDS
from flashdelta.tools.inspection.calls import received

pytestmark = pytest.mark.slow

CALLS = [("triton", name) for name in USUAL_CALLS]
CALLS += [("sm90", f"{rule} {call}") for rule in RULES for call in ("prefill", "layer-verify")]


@pytest.fixture(scope="module")
def compiler():
    with compiling.compiler() as process:
        yield process


def recorded(kind):
    """The CUDA kernels' code depends on NVRTC, and its text on Triton's disassembler."""
    name = f"triton-{importlib.metadata.version('triton')}"
    if kind == "sm90":
        versions = (d.version for d in importlib.metadata.distributions() if d.name.startswith("nvidia-cuda-nvrtc"))
        name += f"-nvrtc-{next(versions, 'unknown')}"
    path = Path(__file__).with_name("proved_fingerprints") / f"{name}.json"
    if not path.exists():
        pytest.skip(f"there is no {path.name}")
    return json.loads(path.read_text())


@pytest.mark.parametrize(("kind", "name"), CALLS)
def test_they_compile_to_the_code_that_was_proved(compiler, kind, name):
    expected, kernels = recorded(kind)[name], ["fused_prefill", "fused_step"] if kind == "sm90" else None
    usages, faults = compiler.call(compiling.compile_case, "sm_90", *USUAL_CALLS[name], PROVED[kind], kernels)
    assert not faults, "\n".join(faults)
    assert {usage.kernel: usage.code.fingerprint for usage in usages} == expected


@pytest.mark.parametrize("name", ["auto", "sm90", "triton"])
def test_only_a_forced_back_end_runs_their_successors(monkeypatch, name):
    x, problem = received(lambda: fd.decode(**make_case(shape=(1,), dims=(128, 128))))
    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_90"))
    assert plans.choose(x, problem, read_controls(name))[0] is (PROVED["sm90"] if name == "auto" else BACKENDS[name])


@pytest.fixture
def proved(backend, monkeypatch):
    if backend.name == "torch":
        pytest.skip("it has no kernels")
    monkeypatch.setitem(BACKENDS, backend.name, PROVED[backend.name])
    return lambda phase: Kernel(backend, phase)


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_a_layer_s_calls_are_right(proved, phase):
    routing = {"slots": slot_table(2, 3), "accepted": [2, 1]} if phase == "verify" else {"has_state": [True, False]}
    lengths = [40, 3] if phase == "prefill" else [3, 1]
    proved(phase).check(proved(phase).case(lengths=lengths, pool_slots=7, **LAYER, **routing))


@pytest.mark.emulated
def test_a_commit_without_counts_leaves_drafts_pending(proved):
    case = proved("verify").case(lengths=[2, 1], journal=4)
    proved("verify").check(case)
    proved("verify").check_commit(case["state"])
    proved("verify").check_commit(case["state"], slots=[2, 1], accepted=[1, 1])
