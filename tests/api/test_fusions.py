"""The switches that move the convolution, the norm and the snapshots into kernels of their own."""

import math

import pytest
import torch
from cases import LAYER, RULES, fork, indices, make_case, slot_table, with_checkpoints, with_side_buffer
from compiling import views_of
from harness import assert_same_bits, assert_same_buffers
from variants import FUSED, UNFUSED

import flashdelta as fd
from flashdelta.runtime.dispatch import BACKENDS

pytestmark = pytest.mark.sampled

PARTS = ("conv", "norm", "snapshots")
TABLE = {"lengths": [3, 0, 1, 2], "slots": slot_table(4, 3), "pool_slots": 13, "accepted": [2, 1, 3, 0]}
TREES = [[-1, 0, 0], [-1, 0, 1], [-1, 0, 1], [-1, 0, 1]]


def drafts_for(verify, destination, rule="gdn", **options):
    """Full, empty, short and null rows, with somewhere for their snapshots to go."""
    if destination in ("side_buffer", "newest_first"):
        case = verify.case(rule, lengths=TABLE["lengths"], slots=[1, 2, 3, -1], **LAYER, **options)
        newest_first = destination == "newest_first"
        return with_side_buffer(case, 4, 2 if newest_first else 3, rows=[3, 1, 0, 2], newest_first=newest_first)
    extras = {"table": {}, "rolling": {"rolling": True, "entries": 5}, "tree": {"parents": TREES}}
    return verify.case(rule, **TABLE, **LAYER, **extras[destination], **options)


def check_unfused_snapshots(verify, case):
    fused, unfused = fork(case), fork(case)
    result = verify.check(unfused, fusions=fd.Fusions(snapshots=False))
    assert_same_bits(result, verify.check(fused, fusions=fd.Fusions(snapshots=True)))
    assert_same_buffers(unfused, fused)


@pytest.mark.emulated
@pytest.mark.parametrize("destination", ["table", "rolling", "tree", "side_buffer", "newest_first"])
def test_unfused_snapshots_are_byte_identical(verify, destination):
    check_unfused_snapshots(verify, drafts_for(verify, destination))


@pytest.mark.sweep
@pytest.mark.parametrize(("rule", "state_dtype"), [("kda", torch.bfloat16), ("gdn2", torch.float16)])
def test_unfused_16_bit_snapshots_are_byte_identical(verify, rule, state_dtype):
    check_unfused_snapshots(verify, drafts_for(verify, "table", rule, state_dtype=state_dtype))


@pytest.mark.emulated
@pytest.mark.parametrize("part", ["conv", "norm"])
def test_a_decode_keeps_its_accuracy_with_one_part_unfused(decode, part):
    routing = {"slots": [1, 1, -1, 2], "write_slots": [3, 4, 5, 2], "has_state": [True, True, True, False]}
    case = decode.case(shape=(9,), lengths=[4, 0, 1, 2], heads=(1, 2), **routing, **LAYER)
    case["norm"].gate[4], case["norm"].gate[7:] = math.nan, math.nan
    out = torch.full_like(case["v"], math.nan, dtype=torch.float32)
    decode.check(case, fusions=fd.Fusions(**{part: False}), out=out)


@pytest.mark.emulated
@pytest.mark.parametrize("destination", ["table", "rolling", "tree", "side_buffer", "newest_first"])
def test_a_verify_with_nothing_fused(verify, destination):
    verify.check(drafts_for(verify, destination), fusions=UNFUSED)


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES[:2])
def test_a_journal_with_nothing_fused(verify, rule):
    case = verify.case(rule, lengths=[3, 1], heads=(1, 2), journal=4, **LAYER)
    for phase, accepted in (
        ("verify", [0, 0]),
        ("verify", [2, 2]),
        ("decode", [3, 1]),
        ("decode", [0, 0]),
        ("decode", [0, 0]),
    ):
        verify.switch(phase).check(case | {"accepted": indices(case, accepted)}, fusions=UNFUSED)
    verify.check_commit(case["state"])


@pytest.mark.emulated
@pytest.mark.parametrize("parts", [["conv"], ["norm"], ["conv", "norm"]], ids="+".join)
def test_a_prefill_with_parts_unfused(prefill, parts):
    case = prefill.case(shape=(45,), lengths=[37, 0, 2], pool_slots=7, **LAYER)
    case = with_checkpoints(case, [[4], [5], [6]], positions=[[20], [0], [1]])
    prefill.check(case, fusions=fd.Fusions(**dict.fromkeys(parts, False)))


@pytest.mark.parametrize("part", ["conv", "norm"])
def test_each_switch_takes_its_part_out_of_hopper_s_prefill(part):
    assert launches("sm90", "prefill") == 1
    assert launches("sm90", "prefill", fusions=fd.Fusions(**{part: False})) == 2


def launches(backend, phase="verify", **options):
    """How many steps a whole layer's program has on a Hopper card."""
    routing = {"verify": TABLE, "decode": {"shape": (2,)}, "prefill": {"shape": (2, 40)}}[phase]
    _, views = views_of(phase, make_case(dims=(128, 128), **routing, **LAYER), **options)
    return len(BACKENDS[backend].program(views, fd.Device(arch="sm_90")).steps)


@pytest.mark.parametrize("name", ["triton", "sm90", "sm80"])
@pytest.mark.parametrize(
    ("phase", "part"), [("decode", "conv"), ("decode", "norm"), *(("verify", part) for part in PARTS)]
)
def test_each_switch_adds_launches_to_the_one(name, phase, part, monkeypatch):
    monkeypatch.setattr("flashdelta.backends.triton.is_busy", lambda *_: True)
    assert launches(name, phase) == 1
    by_argument = launches(name, phase, fusions=fd.Fusions(**{part: False}))
    assert 1 < by_argument < launches(name, phase, fusions=UNFUSED)
    monkeypatch.setenv(f"FLASHDELTA_FUSE_{part.upper()}", "0")
    assert launches(name, phase) == by_argument
    assert launches(name, phase, fusions=fd.Fusions(**{part: True})) == 1


@pytest.mark.parametrize(
    ("rows", "heads", "journal", "expected"),
    [(1, (16, 32), 0, 3), (33, (16, 32), 0, 1), (1, (16, 32), 4, 2), (1, (32, 32), 4, 1)],
)
def test_triton_takes_a_small_batch_s_step_apart_unless_told_not_to(rows, heads, journal, expected):
    case = make_case(shape=(rows,), heads=heads, dims=(16, 16), journal=journal, **LAYER)
    for fusions, count in ((fd.Fusions(), expected), (FUSED, 1)):
        views = views_of("decode", case, fusions=fusions)[1]
        assert len(BACKENDS["triton"].program(views, fd.Device(arch="sm_90")).steps) == count


def kernels_launched(kernel, case, **options):
    kernel.call(fork(case), **options)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        kernel.call(case, **options)
        torch.cuda.synchronize()
    return tuple(
        sorted(event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    )


@pytest.mark.gpu
def test_the_card_sees_one_kernel_and_each_switch_changes_that(verify, monkeypatch):
    monkeypatch.setattr("flashdelta.backends.triton.is_busy", lambda *_: True)
    case = drafts_for(verify, "table") | {"tolerate": fd.Fault.ACCEPTED}
    fused = kernels_launched(verify, case)
    assert len(fused) == 1
    arms = {part: kernels_launched(verify, case, fusions=fd.Fusions(**{part: False})) for part in PARTS}
    assert len({fused, *arms.values()}) == 1 + len(PARTS)
    for part, kernels in arms.items():
        with monkeypatch.context() as patch:
            patch.setenv(f"FLASHDELTA_FUSE_{part.upper()}", "0")
            assert kernels_launched(verify, case) == kernels


@pytest.mark.gpu
@pytest.mark.parametrize("journal", [0, 4])
def test_the_card_sees_one_kernel_for_a_whole_decode_step(decode, journal, monkeypatch):
    monkeypatch.setattr("flashdelta.backends.triton.is_busy", lambda *_: True)
    assert len(kernels_launched(decode, decode.case(shape=(3,), journal=journal, **LAYER))) == 1
