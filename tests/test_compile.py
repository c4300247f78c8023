"""The real kernels compile for sm_90 with no GPU: Triton's within the card's shared memory, CUDA's without a spill."""

import contextlib
import itertools
import re
import traceback

import pytest
import torch
from cases import RULES, make_case, short_id, slot_table, with_checkpoints, with_side_buffer
from programs import views_of
from triton.backends.compiler import GPUTarget

import flashdelta as fd
from flashdelta.backends import sm90, triton
from flashdelta.backends.sm90 import nvrtc
from flashdelta.backends.triton.launch import Launch
from flashdelta.bench.worker import Worker

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HOPPER = fd.Device(arch="sm_90")
GATES = ("activated", "softplus", "softplus_no_bias", "bounded")
SPLIT = 4096  # tokens enough to cut a row of two heads across the card


def prefill(*, tokens=100, checkpoint_every=0, **options):
    case = make_case(lengths=[tokens], **{"dims": (128, 128)} | options)
    return "prefill", with_checkpoints(case, [[2]], every=checkpoint_every) if checkpoint_every else case


def step(*, form="decode", width=4, tree=False, **options):
    options = {"dims": (128, 128), "pool_slots": 2 * width + 1} | options
    if form in ("deferred", "replay", "commit"):
        options["journal"] = width
    if form in ("decode", "deferred"):
        return "decode", make_case(shape=(2,), **options)
    if form in ("table", "rolling"):
        options["slots"] = slot_table(2, width)
    if form == "rolling":
        options.update(conv=4, entries=2 + width, rolling=True)
    if form != "side":
        options["accepted"] = [1, 2]
    if tree:
        options["parents"] = [[-1] + [0] * (width - 1)] * 2
    case = make_case(lengths=[width, 2], **options)
    if form == "commit":
        inputs, conv = case["state"].no_tokens(2)
        kept = {name: case[name] for name in ("state", "slots", "accepted")}
        case = dict(zip(("q", "k", "v", "g", "beta"), inputs, strict=True), conv=conv, **kept)
    return "verify", with_side_buffer(case, 2, width) if form == "side" else case


def pairwise(**axes):
    """A few combinations in which every two axes meet in every pair of their values."""
    combinations = list(itertools.product(*([(name, value) for value in values] for name, values in axes.items())))
    pairs = {combination: set(itertools.combinations(combination, 2)) for combination in combinations}
    missing = set().union(*pairs.values())
    while missing:
        best = max(combinations, key=lambda combination: len(pairs[combination] & missing))
        missing -= pairs[best]
        yield dict(best)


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
CUDA_PREFILLS = list(
    pairwise(
        rule=RULES,
        gates=GATES,
        dtype=(BF16, FP16),
        gate_dtype=(BF16, FP32),
        state_dtype=(FP32, BF16, FP16),
        layout=("vk", "kv"),
        checkpoint_every=(0, 16, 64),  # also the chunk lengths, as a chunk ends at every checkpoint
    )
)
CUDA_STEPS = list(
    pairwise(
        form=("decode", "table", "rolling", "side", "deferred", "replay", "commit"),
        rule=RULES,
        gates=("activated", "softplus", "bounded"),
        dtype=(BF16, FP16, FP32),
        state_dtype=(FP32, BF16, FP16),
        conv=(0, 2, 3, 4),
        norm=(None, "silu", "sigmoid"),
        heads=((1, 1), (1, 3), (1, 8), (36, 72)),  # they set the blocks that share a head
    )
)


def variants(make, listed):
    names = ("-".join(f"{name}={short_id(value)}" for name, value in options.items()) for options in listed)
    return [
        pytest.param(make, options, id=f"{make.__name__}:{name}") for options, name in zip(listed, names, strict=True)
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
    log = nvrtc.compile_source(launch.source, launch.macros()).log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
