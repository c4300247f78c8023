"""Choosing a back end, and what importing the package needs."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import LAYER, make_case
from compiling import operands_of
from harness import same_bits
from variants import step

import flashdelta as fd
from flashdelta.runtime.dispatch import BACKENDS
from flashdelta.tools.inspection.calls import launches

PACKAGE = Path(fd.__file__).parent
A100, H100, CPU = fd.Device(arch="sm_80"), fd.Device(arch="sm_90"), fd.Device(arch="cpu")


@pytest.mark.also_verify
@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (A100, "sm80"),
        (fd.Device(arch="sm_89"), "sm80"),
        (fd.Device(arch="sm_120"), "sm90"),
        (fd.Device(arch="sm_87"), "triton"),  # its spills are not known
        (fd.Device(arch="sm_110"), "triton"),
        (fd.Device(arch="sm_80", nvrtc=False), "triton"),
        (fd.Device(arch="gfx942"), "triton"),
        (fd.Device(arch="sm_90", nvrtc=False), "triton"),
        (fd.Device(arch="sm_75"), "torch"),
        (fd.Device(arch="sm_80", triton=False, nvrtc=False), "torch"),
        (fd.Device(arch="mps"), "torch"),
        (fd.Device(arch="cpu", interpreted=True), "torch"),
        (CPU, "torch"),
        ("cpu", "torch"),
    ],
)
def test_auto_picks_the_fastest_back_end_that_serves_the_device(phase, device, expected):
    choice = fd.select_backend(phase, device=device)
    assert choice.backend == expected
    assert "fastest" in choice.reason
    assert expected not in choice.refusals


STEPS = ("decode", "verify")


@pytest.mark.parametrize(
    ("phase", "shape"),
    [
        ("prefill", {}),
        ("prefill", {"dtype": torch.float16}),
        ("prefill", {"key_dim": 96, "value_dim": 192}),
        *((phase, shape) for phase in STEPS for shape in ({}, {"dtype": torch.float32})),
        *((phase, {"key_dim": size, "value_dim": size}) for phase in STEPS for size in (64, 96, 192, 256)),
    ],
)
def test_hopper_uses_the_fastest_back_end_of_all(phase, shape):
    assert fd.select_backend(phase, device=H100, **shape).backend == next(iter(BACKENDS)) == "sm90"


@pytest.mark.parametrize(
    ("phase", "shape", "reason"),
    [
        ("prefill", {"dtype": torch.float32}, "bf16 or fp16"),
        ("prefill", {"key_dim": 192}, "K of at most 128"),
        *((phase, {size: 160}, "= 160") for phase in ("prefill", *STEPS) for size in ("key_dim", "value_dim")),
    ],
)
def test_triton_serves_every_other_call_on_hopper(phase, shape, reason):
    choice = fd.select_backend(phase, device=H100, **shape)
    assert choice.backend == "triton"
    assert reason in choice.refusals["sm90"]


def test_hopper_needs_no_triton():
    card = fd.Device(arch="sm_90", triton=False)
    assert [fd.select_backend(phase, device=card).backend for phase in ("prefill", *STEPS)] == ["sm90"] * 3


@pytest.mark.parametrize(
    ("arch", "name", "value_dim"), [("sm_90", "sm90", 192), ("sm_120", "sm90", 128), ("sm_80", "sm80", 128)]
)
def test_a_prefill_that_has_triton_kernels_needs_triton(arch, name, value_dim):
    card = fd.Device(arch=arch, triton=False)
    assert "Triton" in fd.select_backend("prefill", device=card, value_dim=value_dim).refusals[name]
    assert fd.select_backend("decode", device=card, value_dim=value_dim).backend == name


@pytest.mark.parametrize(
    ("arch", "name", "target", "has_clusters"),
    [
        ("sm_86", "sm80", ("sm_86", "sm_86"), False),
        ("sm_90", "sm80", ("sm_80", "sm_90"), False),
        ("sm_90", "sm90", ("sm_90a", "sm_90a"), True),
        ("sm_120", "sm90", ("sm_120", "sm_120"), True),
    ],
)
def test_a_layer_s_step_is_one_launch_for_its_card(arch, name, target, has_clusters):
    card = fd.Device(arch=arch)
    assert fd.select_backend("decode", device=card, backend=name).backend == name
    (launch,) = launches(*operands_of(step, LAYER), name, card)
    assert (launch.target, [kernel.cluster > 1 for kernel in launch.kernels]) == (target, [has_clusters])


@pytest.mark.also_verify
@pytest.mark.parametrize(
    ("device", "reason"),
    [
        (CPU, "needs a GPU"),
        (fd.Device(arch="sm_75"), "sm_80 or newer"),
        (fd.Device(arch="sm_90", triton=False), "not installed"),
    ],
)
def test_a_refusal_gives_its_reason(phase, device, reason):
    assert reason in fd.select_backend(phase, device=device).refusals["triton"]
    with pytest.raises(fd.BackendError, match=f"^backend=triton.*{reason}"):
        fd.select_backend(phase, device=device, backend="triton")


def test_the_environment_forces_a_back_end_and_the_argument_overrides_it(phase, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", "torch")
    choice = fd.select_backend(phase, device=A100)
    assert (choice.backend, choice.reason) == ("torch", "forced by FLASHDELTA_BACKEND=torch")
    assert fd.select_backend(phase, device=A100, backend="triton").backend == "triton"


def test_an_empty_variable_means_auto(monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", "")
    assert fd.select_backend("decode", device=A100).backend == "sm80"


@pytest.mark.parametrize(("forced", "error"), [("triton", fd.BackendError), ("fastest", ValueError)])
def test_a_call_obeys_the_environment_even_after_an_earlier_call(phase, forced, error, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    case = make_case(lengths=[3])
    before = getattr(fd, phase)(**case).state.clone()
    monkeypatch.setenv("FLASHDELTA_BACKEND", forced)
    with pytest.raises(error, match=f"^FLASHDELTA_BACKEND.*{forced}"):
        getattr(fd, phase)(**case)
    assert same_bits(case["state"].tensor, before)


def test_falling_back_to_torch_on_a_gpu_warns(monkeypatch):
    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_80", triton=False))
    with pytest.warns(UserWarning, match="slow torch back end.*Triton is not installed"):
        fd.prefill(**make_case(lengths=[3]))


@pytest.mark.parametrize(
    ("question", "error"),
    [({"phase": "train"}, ValueError), ({"dtype": torch.float64}, TypeError), ({"key_dim": 257}, ValueError)],
)
def test_a_bad_question_is_named(question, error):
    with pytest.raises(error, match=f"^{next(iter(question))} must be"):
        fd.select_backend(**{"phase": "prefill", "device": H100} | question)


WITHOUT_TRITON = """
import sys
sys.modules.update(dict.fromkeys(["triton", "cuda", "pytest", "transformers", "fla", "vllm", "aiter"]))
import torch
import flashdelta as fd
import flashdelta.cli
from flashdelta.adapters import aiter, fla, ggml, transformers, vllm

choice = fd.select_backend("prefill", device="cpu")
assert choice.backend == "torch" and "not installed" in choice.refusals["triton"]
torch.manual_seed(0)
inputs = *torch.randn(3, 1, 70, 2, 128), -torch.rand(1, 70, 2), torch.rand(1, 70, 2)
for call in (fd.prefill, fd.decode):
    torch.testing.assert_close(tuple(call(*inputs)), tuple(t.float() for t in fd.reference(*inputs)))
assert not torch.cuda.is_initialized()
"""


@pytest.mark.slow
def test_the_package_needs_no_gpu_triton_or_toolkit():
    # No program is on the path, so there is no nvcc and no C compiler either.
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent), "CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    process = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def imports_the_reference(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            if any("reference" in name.split(".") for name in names):
                return True
    return False


def test_no_compute_path_imports_the_reference():
    tools = {"cli", "bench", "checking"}  # they measure errors against it
    modules = [path for path in PACKAGE.rglob("*.py") if tools.isdisjoint(path.relative_to(PACKAGE).parts)]
    assert [path for path in modules if imports_the_reference(path)] == [PACKAGE / "__init__.py"]
