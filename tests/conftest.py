"""Runs each test on every back end that this machine can drive."""

import os

import pytest
import torch

HAS_CARD = torch.cuda.is_available()
if not HAS_CARD:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("harness")

from harness import Backend, Kernel  # noqa: E402

import flashdelta as fd  # noqa: E402
from flashdelta import dispatch, plans  # noqa: E402

# The torch back end as it runs off the CPU, where it may not read offsets or slots.
SYNC_FREE = "torch_sync_free"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a card, and runs on the GPU back ends only")
    config.addinivalue_line(
        "markers", "heavy: too large for Triton's interpreter and the sync-free torch path on a CPU"
    )
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CARD:
        pytest.skip("needs a GPU")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    gpu, heavy = (metafunc.definition.get_closest_marker(name) for name in ("gpu", "heavy"))
    names = [] if gpu else ["torch"] if heavy else ["torch", SYNC_FREE]
    if HAS_CARD or gpu:
        names += [name for name in dispatch.BACKENDS if name != "torch"]
    elif not heavy:
        names.append("triton")
    metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.delenv("FLASHDELTA_BACKEND", raising=False)
    monkeypatch.delenv("FLASHDELTA_CHECK", raising=False)


@pytest.fixture
def backend(request, monkeypatch):
    if request.param == SYNC_FREE:
        monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="mps"))
        monkeypatch.setattr(plans, "_plans", {})
    if request.param in ("torch", SYNC_FREE):
        return Backend("torch", "cpu")
    return Backend(request.param, "cuda" if HAS_CARD else "cpu")


@pytest.fixture(params=["prefill", "decode"])
def phase(request):
    return request.param


@pytest.fixture
def kernel(backend, phase):
    """Each call on each back end."""
    return Kernel(backend, phase)


@pytest.fixture
def prefill(backend):
    return Kernel(backend, "prefill")


@pytest.fixture
def decode(backend):
    return Kernel(backend, "decode")
