"""`flashdelta inspect` compiles for cards that are not here, and reads the compilers' reports rightly."""

import json

import pytest

from flashdelta.backends.device import CARDS
from flashdelta.cli import main
from flashdelta.tools.bench.workloads import RULES
from flashdelta.tools.inspection.calls import CALLS, blank_call, received
from flashdelta.tools.inspection.usage import read_amd, read_nvidia


@pytest.mark.slow
def test_json_for_an_amd_card(capfd, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    flags = ["--rule", "gdn", "--call", "prefill", "decode", "--json", "--jobs", "1"]
    assert main(["inspect", "--target", "gfx942", *flags]) == 0
    rows = {row["kernel"]: row for row in json.loads(capfd.readouterr().out)}
    assert set(rows) >= {"prepare", "scan", "decode"}
    for row in rows.values():
        assert type(row["spills"]) is int
        assert row["spills"] == 0
        assert 0 < row["registers"] <= 512
        assert row["shared_bytes"] <= row["shared_limit"] == 64 * 1024
    for kernel in ("prepare", "scan"):
        assert any(name.startswith("v_mfma") for name in rows[kernel]["matrix_instructions"])
    assert rows["decode"]["matrix_instructions"] == {}


@pytest.mark.slow
def test_a_kernel_that_does_not_fit_is_shown_and_fails(capfd, monkeypatch):
    monkeypatch.setitem(CARDS, "sm_80", CARDS["sm_80"]._replace(shared_kib=1 / 1024))
    assert main(["inspect", "--target", "sm_80", "--rule", "gdn", "--call", "layer-decode"]) == 1
    out, err = capfd.readouterr()
    assert ["gdn", "layer-decode", "triton", "decode"] in [line.split()[:4] for line in out.splitlines()]
    assert "bytes of shared memory, and the card has 1" in err


@pytest.mark.slow
def test_hopper_shows_its_cuda_kernels_too(capfd):
    assert main(["inspect", "--target", "sm_90", "--rule", "kda", "--call", "decode", "--json"]) == 0
    rows = json.loads(capfd.readouterr().out)
    assert [(row["backend"], row["kernel"]) for row in rows] == [("triton", "decode"), ("sm90", "fused_step")]
    assert all(row["registers"] > 0 and row["spills"] == 0 for row in rows)


def test_an_unknown_target_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "--target", "sm_75"])
    assert "gfx950" in capsys.readouterr().err


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("call", CALLS)
def test_each_call_is_valid_for_each_rule(call, rule):
    _, problem = received(blank_call(CALLS[call], rule, "vk"))
    assert (problem.rule, problem.options.phase, problem.rows) == (rule, CALLS[call].phase, CALLS[call].rows)


def test_reading_amd_assembly():
    assembly = """
        v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], 0
        v_mfma_f32_16x16x16_bf16 a[0:3], v[4:5], v[6:7], a[0:3]
        ; v_mfma_in_a_comment
        .private_segment_fixed_size: 32
        .sgpr_spill_count: 3
        .vgpr_count:     512
        .vgpr_spill_count: 7
    """
    assert read_amd(assembly)[:4] == (512, 7, 32, {"v_mfma_f32_16x16x16_bf16": 2})


def test_reading_nvidia_reports():
    ptx = "\twgmma.fence.sync.aligned;\n\t@%p1 tcgen05.mma.cta_group::1 [%r1];\n\tmma.sync.aligned.m16n8k16 {%r2};"
    instructions = {"tcgen05.mma.cta_group::1": 1, "mma.sync.aligned.m16n8k16": 1}
    assert read_nvidia(ptx, "REG:255 STACK:24 SHARED:0 LOCAL:0")[:4] == (255, 6, 24, instructions)


def test_a_fingerprint_sees_instructions_and_branches_but_not_their_source():
    def fingerprint(line=7, path="/a/scan.py", label="$L__tmp0", operand="%r2", target="$L__BB0_1"):
        ptx = (
            f'\t.loc 1 {line} 0 // {path}\n{label}:\n{target}:\n\tneg.s32 %r1, {operand}; // {line}\n\t.file 1 "{path}"'
        )
        return read_nvidia(ptx, "REG:8 STACK:0").fingerprint

    assert fingerprint() == fingerprint(line=9, path="/b/scan.py", label="$L__tmp4")
    assert len({fingerprint(), fingerprint(operand="%r3"), fingerprint(target="$L__BB0_2")}) == 3


def test_a_missing_figure_is_not_taken_for_zero():
    with pytest.raises(ValueError, match="vgpr_spill_count"):
        read_amd(".vgpr_count: 8")
