"""The real kernels compile with no GPU: Triton's for every card and within its shared memory, CUDA's without a spill.

`--exhaustive` compiles every call of `every_triton_call`, at every size, for every card.
"""

import re

import compiling
import pytest
from cases import LAYER
from compiling import compile_case, compile_every_size, operands_of
from variants import (
    BF16,
    CUDA_PREFILLS,
    CUDA_STEPS,
    FP16,
    FP32,
    SHAPED_PREFILLS,
    SHAPED_STEPS,
    SPLIT,
    USUAL_CALLS,
    every_triton_call,
    many_rows,
    mixed,
    prefill,
    step,
    variants,
)

import flashdelta as fd
from flashdelta.backends.cuda import driver, nvrtc
from flashdelta.backends.device import CARDS
from flashdelta.backends.toolchain import probe_triton
from flashdelta.runtime.dispatch import BACKENDS
from flashdelta.tools.inspection.calls import launches

pytestmark = pytest.mark.slow

SPILL_FREE = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "sm_80")  # at head size 128 with bf16

# Each card has the calls that come nearest to its limits.
REPRESENTATIVE = {
    "gfx90a": [(step, {"rule": "gdn", "form": "rolling", "conv": 4, "norm": "silu"})],
    "gfx942": [(step, {"rule": "kda", "form": "deferred", "conv": 4, "width": 8})],
    "gfx950": [
        (prefill, {"rule": "gdn2", "gates": "softplus", "checkpoint_every": 7}),
        (step, {"rule": "gdn", "form": "rolling", "width": 9, "norm": "silu"}),
    ],
    "gfx1100": [
        (prefill, {"rule": "gdn2", "dims": (256, 256)}),
        (prefill, {"rule": "gdn", "gates": "softplus", "layout": "kv"}),
        (prefill, {"rule": "kda", "checkpoint_every": 7, "layout": "kv", "state_dtype": BF16}),
        (step, {"rule": "gdn2", "dims": (256, 256), "dtype": FP32, "state": None}),
        (step, {"rule": "gdn2", "gates": "bounded", "form": "side", "conv": 4, "layout": "kv", "state_dtype": BF16}),
    ],
    "gfx1201": [(prefill, {"rule": "gdn2", "gates": "softplus"})],
    "sm_80": [
        (prefill, {"rule": "gdn2", "gates": "bounded", "tokens": SPLIT, "checkpoint_every": 64, "layout": "kv"}),
        (prefill, {"rule": "gdn2", "checkpoint_every": 64}),
        (prefill, {"rule": "kda", "checkpoint_every": 7, "layout": "kv", "state_dtype": BF16}),
        (step, {"rule": "kda", "form": "side", "tree": True, "conv": 4, "norm": "sigmoid"}),
        (step, {"rule": "gdn", "form": "table", "layout": "kv", "norm": "silu"}),
        (step, {"rule": "gdn2", "form": "deferred", "norm": "silu"}),
    ],
    "sm_86": [
        (prefill, {"rule": "gdn2", "dims": (256, 256), "state_dtype": BF16}),
        (step, {"rule": "gdn2", "form": "commit", "conv": 4, "layout": "kv"}),
    ],
    "sm_89": [
        (prefill, {"rule": "kda", "dtype": FP32, "state": "tensor"}),
        (step, {"rule": "gdn2", "form": "table", "dims": (96, 192), "conv": 2, "state_dtype": FP16}),
    ],
    "sm_90": [
        *USUAL_CALLS.values(),
        (prefill, {"rule": "gdn2", "gates": "softplus", "dims": (64, 64), "state": None, "dtype": FP16, "conv": 2}),
        (prefill, {"rule": "gdn", "dtype": FP32, "dims": (256, 256), "allow_tf32": True}),
        (prefill, {"rule": "gdn2", "dims": (256, 256), "gate_dtype": FP32, "checkpoint_every": 64}),
        (step, {"rule": "gdn", "form": "replay", "tree": True, "conv": 3, "width": 64, "dims": (64, 64)}),
    ],
    "sm_100": [
        (prefill, {"rule": "gdn", "gates": "negative_eigenvalues", "tokens": SPLIT, "checkpoint_every": 16}),
        (step, {"rule": "kda", "gates": "bounded", "layout": "kv", "state_dtype": BF16, "dtype": FP16}),
    ],
    "sm_120": [
        (prefill, {"rule": "gdn", "dims": (96, 192), "conv": 3}),
        (step, {"rule": "gdn", "gates": "softplus", "dims": (256, 256), "conv": 4, "norm": "silu"}),
    ],
}


def pytest_generate_tests(metafunc):
    if "arch" in metafunc.fixturenames:
        is_exhaustive = metafunc.config.getoption("--exhaustive")
        calls = [
            pytest.param(arch, *call.values, id=f"{arch}-{call.id}")
            for arch in CARDS
            for make, options in (every_triton_call() if is_exhaustive else REPRESENTATIVE.get(arch, ()))
            for call in variants(make, [options])
        ]
        metafunc.parametrize(("arch", "make", "options"), calls)
    if "card" in metafunc.fixturenames:
        metafunc.parametrize(
            ("name", "card", "make", "options"), list(cuda_calls(metafunc.config.getoption("--exhaustive")))
        )


@pytest.fixture(scope="module")
def compiler():
    with compiling.compiler() as process:
        yield process


def test_triton_kernels_compile_and_fit(compiler, arch, make, options, pytestconfig):
    if CARDS[arch].is_new and (fault := probe_triton(arch, CARDS[arch].wave_size)):
        pytest.skip(fault)
    is_exhaustive = pytestconfig.getoption("--exhaustive")
    usages, faults = compiler.call(compile_every_size if is_exhaustive else compile_case, arch, make, options)
    assert not faults, "\n".join(faults)
    kernels = {usage.kernel for usage in usages}
    assert kernels >= ({"prepare", "scan"} if make is prefill else {"recurrence"})
    assert "chain" in kernels or options.get("tokens") != SPLIT

    dtype = options.get("dtype", BF16)
    if arch in SPILL_FREE and options.get("dims", (128, 128)) == (128, 128) and dtype == BF16:
        assert not [usage for usage in usages if usage.code.spills]
    # Blackwell's own instruction is the one whose loops race. RDNA has none for fp32.
    wanted = "v_mfma" if arch.startswith("gfx9") else "v_wmma" if arch.startswith("gfx") else ("mma.sync", "wgmma")
    for usage in usages:
        if usage.kernel in ("prepare", "scan", "chain") and not (wanted == "v_wmma" and dtype == FP32):
            assert usage.code.matrix_instructions, usage
            assert all(name.startswith(wanted) for name in usage.code.matrix_instructions), usage


def test_a_prompt_too_long_for_its_scratch_compiles(compiler):
    usages, faults = compiler.call(compile_every_size, "sm_90", prefill, {}, ["window"])
    assert usages and not faults, "\n".join(faults)


def cuda_calls(is_exhaustive):
    """Each card that dispatch gives the CUDA step. Without `--exhaustive`, all but Hopper take turns."""
    steps = [
        *variants(step, CUDA_STEPS),
        *variants(mixed, [LAYER | {"form": "rolling"}, LAYER | {"form": "replay", "rule": "kda"}]),
        *variants(many_rows, [LAYER | {"dims": (128, 128)}]),
    ]
    shaped = variants(step, SHAPED_STEPS)
    cards = [(name, arch) for name in ("sm90", "sm80") for arch in BACKENDS[name].spill_free]
    for index, (name, arch) in enumerate(cards):
        calls = steps + shaped if is_exhaustive else (steps + shaped)[index :: 4 * len(cards)]
        if arch == "sm_90":
            others = variants(prefill, SHAPED_PREFILLS) + shaped
            widening = {"rule": "gdn", "state_dtype": BF16, "state": "tensor"}  # it is the nearest to spilling
            calls = variants(prefill, [*CUDA_PREFILLS, widening]) + steps + others[:: 1 if is_exhaustive else 8]
        yield from (pytest.param(name, arch, *call.values, id=f"{arch}-{call.id}") for call in calls)


def test_cuda_kernels_compile_without_spills(name, card, make, options):
    device = fd.Device.named(card)
    steps = [step for step in launches(*operands_of(make, options), name, device) if isinstance(step, driver.Launch)]
    log = "".join(nvrtc.compile_source(launch.source, launch.macros, launch.target).log for launch in steps)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    assert all(kernel.shared_bytes <= device.shared_memory for launch in steps for kernel in launch.kernels)


def test_the_sm80_step_is_assembled_for_hopper_from_ampere_s_instructions():
    (launch,) = launches(*operands_of(step, LAYER), "sm80", fd.Device.named("sm_90"))
    compiled = nvrtc.compile_source(launch.source, launch.macros, launch.target)
    assert ".target sm_80" in compiled.ptx and "for 'sm_90'" in compiled.log
