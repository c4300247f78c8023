"""Calls in the caller's own scratch memory, and the windows that keep a long Triton prefill's within its limit."""

import math

import pytest
import torch
from cases import LAYER, RULES, fork, make_case, slot_table, surrounded, token_inputs, with_checkpoints
from harness import assert_same_bits, assert_same_buffers

import flashdelta as fd
from flashdelta.backends.gpu.program import Program
from flashdelta.backends.triton import prefill as triton_prefill
from flashdelta.backends.triton import split
from flashdelta.runtime import plans

GUARD = 256


def in_workspace(kernel, case, method="check", **options):
    """Run a case in exactly the workspace that its own size asks for, which it must not overrun."""
    rows = len(case["cu_seqlens"]) - 1 if "cu_seqlens" in case else len(case["q"])
    limits = {"max_tokens": case["q"].shape[:-2].numel(), "max_rows": rows}
    size = fd.workspace_size(lambda: kernel.call(case, **options), **limits)
    buffer = torch.full((GUARD + size + GUARD,), 255, dtype=torch.uint8, device=case["q"].device)
    result = getattr(kernel, method)(case, workspace=buffer[GUARD:-GUARD], **options)
    assert (buffer[:GUARD] == 255).all() and (buffer[-GUARD:] == 255).all()
    return result


@pytest.fixture
def windows(prefill, monkeypatch):
    """Call it to make each window of a Triton prefill so many chunks long. It returns the kernels that then run."""
    if prefill.backend.name != "triton":
        pytest.skip("only the Triton prefill has windows")
    launched, load = [], Program.load

    def spy(program, device, **how):
        launched[:] = [step.kernel.__name__ for step in program.steps]
        return load(program, device, **how)

    def limit(chunks):
        plans.forget_plans()
        monkeypatch.setattr(triton_prefill, "_window_chunks", lambda _: chunks)
        return launched

    monkeypatch.setattr(Program, "load", spy)
    return limit


@pytest.mark.emulated
@pytest.mark.also_verify
def test_a_workspace_changes_no_bit(kernel):
    case = kernel.case(lengths=[kernel.length(37), 2], dtype=torch.float16, **LAYER)
    twin = fork(case)
    assert_same_bits(in_workspace(kernel, case), kernel.run(twin))
    assert_same_buffers(case, twin)


def test_unfused_snapshots_are_staged_in_the_workspace(verify):
    case = verify.case(shape=(2, 3), slots=slot_table(2, 3), pool_slots=7)
    in_workspace(verify, case, fusions=fd.Fusions(snapshots=False))


def test_views_are_copied_through_the_workspace(kernel):
    case = kernel.case("kda", shape=(2, kernel.length(9)), state="tensor")
    case |= {name: surrounded(tensor, 1) for name, tensor in (token_inputs(case) | {"state": case["state"]}).items()}
    in_workspace(kernel, case, out=surrounded(torch.full_like(case["v"], math.nan), 1))


@pytest.mark.parametrize(("rule", "chunks"), list(zip(RULES, (1, 2, 3), strict=True)))
def test_rows_cross_windows(prefill, windows, rule, chunks):
    launched = windows(chunks)
    case = prefill.case(
        rule,
        shape=(440,),
        cu_seqlens=[40, 170, 170, 175, 200, 264, 410],
        pool_slots=8,
        slots=[0, 1, 2, -1, 3, 4],
        write_slots=[0, 7, 2, 5, -1, 6],
        has_state=[True] * 5 + [False],
    )
    case["g"].mul_(0.1)
    in_workspace(prefill, case)
    assert launched.count("scan_kernel") == math.ceil((440 // 32 + 6) / chunks)


def test_windows_without_a_pool_and_with_bad_offsets(prefill, windows):
    windows(2)
    in_workspace(prefill, prefill.case(shape=(200,), cu_seqlens=[0, 100, 50, 900, 110, 200], state="tensor"))


def test_windows_keep_checkpoints_and_batch_invariant_bits(prefill, windows):
    case = prefill.case(lengths=[100, 70], pool_slots=9, state_dtype=torch.bfloat16, layout="kv")
    case = with_checkpoints(case, [[3, 4, 5], [6, 7, 8]], every=32)
    twin = fork(case)
    whole = prefill.run(twin, batch_invariant=True)
    launched = windows(3)
    assert_same_bits(in_workspace(prefill, case, batch_invariant=True), whole)
    assert launched.count("scan_kernel") > 1


@pytest.mark.parametrize(("rule", "extra_decay"), [("gdn", 0), ("kda", 0.9)], ids=["exactly", "by_forgetting"])
def test_a_row_is_split_inside_each_window(prefill, windows, monkeypatch, rule, extra_decay):
    monkeypatch.setattr(split, "_LAUNCH_TOKENS", 0)
    monkeypatch.setattr(split, "_LINK_TOKENS", 80)
    launched = windows(12)
    case = prefill.case(rule, shape=(1500,), cu_seqlens=[700, 1500], heads=(1, 1))
    case["g"].mul_(0.02).sub_(extra_decay)
    case["beta"].mul_(0.1)
    in_workspace(prefill, case)
    assert launched.count("chain_kernel") >= 3


@pytest.mark.gpu
@pytest.mark.parametrize(("rule", "heads"), [("kda", 96), ("gdn2", 8)])
def test_a_prompt_past_the_limit_agrees_with_one_run_whole(prefill, windows, rule, heads):
    tokens = 3 * 2**19 // heads
    case = prefill.case(rule, lengths=[tokens - 1000, 1000], heads=(heads, heads), gate_dtype=torch.bfloat16)
    case["g"].mul_(0.02)
    windowed = prefill.run(fork(case))
    launched = windows(2**30)
    whole = prefill.run(case)
    assert "window_kernel" not in launched
    for ours, theirs in zip(windowed, whole, strict=True):
        assert (ours.float() - theirs.float()).norm() <= prefill.tolerance(case) * theirs.float().norm()


def test_a_small_workspace_is_refused_before_any_state_changes(prefill):
    if prefill.backend.name == "torch":
        pytest.skip("the torch back end needs none")
    case = prefill.case(lengths=[40])
    twin = fork(case)
    with pytest.raises(ValueError, match=r"workspace has 64 bytes, and this call needs \d+"):
        prefill.run(case, workspace=case["q"].new_zeros(64, dtype=torch.uint8))
    assert_same_buffers(case, twin)


@pytest.mark.parametrize(
    ("workspace", "error"),
    [
        (4096, TypeError),
        (torch.zeros(64), TypeError),
        (torch.zeros(8, 8, dtype=torch.uint8), ValueError),
        (torch.zeros(64, dtype=torch.uint8)[::2], ValueError),
        (torch.zeros(64, dtype=torch.uint8)[1:], ValueError),
    ],
)
def test_a_bad_workspace_is_refused(workspace, error):
    with pytest.raises(error, match="workspace must"):
        fd.decode(**make_case(shape=(1,)), workspace=workspace)
