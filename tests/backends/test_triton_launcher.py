"""The installed Triton's own launcher, over a stub of the driver. The `launch_` functions run in a new process."""

import ctypes
import importlib.util
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import compiling
import pytest
import torch
from harness import assert_same_bits
from variants import prefill, step

import flashdelta as fd
from flashdelta.backends.gpu.launch import Strides
from flashdelta.runtime.plans import planning_afresh
from flashdelta.tools.inspection.calls import launches

pytestmark = pytest.mark.slow

STREAM = 0x5151
ADDRESSES = [(index + 1) << 33 for index in range(100)]
CALLS = {"bundled pointers": step, "separate pointers": prefill}


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    if torch.cuda.is_available() or not shutil.which("gcc"):
        pytest.skip("the stub needs gcc, and stands in for a driver only where there is none")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    source = Path(__file__).with_name("stub_driver.c")
    flags = "-shared", "-fPIC", f"-I{headers}", f"-Wl,-soname,{library.name}"
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    return library


@pytest.fixture(scope="module")
def compiler():
    with compiling.compiler() as process:
        yield process


def launch_over_the_stub(stub, make, release="3.9.0"):
    """What the driver was given for a call's first kernel, what it should have been, and the launch hook's count."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    os.environ["TRITON_LIBCUDA_PATH"] = str(stub.parent)
    sys.setdlopenflags(os.RTLD_LAZY)  # the stub lacks the functions that are never called
    driver, hooked = ctypes.CDLL(stub), []
    launch = launches(*compiling.operands_of(make, {"dims": (16, 16)}), "triton", fd.Device.named("sm_90"))[0]
    expected = [struct.pack("Q", ADDRESSES[pointer.index]) for pointer in launch.pointers if pointer]
    expected += _encoded(tuple(launch.arguments))
    ctypes.c_int.in_dll(driver, "parameter_count").value = len(expected)
    (ctypes.c_int * len(expected)).in_dll(driver, "parameter_sizes")[:] = [len(value) for value in expected]
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_capability=lambda _: (9, 0)),
        mock.patch.object(type(triton.runtime.driver), "active", property(lambda _: CudaDriver())),
        mock.patch.object(triton, "__version__", release),
        mock.patch.object(triton.knobs.runtime, "launch_enter_hook", hooked.append),
    ):
        launch.load()(ADDRESSES, STREAM, launch.numbers)
    ptx = launch.compile(GPUTarget("cuda", 90, 32)).asm["ptx"]
    declared = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+) .*_kernel_param_", ptx)]
    assert declared[: len(expected)] == [len(value) for value in expected]

    def read(name, count):
        return list((ctypes.c_uint64 * count).in_dll(driver, name))

    given = read("grid_and_stream", 4) + read("parameters", len(expected))
    return given, [*launch.grid, 1, STREAM, *(int.from_bytes(value, "little") for value in expected)], len(hooked)


def _encoded(argument):
    if isinstance(argument, Strides):
        return [struct.pack("q", stride) for stride in argument.values]
    if isinstance(argument, tuple):
        return [value for item in argument for value in _encoded(item)]
    return [struct.pack({int: "i", float: "f"}[type(argument)], argument)] if type(argument) in (int, float) else []


def launch_and_fail(environment, stub):
    os.environ.pop("CC", None)
    os.environ.update(environment)
    with pytest.raises(RuntimeError) as raised:
        launch_over_the_stub(stub, step)
    return str(raised.value)


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("release", "hooks"), [("3.9.0", 0), ("3.60.0", 1)], ids=["private", "public"])
def test_the_driver_gets_the_grid_the_stream_and_every_argument(compiler, stub, make, release, hooks):
    given, expected, hooks_called = compiler.call(launch_over_the_stub, stub, make, release)
    assert given == expected
    assert hooks_called == hooks  # only the public launcher calls them


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"PATH": ""}, "Failed to find C compiler"),
        ({"CC": "false"}, "non-zero exit status"),
        ({"TRITON_CACHE_DIR": f"{os.devnull}/cache"}, "Not a directory"),
    ],
    ids=["no C compiler", "a compiler that fails", "no cache"],
)
def test_a_machine_that_lacks_what_triton_needs_is_told_what(stub, tmp_path, environment, cause):
    with compiling.compiler() as process:
        message = process.call(launch_and_fail, {"TRITON_CACHE_DIR": str(tmp_path)} | environment, stub)
    assert re.search(f"C compiler .* Python's headers.*TRITON_CACHE_DIR.*{cause}", message)


@pytest.mark.gpu
def test_the_public_launcher_gives_the_same_bits(kernel, monkeypatch):
    private = kernel.check(kernel.case(lengths=[kernel.length(70), 3]))
    monkeypatch.setattr("triton.__version__", "3.60.0")
    with planning_afresh():
        assert_same_bits(kernel.check(kernel.case(lengths=[kernel.length(70), 3])), private)
