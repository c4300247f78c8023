"""After a warm-up, no size of call compiles a kernel or takes memory that was not declared."""

import functools
import itertools

import pytest
import torch
import triton
from cases import LAYER, fork, make_case, map_tokens, offsets, slot_table, with_checkpoints
from harness import assert_same_buffers

import flashdelta as fd
from flashdelta.backends.cuda import nvrtc
from flashdelta.backends.gpu.program import Program
from flashdelta.backends.triton import prefill as triton_prefill
from flashdelta.backends.triton.launch import Launch
from flashdelta.backends.triton.tiling.setting import Setting

HEADS, DRAFTS = (4, 8), 3
GPU_BACKENDS = pytest.mark.parametrize("name", ["sm90", "triton"])


@functools.cache
def one_token(rule, layout, device):
    return make_case(rule, lengths=[1], heads=HEADS, dims=(128, 128), layout=layout, device=device, **LAYER)


def sized(kind, rows, length, *, pool_slots=300, rule="kda", layout="vk", device="cpu"):
    """A call of any size in next to no time: its tensors are never filled, and its rows are null."""
    case = dict(one_token(rule, layout, device))
    shape = {"decode": (rows,), "batch": (rows, length)}.get(kind, (rows * length,))
    case = map_tokens(case, lambda tensor: tensor.new_empty(*shape, *tensor.shape[1:]))
    states, history = (t.new_empty(pool_slots, *t.shape[1:]) for t in (case["state"].tensor, case["state"].history))
    # Slices of longer tensors, as engines pass, which start at any alignment.
    table = torch.full((rows + 3, DRAFTS), -1, dtype=torch.int32, device=device)[3 - rows % 4 :][:rows]
    case |= {"state": fd.StatePool(states, layout=layout, history=history), "slots": table[:, 0]}
    case["cu_seqlens"] = table.new_tensor([0, *offsets([length] * rows)])[1:] if len(shape) == 1 else None
    if kind == "decode":
        return functools.partial(fd.decode, **case | {"cu_seqlens": None})
    if kind == "verify":
        return functools.partial(fd.verify, **case | {"slots": table})
    return functools.partial(fd.prefill, **case)


def service(lengths, batches, **options):
    pools = itertools.cycle([70, 300, 4099])
    for kind, length in itertools.product(("packed", "batch"), lengths):
        yield sized(kind, 1, length, pool_slots=next(pools), **options)
    kinds = ("packed", 5), ("batch", 1), ("batch", 2), ("decode", 1), ("verify", 3)
    for (kind, length), rows in itertools.product(kinds, batches):
        yield sized(kind, rows, length, pool_slots=next(pools), **options)


def examples(backend, **options):
    calls = [sized(kind, 2, 2, **options) for kind in ("packed", "batch", "decode", "verify")]
    return lambda: [call(backend=backend) for call in calls]


@pytest.fixture
def loaded(monkeypatch):
    """Takes the CPU for an H100 that runs nothing, and collects all that each kernel would be compiled for."""
    kernels = set()

    def load(program, _, interpreted):
        kernels.update(step.binary_key if isinstance(step, Launch) else step.macros for step in program.steps)
        return lambda *_: None

    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_90"))
    monkeypatch.setattr(Program, "load", load)
    return kernels


@pytest.mark.parametrize(("name", "layout"), [("sm90", "vk"), ("sm80", "vk"), ("triton", "kv")])
def test_no_size_needs_another_kernel_or_more_workspace(loaded, name, layout):
    calls = examples(name, layout=layout)
    size = fd.workspace_size(calls, max_tokens=200_000, max_rows=300)
    assert not loaded
    fd.warmup(calls)
    warm, workspace = loaded.copy(), torch.empty(size, dtype=torch.uint8)
    loaded.clear()
    lengths, batches = [*range(1, 301), 1024, 4096, 50_000, 200_000], [*range(1, 66), 131, 132, 150, 256, 300]
    for call in service(lengths, batches, layout=layout):
        call(backend=name, workspace=workspace)
    for call in service([1, 4096, 200_000], [1], layout=layout):
        call(backend=name)
    assert loaded == warm


@GPU_BACKENDS
def test_a_workspace_has_room_for_a_verify_s_padding(loaded, name):
    def verify(tokens, **options):
        case = make_case(
            shape=(tokens,), lengths=[2, 2], slots=slot_table(2, 2), pool_slots=5, dims=(128, 128), **LAYER
        )
        return fd.verify(**case, fusions=fd.Fusions(norm=False), backend=name, **options)

    size = fd.workspace_size(lambda: verify(4), max_tokens=64, max_rows=2)
    assert verify(64, workspace=torch.empty(size, dtype=torch.uint8)).nbytes <= size


def test_a_tuned_step_is_warmed_on_both_sides_of_a_full_card(loaded, monkeypatch):
    def by_class(use, work, device):
        return Setting(8 if work < 128 else 16 if work < 512 else 32, 1)

    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="gfx1100"))
    monkeypatch.setattr("flashdelta.backends.triton.tiles.tuned_setting", by_class)
    fd.warmup(sized("decode", 2, 1))
    warm = loaded.copy()
    for rows in range(1, 70):
        sized("decode", rows, 1)()
    assert loaded == warm


def test_journals_and_checkpoints_are_warmed_too(loaded):
    def calls(rows, length):
        options = {"dims": (128, 128), "heads": HEADS, "journal": 4, "pool_slots": rows + 2}
        case = make_case(shape=(rows, length), **options, **LAYER)
        fd.prefill(**with_checkpoints(case, slot_table(rows, 1)))
        fd.decode(**case)
        fd.verify(**case)
        fd.commit(case["state"], slots=case["slots"])

    fd.warmup(lambda: calls(2, 2))
    warm = loaded.copy()
    for rows, length in ((1, 1), (3, 4), (40, 1), (40, 3)):
        calls(rows, length)
    assert loaded == warm


@pytest.mark.parametrize("rule", ["gdn", "gdn2"])
@pytest.mark.parametrize("layer", [{}, LAYER], ids=["core", "layer"])
def test_the_triton_workspace_stops_growing_but_for_the_convolved_inputs(loaded, rule, layer):
    case = make_case(rule, lengths=[2, 2], heads=(32, 32), dims=(128, 128), **layer)
    for tokens in (2**18, 2**21):
        size = fd.workspace_size(lambda: fd.prefill(**case, backend="triton"), max_tokens=tokens, max_rows=4)
        size -= tokens * sum(case[name][0].nbytes for name in "qkv") if layer else 0
        assert 0.99 * triton_prefill.PREPARED_LIMIT < size < triton_prefill.PREPARED_LIMIT + 64e6


@pytest.mark.gpu
@GPU_BACKENDS
def test_a_warm_card_neither_compiles_nor_allocates(name, monkeypatch):
    calls = examples(name, device="cuda")
    size = fd.workspace_size(calls, max_tokens=200_000, max_rows=150)
    fd.warmup(calls)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    monkeypatch.setattr(triton, "compile", lambda *_, **__: pytest.fail("a Triton kernel was compiled"))
    monkeypatch.setattr(nvrtc, "cached_binary", lambda *_: pytest.fail("a CUDA kernel was compiled"))
    for call in service([1, 16, 17, 300, 4096, 200_000], [1, 16, 33, 65, 150], device="cuda"):
        out = torch.ones_like(call.keywords["v"])
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        call(backend=name, workspace=workspace, out=out)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert not out.any()


@pytest.mark.parametrize("prepare", [fd.warmup, functools.partial(fd.workspace_size, max_tokens=8, max_rows=2)])
def test_rehearsed_calls_return_zeros_and_change_no_state(prepare):
    case, plain, results = make_case(shape=(2, 3), journal=4, **LAYER), make_case(shape=(2, 3), state=None), []
    fd.decode(**case)
    twin = fork(case)
    prepare(lambda: results.extend([fd.prefill(**case).out, fd.verify(**case), *fd.decode(**plain)]))
    assert len(results) == 4 and not any(result.any() for result in results)
    assert_same_buffers(case, twin)
    assert fd.verify(**case).any()


def test_a_bad_call_raises_and_ends_the_rehearsal():
    case = make_case(shape=(2,))
    with pytest.raises(ValueError, match="k must have shape"):
        fd.warmup(lambda: fd.decode(**case | {"k": case["k"][:1]}))
    assert fd.decode(**case).out.any()


def test_bad_arguments_are_refused():
    case = make_case(shape=(2,))
    with pytest.raises(TypeError, match="calls must be a function"):
        fd.warmup(case)
    with pytest.raises(ValueError, match="calls made no call"):
        fd.warmup(lambda: None)
    for name in ("max_tokens", "max_rows"):
        with pytest.raises(ValueError, match=f"{name} must be a positive integer"):
            fd.workspace_size(lambda: fd.decode(**case), **{"max_tokens": 4, "max_rows": 4, name: 0})


def test_a_rehearsal_moves_no_slot():
    case, slot = make_case(shape=(2,)), torch.tensor([1])
    before, pool = fork(case), case["state"]

    def calls():
        fd.copy_slots(pool, slot, slot + 1)
        fd.import_slots(pool, slot - 1, fd.export_slots(pool, slot))
        fd.decode(**case)

    fd.warmup(calls)
    assert_same_buffers(case, before)
