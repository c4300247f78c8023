"""The real kernels compile for sm_90 with no GPU: Triton's within the card's shared memory, CUDA's without a spill."""

import contextlib
import re
import traceback

import pytest
import torch
from programs import views_of
from triton.backends.compiler import GPUTarget
from variants import BF16, CUDA_PREFILLS, CUDA_STEPS, FP16, FP32, prefill, step, variants

import flashdelta as fd
from flashdelta.backends import sm90, triton
from flashdelta.backends.sm90 import nvrtc
from flashdelta.backends.triton.launch import Launch
from flashdelta.bench.worker import Worker

HOPPER = fd.Device(arch="sm_90")
SPLIT = 4096  # tokens enough to cut a row of two heads across the card

TRITON_PREFILLS = [
    {"rule": "gdn", "gates": "softplus", "tokens": SPLIT, "conv": 4, "norm": "silu"},
    {"rule": "kda", "gates": "bounded", "tokens": SPLIT, "checkpoint_every": 64, "dtype": FP16, "layout": "kv"},
    {"rule": "gdn2", "gates": "softplus", "dims": (64, 64), "state": None, "conv": 2, "norm": "sigmoid"},
    {"rule": "gdn", "gates": "negative_eigenvalues", "dims": (96, 192), "checkpoint_every": 16, "conv": 3},
    {"rule": "gdn2", "dims": (256, 256), "state_dtype": BF16},
    {"rule": "kda", "dtype": FP32, "state": "tensor"},
    {"rule": "gdn", "dtype": FP32, "dims": (256, 256), "allow_tf32": True},
]
TRITON_STEPS = [
    {"rule": "gdn", "gates": "softplus", "conv": 4, "norm": "silu"},
    {"rule": "kda", "gates": "bounded", "layout": "kv", "state_dtype": BF16, "dtype": FP16},
    {"rule": "gdn2", "dims": (256, 256), "dtype": FP32, "state": None},
    {"rule": "gdn", "form": "rolling", "width": 9, "norm": "silu"},
    {"rule": "gdn2", "form": "table", "dims": (96, 192), "conv": 2, "state_dtype": FP16},
    {"rule": "kda", "form": "side", "tree": True, "conv": 4, "norm": "sigmoid"},
    {"rule": "gdn", "form": "replay", "tree": True, "conv": 3, "width": 64, "dims": (64, 64)},
    {"rule": "kda", "form": "deferred", "conv": 4, "width": 8},
    {"rule": "gdn2", "form": "commit", "conv": 4, "layout": "kv"},
    {"form": "table", "conv": 4, "norm": "silu", "fusions": fd.Fusions(conv=False, norm=False, snapshots=False)},
]


def steps_of(backend, make, options):
    phase, case = make(**options)
    build = backend.prefill_program if phase == "prefill" else backend.step_program
    return build(views_of(phase, case)[1], HOPPER).steps


def compile_triton(make, options):
    """Each kernel's shared memory, or the error. It runs in the process of `compiler`."""
    try:
        kernels = [launch.compile(GPUTarget("cuda", 90, 32)) for launch in steps_of(triton, make, options)]
    except Exception:
        return traceback.format_exc()
    return {kernel.name: kernel.metadata.shared for kernel in kernels if kernel.asm["cubin"]}


@pytest.fixture(scope="module")
def compiler():
    """Triton chooses between interpreting and compiling on import, so compiling takes a process of its own."""
    with contextlib.closing(Worker(torch.device("cpu"), timeout=900)) as worker:
        yield worker


@pytest.mark.parametrize(("make", "options"), variants(prefill, TRITON_PREFILLS) + variants(step, TRITON_STEPS))
def test_triton_kernels_compile(compiler, make, options, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shared_bytes = compiler.call(compile_triton, make, options)
    assert isinstance(shared_bytes, dict), shared_bytes
    assert max(shared_bytes.values()) <= HOPPER.shared_memory
    assert ("chain_kernel" in shared_bytes) == (options.get("tokens") == SPLIT)


@pytest.mark.parametrize(("make", "options"), variants(prefill, CUDA_PREFILLS) + variants(step, CUDA_STEPS))
def test_cuda_kernels_compile_without_spills(make, options):
    (launch,) = [launch for launch in steps_of(sm90, make, options) if not isinstance(launch, Launch)]
    log = nvrtc.compile_source(launch.source, launch.macros).log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
