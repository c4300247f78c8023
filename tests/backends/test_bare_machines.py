"""Slim containers, mismatched tools and idle servers. The card and its driver are mocks; the compilers are real."""

import ast
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cases import LAYER, make_case
from compiling import operands_of
from packaging.version import Version
from variants import step

import flashdelta as fd
from flashdelta.backends import toolchain
from flashdelta.backends.cuda import driver, nvrtc
from flashdelta.backends.gpu.signals import keeping_signal_actions
from flashdelta.runtime import plans
from flashdelta.runtime.controls import read_controls

pytestmark = pytest.mark.slow

PACKAGE = Path(fd.__file__).parent


def run_python(program, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return process


IDLE_SERVER = """
import concurrent.futures, queue, signal, sys, threading, time
from flashdelta.backends.gpu.signals import _action

def compile_with_nvrtc():
    from flashdelta.backends.cuda import nvrtc
    nvrtc.compile_source("empty.cu", ())

def compile_with_triton():
    from compiling import compile_case
    from variants import prefill
    assert compile_case("sm_90", prefill, {}, "triton", ["schedule"])[0]

def actions():
    restorer = 0x04000000  # glibc adds this flag to any action that it sets
    return [(action.handler, action.flags & ~restorer) for action in map(_action, signal.valid_signals())]

def send_until_handled():
    while True:
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

signal.signal(signal.SIGTERM, lambda *_: (signal.signal(signal.SIGTERM, signal.SIG_IGN), sys.exit(0)))
before = actions()
concurrent.futures.ThreadPoolExecutor().submit(globals()[f"compile_with_{sys.argv[1]}"]).result()
assert actions() == before
threading.Thread(target=send_until_handled, daemon=True).start()
queue.Queue().get()
"""


@pytest.mark.parametrize("compiler", ["nvrtc", "triton"])
def test_an_idle_server_handles_sigterm_after_a_cold_start(compiler, tmp_path):
    assert not run_python(IDLE_SERVER, compiler, TRITON_CACHE_DIR=str(tmp_path), CUDA_CACHE_DISABLE="1").stdout


def test_a_handler_that_is_set_during_a_compile_stays():
    received, original = [], signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        with keeping_signal_actions():
            signal.signal(signal.SIGUSR2, lambda number, _: received.append(number))
        signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, original)
    assert received == [signal.SIGUSR2]


SLIM_CALLS = """
import contextlib, sys
from unittest import mock
sys.modules["triton"] = None
import torch
import flashdelta as fd
from cases import LAYER, make_case
from flashdelta.backends.cuda import driver

cuda, launch = driver.cuda, mock.Mock(return_value=0)
names = "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute"
vars(cuda).update({name: mock.Mock(return_value=(0, 1)) for name in names})
driver._entry_point = {"cuLaunchKernelEx": launch}.get
fd.Device.of = lambda _: fd.Device(arch="sm_90", triton=False)
torch.cuda.device, torch.cuda.current_device = contextlib.nullcontext, lambda: None
torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: None, lambda _: 0

fd.decode(**make_case(shape=(2,), dims=(128, 128), **LAYER))
assert cuda.cuModuleLoadData.call_args.args[0].startswith(b"\\x7fELF")
assert launch.call_count == 1
driver._map_encoder = lambda _: lambda *_: b""
fd.prefill(**make_case(lengths=[2000] + [1] * 15, dims=(128, 128), state_dtype=torch.bfloat16, **LAYER))
assert launch.call_count == 7
"""


def test_the_cuda_kernels_need_no_triton_c_compiler_or_home():
    # Nothing can be made under a device file, even by root.
    process = run_python(SLIM_CALLS, PATH="", HOME=f"{os.devnull}/home", XDG_CACHE_HOME="", FLASHDELTA_CACHE_DIR="")
    assert "cannot cache its kernels" in process.stderr


def test_a_step_that_is_not_fused_says_that_it_needs_triton(monkeypatch):
    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_90", triton=False))
    with plans.planning_afresh(), pytest.raises(fd.BackendError, match="Triton is not installed"):
        fd.decode(**make_case(shape=(2,), dims=(128, 128), **LAYER), fusions=fd.Fusions(norm=False))


@pytest.fixture
def card(monkeypatch):
    """Describes a mock card, as `Device.of` would a real one."""

    def describe(major, minor, *, driver_version=13000):
        sizes = {"multi_processor_count": 132, "shared_memory_per_block": 48 << 10, "warp_size": 32}
        properties = SimpleNamespace(major=major, minor=minor, **sizes)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(driver.cuda, "cuDriverGetVersion", lambda: (0, driver_version))
        return fd.Device.of("cuda")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    for probe in ("probe_nvrtc", "probe_driver", "probe_triton"):
        monkeypatch.setattr(f"flashdelta.backends.device.{probe}", getattr(toolchain, probe).__wrapped__)
    return describe


def chosen_for(device, monkeypatch, backend="auto", **options):
    monkeypatch.setattr(fd.Device, "of", lambda _: device)
    return plans.choose(*operands_of(step, options), read_controls(backend))[0].name


@pytest.mark.parametrize(("compiler", "supported"), [((13, 0), 13000), ((13, 2), 13000), ((12, 8), 13010)])
@pytest.mark.filterwarnings("error")
def test_a_driver_takes_any_nvrtc_up_to_its_own_major_version(card, compiler, supported, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: compiler)
    assert chosen_for(card(9, 0, driver_version=supported), monkeypatch) == "sm90"


def test_an_nvrtc_that_is_newer_than_the_driver_leaves_the_card_to_triton(card, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    device, reason = card(9, 0, driver_version=12080), r"NVRTC 13\.0 is newer than the driver, which has CUDA 12\.8"
    with pytest.warns(UserWarning, match=f"using Triton.*{reason}.*install"):
        assert chosen_for(device, monkeypatch) == "triton"
    with pytest.raises(fd.BackendError, match=reason):
        chosen_for(device, monkeypatch, "sm90")
    with warnings.catch_warnings(action="error"):  # these would have run on Triton anyway
        assert chosen_for(device, monkeypatch, "triton") == chosen_for(device, monkeypatch, dims=(80, 80)) == "triton"


def test_an_nvrtc_that_does_not_know_hopper_is_refused(card, monkeypatch):
    monkeypatch.setattr(nvrtc, "_FLAGS", ("--gpu-architecture=sm_999",))
    assert "gpu-architecture" in fd.select_backend("decode", device=card(9, 0)).refusals["sm90"]


WITHOUT_LIBNVRTC = """
import cuda.pathfinder

def find_nothing(name):
    raise cuda.pathfinder.DynamicLibNotFoundError(f"no lib{name}")

cuda.pathfinder.load_nvidia_dynamic_lib = find_nothing
from flashdelta.backends.toolchain import probe_nvrtc
print(probe_nvrtc("sm_90"))
"""


def test_bindings_without_their_library_say_what_to_install():
    fault = run_python(WITHOUT_LIBNVRTC).stdout
    assert "install cuda-bindings and nvidia-cuda-nvrtc" in fault and "no libnvrtc" in fault


# The first release of Triton that compiles for each. On sm_107, 3.6 and 3.7 abort.
@pytest.mark.parametrize(("capability", "first"), [((8, 7), "3.6"), ((11, 0), "3.7"), ((10, 7), "3.9"), ((99, 0), "9")])
def test_a_card_is_refused_exactly_if_this_triton_cannot_compile_for_it(card, capability, first, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{os.devnull}/cache")  # no fault of the card
    device = card(*capability)
    if Version(importlib.metadata.version("triton")) >= Version(first):
        assert chosen_for(device, monkeypatch) == "triton"
    else:
        with pytest.warns(UserWarning, match=f"cannot compile for {device.arch} .*install a newer one"):
            assert chosen_for(device, monkeypatch) == "torch"


def run_on_import(tree):
    """The nodes outside the bodies of functions."""
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            yield node
            yield from run_on_import(node)


def private_names(path):
    for node in run_on_import(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = "." * node.level + f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (name for name in names if re.match(r"(os|torch)(\.\w+)*\._[^_]", name))


def test_no_module_names_anything_private_to_os_or_torch_as_it_loads():
    assert [(path.name, name) for path in PACKAGE.rglob("*.py") for name in private_names(path)] == []


PLAIN_ENVIRONMENT = """
import os, torch
os.environ = dict(os.environ)
import flashdelta as fd
from cases import make_case
os.environ["FLASHDELTA_BACKEND"] = "sm90"
try:
    fd.decode(**make_case(shape=(2,)))
except fd.BackendError as refusal:
    print(refusal)
"""


def test_any_mapping_will_do_as_the_environment():
    assert run_python(PLAIN_ENVIRONMENT).stdout.startswith("FLASHDELTA_BACKEND=sm90 cannot serve")
