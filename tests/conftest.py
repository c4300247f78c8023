"""Runs each test on every back end that this machine can drive."""

import collections
import gc
import os
import zlib

import pytest
import torch

HAS_CARD = torch.cuda.is_available()
if not HAS_CARD:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
torch.set_num_threads(1)  # the tensors are small, and threads that wait for a busy core slow the suite twentyfold

pytest.register_assert_rewrite("harness")

from harness import Backend, Kernel, VerifyInPlace  # noqa: E402

import flashdelta as fd  # noqa: E402
from flashdelta.runtime import dispatch, plans  # noqa: E402

# The torch back end as it runs off the CPU, where it may not read offsets or slots.
SYNC_FREE = "torch_sync_free"
GPU_BACKENDS = [name for name in dispatch.BACKENDS if name != "torch"]
CUDA_BACKENDS = ["sm90", "sm80"]
MARKERS = {
    "gpu": "needs a card, and runs on the GPU back ends only",
    "heavy": "too large for Triton's interpreter and the sync-free torch path on a CPU",
    "emulated": "without a card, also runs on the CUDA back ends, in the emulator",
    "only_on": "runs on these back ends and no others, with all its parameters in the emulator or the interpreter",
    "sweep": "costs compiles that few other tests share; leave it out for a quick run on a card",
    "sampled": "the interpreter runs a sample of its parameters, as the emulator does for every test",
    "slow": "in the slow tier, as every run in the interpreter or the emulator is by default",
    "quick": "in the quick tier on every back end, with all its parameters",
    "also_verify": "`kernel` is a verify too, one that does the work of a decode",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:triton.runtime.interpreter")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CARD:
        pytest.skip("needs a GPU")


def pytest_generate_tests(metafunc):
    markers = ("gpu", "heavy", "emulated", "also_verify")
    gpu, heavy, emulated, also_verify = map(metafunc.definition.get_closest_marker, markers)
    if "backend" in metafunc.fixturenames:
        names = [] if gpu else ["torch"] if heavy else ["torch", SYNC_FREE]
        if HAS_CARD or gpu:
            names += GPU_BACKENDS
        else:
            names += ([] if heavy else ["triton"]) + (CUDA_BACKENDS if emulated else [])
        only_on = metafunc.definition.get_closest_marker("only_on")
        metafunc.parametrize("backend", only_on.args if only_on else names, indirect=True)
    if "phase" in metafunc.fixturenames and not _is_parametrized(metafunc, "phase"):
        metafunc.parametrize("phase", ["prefill", "decode", *(["verify"] if also_verify else [])])


def _is_parametrized(metafunc, name):
    lists = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    return any(name in (names.replace(" ", "").split(",") if isinstance(names, str) else names) for names in lists)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    dropped = set()
    if config.getoption("--card-only"):
        dropped = {item for item in items if not item.get_closest_marker("gpu") and _backend(item) not in GPU_BACKENDS}
    elif not HAS_CARD and not config.getoption("--exhaustive"):
        dropped = set(_outside_the_sample(items))
    if (tier := _tier(config)) != "all":
        dropped |= {item for item in items if _is_slow(item) != (tier == "slow")}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _tier(config):
    is_plain = config.args_source != config.ArgsSource.ARGS and not config.option.keyword
    is_plain &= not (config.getoption("--card-only") or config.getoption("--exhaustive"))
    return config.getoption("--tier") or ("quick" if is_plain else "all")


def _is_slow(item):
    """On a card those back ends are slow too, because most tests compile a kernel."""
    if item.get_closest_marker("quick"):
        return False
    return bool(item.get_closest_marker("slow")) or _backend(item) in GPU_BACKENDS


def _backend(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _outside_the_sample(items):
    """Each slow stand-in for a card runs a test with just one set of parameters, picked by the test's name.

    sm80 is nearly all sm90's step and Triton's prefill, so it runs only one test in eight.
    """
    groups = collections.defaultdict(list)
    for item in items:
        backend = None if item.get_closest_marker("quick") or item.get_closest_marker("only_on") else _backend(item)
        if backend in CUDA_BACKENDS or (backend == "triton" and item.get_closest_marker("sampled")):
            groups[item.path, item.originalname, backend, item.callspec.params.get("phase")].append(item)
    for (_, name, backend, phase), group in groups.items():
        chosen = zlib.crc32(f"{name} {phase}".encode()) + GPU_BACKENDS.index(backend)
        is_left_out = backend == "sm80" and (phase == "prefill" or chosen // 256 % 8)
        yield from (item for index, item in enumerate(group) if is_left_out or index != chosen % len(group))


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("BACKEND", "CHECK", "FUSE_CONV", "FUSE_NORM", "FUSE_SNAPSHOTS"):
        monkeypatch.delenv(f"FLASHDELTA_{name}", raising=False)


@pytest.fixture(autouse=True)
def no_plans():
    """A plan keeps the device, the back end and the tiles that it was built for, and tests patch all of them."""
    plans.forget_plans()


@pytest.fixture(autouse=True)
def no_fault_is_left_unseen():
    yield
    if HAS_CARD and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    fd.raise_faults()


@pytest.fixture(autouse=True)
def spare_the_card():
    """Other test processes share its memory."""
    yield
    if HAS_CARD and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def backend(request, monkeypatch):
    if request.param == SYNC_FREE:
        monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="mps"))
    if request.param in GPU_BACKENDS and _takes_card_for_full(request):
        monkeypatch.setattr("flashdelta.backends.triton.is_busy", lambda *_: True)
        monkeypatch.setattr("flashdelta.backends.cuda.division.leaves_card_idle", lambda *_: False)
    if request.param in GPU_BACKENDS and not HAS_CARD:
        import interpreting  # it needs Triton, which the torch back end's tests do not

        interpreting.call_helpers_directly()
        interpreting.check_bounds()
    if request.param in ("torch", SYNC_FREE):
        yield Backend("torch", "cpu")
    elif request.param in CUDA_BACKENDS and not HAS_CARD:
        import emulator

        with emulator.standing_in():
            yield Backend(request.param, "cpu")
    elif request.param in CUDA_BACKENDS and fd.Device.of("cuda").capability < dispatch.BACKENDS[request.param].oldest:
        pytest.skip("needs a newer NVIDIA card")
    else:
        yield Backend(request.param, "cuda" if HAS_CARD else "cpu")


def _takes_card_for_full(request):
    """Steps have other kernels on a full card, and tests are small. So every other test takes its card for one."""
    return zlib.crc32(request.node.name.encode()) % 2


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
