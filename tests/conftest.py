"""Runs each test on every back end that this machine can drive."""

import os

import pytest
import torch

HAS_CARD = torch.cuda.is_available()
if not HAS_CARD:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
torch.set_num_threads(1)  # the tensors are small, and threads that wait for a busy core slow the suite twentyfold

pytest.register_assert_rewrite("harness")

from harness import Backend, Kernel, VerifyInPlace  # noqa: E402

import flashdelta as fd  # noqa: E402
from flashdelta import dispatch, plans  # noqa: E402

# The torch back end as it runs off the CPU, where it may not read offsets or slots.
SYNC_FREE = "torch_sync_free"
GPU_BACKENDS = [name for name in dispatch.BACKENDS if name != "torch"]
MARKERS = {
    "gpu": "needs a card, and runs on the GPU back ends only",
    "heavy": "too large for Triton's interpreter and the sync-free torch path on a CPU",
    "emulated": "without a card, also runs on the sm90 back end, in the emulator",
    "also_verify": "`kernel` is a verify too, one that does the work of a decode",
}


def pytest_addoption(parser):
    parser.addoption("--card-only", action="store_true", help="run only the tests that need a card or use one")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CARD:
        pytest.skip("needs a GPU")


def pytest_generate_tests(metafunc):
    gpu, heavy, emulated, also_verify = (metafunc.definition.get_closest_marker(name) for name in MARKERS)
    if "backend" in metafunc.fixturenames:
        names = [] if gpu else ["torch"] if heavy else ["torch", SYNC_FREE]
        if HAS_CARD or gpu:
            names += GPU_BACKENDS
        else:
            names += ([] if heavy else ["triton"]) + (["sm90"] if emulated else [])
        metafunc.parametrize("backend", names, indirect=True)
    if "phase" in metafunc.fixturenames and not _is_parametrized(metafunc, "phase"):
        metafunc.parametrize("phase", ["prefill", "decode", *(["verify"] if also_verify else [])])


def _is_parametrized(metafunc, name):
    lists = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    return any(name in (names.replace(" ", "").split(",") if isinstance(names, str) else names) for names in lists)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--card-only"):
        config.hook.pytest_deselected(items=[item for item in items if not _uses_the_card(item)])
        items[:] = filter(_uses_the_card, items)


def _uses_the_card(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return item.get_closest_marker("gpu") or parameters.get("backend") in GPU_BACKENDS


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("BACKEND", "CHECK", "FUSE_CONV", "FUSE_NORM", "FUSE_SNAPSHOTS"):
        monkeypatch.delenv(f"FLASHDELTA_{name}", raising=False)


@pytest.fixture
def backend(request, monkeypatch):
    if request.param == SYNC_FREE:
        monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="mps"))
        monkeypatch.setattr(plans, "_plans", {})
    if request.param in ("torch", SYNC_FREE):
        yield Backend("torch", "cpu")
    elif request.param == "sm90" and not HAS_CARD:
        import emulator  # it needs Triton, which the torch back end's tests do not

        with emulator.standing_in():
            yield Backend("sm90", "cpu")
    else:
        yield Backend(request.param, "cuda" if HAS_CARD else "cpu")


@pytest.fixture
def kernel(backend, phase):
    """Each call on each back end."""
    return (VerifyInPlace if phase == "verify" else Kernel)(backend, phase)


@pytest.fixture
def prefill(backend):
    return Kernel(backend, "prefill")


@pytest.fixture
def decode(backend):
    return Kernel(backend, "decode")


@pytest.fixture
def verify(backend):
    return Kernel(backend, "verify")
