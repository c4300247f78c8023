"""The rivals from vLLM's wheel are given the same problem as we are, in the forms that their kernels take."""

import importlib.machinery
import importlib.util
import sys
from dataclasses import replace

import pytest
import torch
import vllm_stand_ins as stand_ins

from flashdelta.tools.bench.inputs import Inputs
from flashdelta.tools.bench.measure import RunOptions, measure, sweep_calls
from flashdelta.tools.bench.presets import HEADLINES
from flashdelta.tools.bench.rivals import RIVALS, installed_rivals
from flashdelta.tools.bench.workloads import Workload

CPU = torch.device("cpu")
BY_NAME = {rival.name: rival for rival in RIVALS["cuda"]}
BARE_KDA = Workload("prefill", "kda", (9, 2, 5), 2, 2, bounded=True)
BARE_STEP = Workload("decode", "gdn", (1, 1, 1), 1, 2)
GDN, KDA = Workload("prefill", "gdn", (9, 2, 5), 1, 2).as_layer(), BARE_KDA.as_layer()
GDN_STEP, KDA_STEP = BARE_STEP.as_layer(), Workload("decode", "kda", (1, 1), 12, 12).as_layer()
DRAFTS = Workload("verify", "gdn", (3, 3), 1, 2, norm=True)
REPLAY = Workload("verify", "gdn", (2, 2), 1, 2, journal=5)
OVER_RINGS = [replace(BARE_STEP, journal=3), replace(BARE_STEP, journal=4, conv=True, state_dtype="float16"), REPLAY]
SERVED = [
    ("flashkda", BARE_KDA),
    ("vllm", GDN),
    ("vllm", replace(GDN, neg_eigval=True, flavour="trained")),
    ("vllm", KDA),
    ("vllm", BARE_STEP),
    ("vllm", GDN_STEP),
    ("vllm", replace(GDN_STEP, key_dim=96, value_dim=192)),
    ("vllm", KDA_STEP),
    ("vllm", replace(KDA_STEP, bounded=True)),
    ("vllm-mtp", GDN_STEP),
    ("vllm-mtp", DRAFTS),
]


def case_id(value):
    return value.name if isinstance(value, Workload) else None


@pytest.fixture(autouse=True)
def wheel(monkeypatch):
    parents = {name.rsplit(".", depth)[0]: [] for name in stand_ins.MODULES for depth in range(1, name.count(".") + 1)}
    for name, functions in (parents | stand_ins.MODULES).items():
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(module).update({function.__name__: function for function in functions})
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(vars(torch.ops), "_flashkda_C", stand_ins.FLASHKDA)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))


def checked(rival, case):
    (row,) = measure(case, [BY_NAME[rival]], RunOptions(CPU, seconds=0))
    return row.status, row.note


def test_the_wheel_brings_four_rivals():
    assert {"flashkda", "vllm", "vllm-mtp", "vllm-replay"} <= {
        rival.name for rival in installed_rivals(torch.device("cuda"))
    }


@pytest.mark.parametrize(("rival", "case"), SERVED + [("vllm-replay", case) for case in OVER_RINGS], ids=case_id)
def test_a_rival_gets_the_right_answer(rival, case):
    assert checked(rival, case) == ("ok", "")


@pytest.mark.parametrize(("rival", "case"), SERVED, ids=case_id)
def test_a_call_repeats_given_only_its_pool_back(rival, case):
    """A graph replays it, so it must not consume its inputs."""
    x = Inputs.draw(case, CPU, rotate=False)
    call, pools = sweep_calls(x, BY_NAME[rival].prepare(x))[0], [t for t in (x.state, x.history) if t is not None]
    initial = [pool.clone() for pool in pools]
    first = [result.clone() for result in call()]
    for pool, saved in zip(pools, initial, strict=True):
        pool.copy_(saved)
    assert all(map(torch.equal, call(), first))


@pytest.mark.parametrize("case", HEADLINES.values(), ids=HEADLINES)
def test_every_row_of_the_chart_has_a_rival(case):
    assert callable(
        BY_NAME["vllm"].prepare(Inputs.draw(replace(case, lengths=(min(case.width, 2),)), CPU, rotate=False))
    )


@pytest.mark.parametrize(
    ("rival", "case", "reason"),
    [
        ("flashkda", replace(BARE_KDA, bounded=False), "bounded KDA"),
        ("flashkda", replace(BARE_KDA, key_heads=1), "grouped heads"),
        ("flashkda", KDA, "no layer prefill"),
        ("flashinfer", GDN, "no layer prefill"),
        ("flashinfer", GDN_STEP, "without convolution"),
        ("vllm", replace(KDA, rule="gdn2"), "bounded KDA"),
        ("vllm", replace(GDN, value_dim=64), "size 128"),
        ("vllm", replace(GDN, lengths=(1, 1, 9)), "mixed batch"),
        ("vllm", replace(GDN, spare_tokens=4), "padding"),
        ("vllm", replace(KDA_STEP, key_heads=2, value_heads=2), "heads only"),
        ("vllm-replay", BARE_STEP, "beside journals"),
        ("vllm-replay", replace(REPLAY, lengths=(9,), journal=16), "at most 8 drafts"),
        ("vllm-replay", replace(REPLAY, conv=True), "rolling history"),
        ("vllm-replay", replace(REPLAY, staggered=True), "staggered rows"),
        ("vllm", replace(REPLAY, journal=0, tree=True), "not run with trees"),
        ("vllm-mtp", BARE_STEP, "whole layers"),
        ("vllm-mtp", replace(DRAFTS, lengths=(17,)), "at most 16 drafts"),
        ("vllm-mtp", replace(DRAFTS, norm=False), "ends with the gated norm"),
        ("vllm-mtp", replace(GDN_STEP, value_heads=5), "these heads"),
    ],
    ids=case_id,
)
def test_a_case_that_its_kernels_lack_is_declined(rival, case, reason):
    status, note = checked(rival, case)
    assert status == "unsupported"
    assert reason in note


def test_an_older_release_runs_what_it_has(monkeypatch):
    def update(*arguments, activation, conv_state_indices, out):
        return stand_ins.causal_conv1d_update(*arguments, None, activation, conv_state_indices, out=out)

    def mtp(*arguments):
        return stand_ins.fused_gdn_decode_post_conv_mtp(*arguments)

    monkeypatch.delitem(sys.modules, f"{stand_ins.MAMBA_OPS}.gdn_prefill_conv")
    monkeypatch.setattr(sys.modules[f"{stand_ins.MAMBA_OPS}.causal_conv1d"], "causal_conv1d_update", update)
    monkeypatch.setattr(sys.modules["vllm._custom_ops"], "fused_gdn_decode_post_conv_mtp", mtp)
    assert checked("vllm", GDN) == ("unsupported", "this release has no gdn_prefill_conv")
    assert checked("vllm", GDN_STEP) == checked("vllm-mtp", GDN_STEP) == ("ok", "")
