"""`flashdelta tune`: its trials in Triton's interpreter with made-up times, and its command with made-up findings."""

import dataclasses
import functools
import itertools
import json
import os
from types import SimpleNamespace

import compiling
import pytest
import torch
from cases import RULES

import flashdelta as fd
from flashdelta.backends.device import CARDS
from flashdelta.backends.triton.tiling import table
from flashdelta.backends.triton.tiling.setting import KERNELS, Setting, Use, allowed_settings
from flashdelta.cli import info, main, tune
from flashdelta.tools.bench.inputs import Inputs
from flashdelta.tools.bench.measure import sweep_calls
from flashdelta.tools.inspection.calls import launches, received
from flashdelta.tools.tuning.candidates import candidates, compile_candidate, small_inputs
from flashdelta.tools.tuning.samples import TRITON, sample_workloads
from flashdelta.tools.tuning.search import Finding, search
from flashdelta.tools.tuning.trial import Rig, try_setting
from flashdelta.tools.workers import WorkerError, Workers

CPU, H100 = torch.device("cpu"), fd.Device.named("sm_90")
DECODE = Use("gdn", "decode", 16, 32)
IN_FORCE, NARROW, NARROWEST = Setting(32, 4), Setting(16, 1), Setting(8, 1)
IN_PROCESS = SimpleNamespace(call=lambda function, *arguments: function(*arguments))
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@pytest.fixture(autouse=True)
def no_tables(tmp_path, monkeypatch):
    monkeypatch.setenv(table.TABLES_VARIABLE, str(tmp_path / "user"))
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")


def tiny_workloads(use, rows=(1,)):
    case = sample_workloads(use)[0]
    length = min(case.lengths[0], 20 if use.is_prefill else 2)
    return [dataclasses.replace(case, lengths=(length,) * count, key_heads=1, value_heads=1) for count in rows]


def timed_setting():
    return table.setting_in_force(DECODE, 1, fd.Device.of(CPU))


def fatal_timer(calls, device):
    if timed_setting() == NARROWEST:
        os._exit(139)
    return float(timed_setting().tile)


def run_search(timer, workers=IN_PROCESS, rows=(1,)):
    rejected, settings = {}, [IN_FORCE, NARROWEST, NARROW]

    def reject(use, setting, reason):
        rejected[setting] = reason

    return search(workers, Rig(CPU, timer, runs=3), DECODE, settings, tiny_workloads(DECODE, rows), reject), rejected


def plant(monkeypatch, fault):
    """Have `fault(x, run)` stand in for each launch of the narrowest tile."""
    from flashdelta.backends.gpu.program import Program

    interpret = Program._interpret

    def faulty(program, numbers, x, addresses):
        is_narrowest = program.steps[0].arguments[-2].values == NARROWEST.tile
        run = functools.partial(interpret, program, numbers, addresses=addresses)
        return fault(x, run) if is_narrowest else run(x)

    monkeypatch.setattr(Program, "_interpret", faulty)


@pytest.mark.parametrize("arch", CARDS)
def test_candidates_are_allowed_and_start_with_the_setting_in_force(arch):
    card = fd.Device.named(arch)
    for use in itertools.starmap(Use, itertools.product(RULES, KERNELS)):
        settings = candidates(use, card)
        assert settings[0] == table.setting_in_force(use, 32, card)
        assert set(settings) <= set(allowed_settings(use, card))
        tiles, warps, stages = (len(set(axis)) for axis in zip(*settings, strict=True))
        assert min(tiles, warps, stages if use.is_prefill else 2) > 1
        assert len(settings) <= 28


def test_each_sample_lies_in_its_class_of_work():
    bounds = itertools.pairwise([*table.WORK_CLASSES, 2**31])
    for case, (low, high) in zip(sample_workloads(DECODE), bounds, strict=True):
        assert low <= case.rows * case.value_heads < high


@pytest.mark.parametrize(("kernel", "layout"), list(zip(KERNELS, itertools.cycle(("vk", "kv", "kv")))))
def test_a_sample_launches_the_setting_and_the_binary_that_was_compiled_ahead(kernel, layout):
    use, setting = Use("gdn2", kernel, 32, 32, layout=layout), Setting(32, 8, 2 if kernel in KERNELS[:2] else 1)
    name = kernel if use.is_prefill else "recurrence"

    def launch_of(x):
        with table.forcing(use, setting):
            steps = launches(*received(sweep_calls(x, TRITON.prepare(x))[0]), "triton", H100)
        return next(step for step in steps if step.kernel.__name__ == f"{name}_kernel")

    ahead = launch_of(small_inputs(use))
    assert ahead.warps == setting.warps
    for case in sample_workloads(use):
        shorter = dataclasses.replace(case, lengths=(min(case.lengths[0], 8),) * case.rows)
        assert launch_of(Inputs.draw(shorter, CPU, rotate=False)).binary_key == ahead.binary_key


@pytest.mark.slow
def test_a_candidate_must_fit_with_fp32_gates_too():
    use, setting, card = Use("kda", "prepare", 64, 32), Setting(16, 2, 3), fd.Device.named("sm_86")
    with compiling.compiler() as compiler:
        assert compiler.call(compile_candidate, use, setting, card) == []
        (fault,) = compiler.call(compile_candidate, use, setting, dataclasses.replace(card, shared_memory=1))
        exact = dataclasses.replace(card, shared_memory=int(fault.removeprefix("prepare needs ").split()[0]))
        (fault,) = compiler.call(compile_candidate, use, setting, exact)
    assert fault.startswith("with fp32 gates, prepare needs")


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    "use", [Use("kda", "scan", 16, 32, layout="kv"), Use("gdn2", "layer-verify", 16, 32, layout="kv")], ids=str
)
def test_a_sound_setting_passes(use):
    assert try_setting(Rig(CPU, lambda calls, _: 7.0, runs=2), use, NARROW, tiny_workloads(use)) == [7.0]


@pytest.mark.slow
@interpreted
def test_each_class_gets_its_fastest_setting_unless_the_gain_is_noise():
    times = {1: {IN_FORCE: 12.0, NARROW: 10.0, NARROWEST: 11.0}, 2: {IN_FORCE: 10.1, NARROW: 10.05, NARROWEST: 10.0}}
    findings, rejected = run_search(lambda calls, _: times[len(calls[0].args[0])][timed_setting()], rows=(1, 2))
    assert not rejected
    assert [(finding.best, finding.chosen) for finding in findings] == [(NARROW, NARROW), (NARROWEST, IN_FORCE)]
    assert [finding.gap for finding in findings] == pytest.approx([0.2, 0.01])


def _scale_the_state(x, run):
    run(x)
    x.target.mul_(1.005)


def _leave_the_output(x, run):
    run(x._replace(out=torch.empty_like(x.out)))


def _race(x, run, runs=itertools.count()):  # noqa: B008
    run(x)
    x.target.mul_(1 + 2.0**-22 * (next(runs) % 2))


def _refuse(x, run):
    raise RuntimeError("out of resources")


@interpreted
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(_scale_the_state, "wrong"), (_leave_the_output, "wrong"), (_race, "unrepeatable"), (_refuse, "RuntimeError")],
)
def test_the_fastest_setting_is_rejected_for_a_fault(monkeypatch, fault, reason):
    plant(monkeypatch, fault)
    (finding,), rejected = run_search(lambda calls, _: float(timed_setting().tile))
    assert list(rejected) == [NARROWEST]
    assert rejected[NARROWEST].startswith(reason)
    assert finding.chosen == NARROW


@pytest.mark.slow
@interpreted
def test_the_search_outlives_a_setting_that_ends_its_process():
    with Workers(CPU, timeout=300) as workers:
        (finding,), rejected = run_search(fatal_timer, workers)
    assert rejected == {NARROWEST: "the measuring process ended with status 139"}
    assert finding.chosen == NARROW


@pytest.fixture
def made_up_card(monkeypatch):
    """An H100 on which the second candidate crashes the compiler, the last is fastest, and every verify is wrong."""

    def compiled(workers, function, tasks):
        for index, (use, setting, card) in reversed(list(enumerate(tasks))):
            yield index, WorkerError("the compiler crashed") if setting == candidates(use, card)[1] else []

    def searched(workers, rig, use, settings, cases, reject):
        in_force = table.setting_in_force(use, 1, H100)
        assert candidates(use, H100)[1] not in settings
        finding = Finding(use, 32, in_force, 11.0, settings[-1], 10.0)
        return [] if use.kernel == "verify" else [finding] * len(cases)

    monkeypatch.setattr(fd.Device, "of", lambda _: H100)
    monkeypatch.setattr(Workers, "map", compiled)
    monkeypatch.setattr(tune, "search", searched)


def test_the_command_adds_to_a_table_that_later_calls_use(made_up_card, capsys, monkeypatch):
    uses = [Use("gdn", "scan"), Use("kda", "decode", 64, 32, "float16", "kv")]
    fastest = [candidates(use, H100)[-1] for use in uses]
    assert main(["tune", "--rule", "gdn", "--kernel", "scan"]) == 0
    flags = ["--head-size", "64:32", "--dtype", "float16", "--layout", "kv"]
    assert main(["tune", "--rule", "kda", "--kernel", "decode", *flags]) == 0
    assert [table.setting_in_force(use, 1, H100) for use in uses] == fastest
    assert json.loads(table.user_path(H100).read_text())["version"] == 1
    err = capsys.readouterr().err
    assert "compiled 28 of 28" in err
    assert "the compiler crashed" in err

    monkeypatch.setattr(info, "describe_device", str)
    assert main(["info"]) == 0
    assert f"2 entries of {table.user_path(H100)}" in capsys.readouterr().out


def test_another_card_s_entries_are_not_relabelled(made_up_card, capsys):
    table.save(table.user_path(H100), H100, "H20", {Use("kda", "scan"): (Setting(32, 2, 1),) * 3})
    assert main(["tune", "--rule", "gdn", "--kernel", "scan"]) == 0
    assert "was tuned on H20" in capsys.readouterr().err
    assert list(table.user_entries(H100)) == [Use("gdn", "scan")]


def test_a_dry_run_reports_the_gap_and_writes_nothing(made_up_card, capsys):
    assert main(["tune", "--kernel", "scan", "--dry-run"]) == 0
    assert "at most 10.0% longer than the best" in capsys.readouterr().out
    assert not table.user_path(H100).parent.exists()


def test_a_kernel_with_no_sound_setting_fails_the_command_and_the_rest_are_kept(made_up_card, capsys):
    assert main(["tune", "--rule", "gdn", "--kernel", "verify", "decode"]) == 1
    assert "no setting passed for gdn verify" in capsys.readouterr().err
    assert list(table.user_entries(H100)) == [Use("gdn", "decode")]


def test_the_command_needs_a_gpu(capsys):
    assert main(["tune", "--device", "cpu"]) == 1
    assert "tuning needs a GPU" in capsys.readouterr().err
