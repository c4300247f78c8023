"""`flashdelta check` passes sound kernels, catches planted faults, and outlives a check that crashes or hangs."""

import os
import re
import threading
from functools import partial

import pytest
import torch
from cases import LAYER, pool_of, slot_table

import flashdelta as fd
from flashdelta import api
from flashdelta.backends.device import CARDS
from flashdelta.cli import check as command
from flashdelta.cli import main
from flashdelta.tools.checking import cards, suite
from flashdelta.tools.checking.cases import with_wide_indices
from flashdelta.tools.checking.check import Check
from flashdelta.tools.checking.compare import require
from flashdelta.tools.checking.hostile import check_hostile
from flashdelta.tools.checking.kernel import Backend, HostedKernel

TORCH = Backend("torch", "cpu")
CHECKS = {check.name: check for check in suite.own_checks(TORCH)}


def check_on_cpu(flags):
    return main(["check", "--device", "cpu", *flags.split()])


@pytest.mark.slow
def test_it_reports_the_device_the_versions_and_each_error(capsys, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_CHECK", "1")
    assert check_on_cpu("--jobs 1 --filter kda/fp32 hostile/verify-journal repeat/gdn/decode") == 0
    out, err = capsys.readouterr()
    assert "[4/4] ok" in err
    assert re.search(rf"Device: .*CPU.*\n.*\nVersions: flashdelta {fd.__version__}, .*torch", out)
    assert "FLASHDELTA_CHECK=1" in out
    error, limit = re.search(r"kda/fp32/decode +torch +ok +(\S+) +(\S+)", out).groups()
    assert 0 < float(error) < float(limit) == 1e-5
    assert out.endswith("4 passed, 0 failed, 0 skipped\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--backend sm90", "needs an NVIDIA card"), ("--cards", "needs a GPU"), ("--filter nothing", "matches no check")],
)
def test_it_refuses_what_cannot_run(flags, message, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert check_on_cpu(flags) == 1
    assert message in capsys.readouterr().err


def crash(kernel):
    os._exit(3)


def hang(kernel):
    threading.Event().wait()


def mismatch(kernel):
    require(False, "a planted mismatch")


def run_with(bodies, flags, monkeypatch):
    checks = [Check(body.__name__, "planted", TORCH, body) for body in bodies]
    monkeypatch.setattr(command, "own_checks", lambda _: checks)
    return check_on_cpu(flags)


@pytest.mark.slow
def test_it_goes_on_after_a_crash_and_then_fails(capsys, monkeypatch):
    assert run_with([crash, mismatch, repr], "", monkeypatch) == 1
    out, err = capsys.readouterr()
    assert re.search(r"FAILED crash on torch:\n.*status 3\n\nFAILED mismatch on torch:\n +a planted mismatch", out)
    assert "1 passed, 2 failed" in out
    assert err.endswith("2 of 3 checks failed\n")


def test_it_gives_up_on_a_hang(capsys, monkeypatch):
    assert run_with([hang], "--timeout 1", monkeypatch) == 1
    assert "no result after 1 s" in capsys.readouterr().out


def wrong_scale(call, **x):
    return call(**x, scale=1.0001 * x["q"].size(-1) ** -0.5)


def nudged_state(call, **x):
    result = call(**x)
    pool_of(x["state"]).tensor[x["slots"].flatten()[0].clamp(1, 3)] *= 1.01
    return result


def stray_write(call, **x):
    pool_of(x["state"]).tensor.as_strided((1,), (1,), 0).zero_()  # in the padding before the first slot
    return call(**x)


def changed_input(call, **x):
    result = call(**x)
    x["k"].zero_()
    return result


def unrepeatable(call, **x):
    result = call(**x)
    x["state"].tensor[1, 0, 0, 0] += 1e-5 * torch.rand(())
    return result


def clamped(name, low, high, call, **x):
    return call(**x | {name: x[name].clamp(low, high)})


@pytest.mark.parametrize(
    ("name", "phase", "fault", "symptom"),
    [
        ("gdn/decode", "decode", wrong_scale, "out errs by 1.0"),
        ("kda/long-prompt", "prefill", nudged_state, r"pool\[.*errs"),
        ("gdn2/any-decay", "prefill", stray_write, "padding, was modified"),
        ("gdn/near-equal-keys", "prefill", changed_input, "k was modified"),
        ("repeat/kda/decode", "decode", unrepeatable, "left another pool"),
        ("schedules/table", "verify", partial(clamped, "accepted", 1, 1), r"\nschedule \d+: Model(.*\n)+verify"),
        ("hostile/decode", "decode", partial(clamped, "slots", -1, 12), r"with slots\[\d\] = 13"),
        ("hostile/decode-journal", "decode", partial(clamped, "cu_seqlens", 0, 9), "with cu_seqlens"),
        ("hostile/verify-table", "verify", partial(clamped, "accepted", 1, 4), "with accepted"),
        ("hostile/verify-tree", "verify", partial(clamped, "parents", -1, 1), "with parents"),
        ("hostile/verify-journal", "commit", partial(clamped, "accepted", 0, 2), "with accepted"),
    ],
)
def test_a_planted_fault_is_caught(name, phase, fault, symptom, monkeypatch):
    monkeypatch.setattr(api, phase, partial(fault, getattr(api, phase)))
    outcome = CHECKS[name].run()
    assert outcome.status == "FAILED"
    assert re.search(symptom, outcome.detail)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.emulated
def test_hostile_int64_indices_do_not_wrap(verify):
    routing = {"slots": slot_table(2, 2), "accepted": [2, 1], "pool_slots": 5}
    case = verify.case(lengths=[1, 1], **routing, **(LAYER if verify.on_card else {}))
    check_hostile(verify, with_wide_indices(case))


@pytest.mark.sweep
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gdn/decode", "repeat/gdn/decode"])
def test_a_check_passes_on_the_card(backend, name):
    outcome = CHECKS[name]._replace(backend=backend).run()
    assert outcome.status != "FAILED", outcome.detail


def test_the_mirror_keeps_strides_and_overlaps_in_other_memory():
    case = suite.usual_case(lengths=[2], **LAYER)

    def inspect(q, k, state, **_):
        assert (q.stride(), k.data_ptr() - q.data_ptr()) == (case["q"].stride(), 128 * 2)
        assert state.history.stride() == case["state"].history.stride()
        assert state.tensor.data_ptr() != case["state"].tensor.data_ptr()
        return state.tensor.fill_(3)

    assert HostedKernel(TORCH, "decode").invoke(inspect, case) is case["state"].tensor
    assert (case["state"].tensor == 3).all()


def test_every_other_card_has_its_settings_checked():
    names = [check.name for check in cards.card_checks(CARDS, "cpu")]
    assert len(names) == len(set(names))
    for arch in CARDS:
        calls = {name.split()[0] for name in names if arch in name.partition("(")[2].rstrip(")").split()}
        assert calls == {name.split()[0] for name in names}
    # Ampere gives this only to a journal or a tree with a convolution.
    assert any(name.startswith("kda/layer-verify/d128/bfloat16/vk 16/4/1") and "sm_80" in name for name in names)


@pytest.mark.sweep
def test_a_card_s_check_launches_that_card_s_setting(monkeypatch):
    program = pytest.importorskip("flashdelta.backends.gpu.program").Program
    launches, load = [], program.load
    monkeypatch.setattr(
        program, "load", lambda self, *where, **how: launches.extend(self.steps) or load(self, *where, **how)
    )
    monkeypatch.setattr(cards, "_REPEATS", 1)
    checks = cards.card_checks(["gfx950"], "cuda" if torch.cuda.is_available() else "cpu")
    *_, check = (check for check in checks if check.name.startswith("gdn/decode/d128/bfloat16/kv"))
    outcome = check.run()
    assert outcome.status == "ok", outcome.detail
    (launch,) = launches
    assert f" {launch.arguments[-2].values}/{launch.warps}/" in check.name
