"""The command line, as a user runs it."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import flashdelta as fd
from flashdelta.cli import bench, demo, main
from flashdelta.runtime import execute, plans
from flashdelta.runtime.dispatch import BACKENDS
from flashdelta.tools.bench import contenders, inputs

SMALL_BENCH = "bench --device cpu --rivals none --heads 1:2 --head-size 16:8 --dtype float32 --seconds 0.001"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, checks its exit status, and returns its stdout or, on failure, its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(inputs._ROTATION_BYTES, "cpu", 0)

    def run(command, *more, status=0):
        try:
            returned = main([*command.split(), *more])
        except SystemExit as stop:
            returned = stop.code
        out, err = capsys.readouterr()
        assert returned == status, out + err
        return err if status else out

    return run


@pytest.fixture
def wrong_prefill(monkeypatch):
    def spoiled(*inputs, **options):
        result = fd.prefill(*inputs, **options)
        result.out.mul_(1.1)
        return result

    for module in (contenders, demo):
        monkeypatch.setattr(module, "prefill", spoiled)


@pytest.fixture
def model_folder(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    import tokenizers
    from small_models import VOCABULARY, small_model

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    small_model("kimi_linear", monkeypatch).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def stored_rows(path):
    return json.loads(Path(path).read_text())["rows"]


@pytest.mark.slow
def test_the_module_runs_without_extras_and_returns_its_status():
    blocked = "sys.modules.update(dict.fromkeys(['triton', 'transformers', 'matplotlib']))"
    program = f"import runpy, sys; {blocked}; runpy.run_module('flashdelta', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": str(Path(fd.__file__).parents[1])}
    command = [sys.executable, "-c", program, "generate", "model", "--prompt", "hello"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install 'flashdelta[transformers]'\n")
    assert "Traceback" not in done.stderr


def test_demo_runs_both_calls_for_each_rule(cli):
    out = cli("demo --tokens 70")
    assert re.findall(r"^(\S+) +(prefill|decode),", out, re.MULTILINE) == [
        (rule, call) for rule in ("GDN", "KDA", "GDN-2") for call in ("prefill", "decode")
    ]


def test_demo_fails_on_a_wrong_result(cli, wrong_prefill):
    err = cli("demo --device cpu --tokens 5", status=1)
    assert "KDA prefill" in err
    assert "decode" not in err


def test_info_explains_every_back_end(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    out = cli("info --device cpu")
    assert re.search(rf"flashdelta +{fd.__version__}", out)
    for phase in ("prefill", "decode", "verify"):
        for name in BACKENDS:
            assert re.search(rf"{phase} +{name} +{'chosen' if name == 'torch' else 'unusable'} +\w", out)


def test_a_forced_back_end_that_cannot_run_says_why(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("FLASHDELTA_BACKEND", "triton")
    refusal = "FLASHDELTA_BACKEND=triton cannot serve"
    assert refusal in cli("info --device cpu")
    assert refusal in cli("demo --device cpu", status=1)
    assert refusal in cli(f"{SMALL_BENCH} --prefill 8 --rule gdn", status=1)
    monkeypatch.setenv("FLASHDELTA_BACKEND", "abacus")
    assert "must be one of" in cli("info", status=1)


def test_generate_runs_our_kernels_and_compares_them(cli, model_folder, monkeypatch):
    calls, plan = Counter(), execute.plan
    monkeypatch.setattr(execute, "plan", lambda *call: calls.update([call[1].phase]) or plan(*call))
    out = cli("generate model --device cpu --max-new-tokens 6 --compare --prompt", "w3 w14 w15")
    assert re.fullmatch(r"(w\d+ ){5}w\d+", out.splitlines()[0])
    assert re.findall(r"^(\w+) +6 +[\d.]+ +[\d.]+$", out, re.MULTILINE) == ["flashdelta", "stock"]
    assert "the same tokens" in out
    assert calls == {"prefill": 2 * 2, "decode": 2 * (1 + 5)}  # two layers; a warm-up and a run, and not the stock arm


def test_generate_shows_where_the_stock_kernels_differ(cli, model_folder, monkeypatch):
    monkeypatch.setattr(
        plans, "_build", lambda *_: (lambda *_: lambda x, _: (x.out.copy_(-x.v), x.target.zero_()), True)
    )
    assert "then differ" in cli("generate model --device cpu --max-new-tokens 6 --compare --prompt", "w3 w14 w15")


def test_generate_refuses_what_it_cannot_run(cli, model_folder):
    assert "no tokens" in cli("generate model --device cpu --prompt", "", status=1)
    assert "chat template" in cli("generate model --device cpu --prompt w1 --chat", status=1)
    (model_folder / "model.safetensors").write_bytes(b"cut short")
    assert "cannot load model" in cli("generate model --prompt w1", status=1)
    (model_folder / "config.json").write_text('{"model_type": "gpt2"}')
    assert "is a gpt2 model" in cli("generate model --prompt w1", status=1)


@pytest.mark.slow
def test_bench_stores_results_that_render_the_same_later(cli):
    pytest.importorskip("matplotlib")
    flags = "--prefill 2x20 9,30 --decode 2 --rule kda --bounded --backend auto torch --batch-invariant --stages"
    out = cli(f"{SMALL_BENCH} {flags} --json run.json")
    timed = [row for row in stored_rows("run.json") if row["eager_us"] and row["stages"]]
    assert Counter(row["case"] for row in timed) == {
        "kda-bounded/2x20/h1:2/d16:8/float32-in": 4,
        "kda-bounded/mixed39/h1:2/d16:8/float32-in": 4,
        "kda-bounded/b2/w1/h1:2/d16:8/float32/float32-in": 2,
    }
    assert "flashdelta:torch+invariant" in out

    assert cli("bench --from run.json --markdown run.md --chart run.png") == out
    assert "| kda-bounded/2x20/h1:2/d16:8/float32-in |" in Path("run.md").read_text()
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")
    assert "2x20" not in cli("bench --from run.json --filter mixed")


@pytest.mark.slow
def test_bench_compares_the_arms_of_each_fusion(cli):
    out = cli(f"{SMALL_BENCH} --decode 2 --verify 2x3 --rule gdn --conv --norm --ab conv norm snapshots")
    pairs = re.findall(r"^gdn/b2/(w\d)\S+ +flashdelta +(\w+) +[\d.]+ +[\d.]+ +[\d.]+x +\d+ +\d+$", out, re.MULTILINE)
    assert pairs == [("w1", "conv"), ("w1", "norm"), ("w3", "conv"), ("w3", "norm"), ("w3", "snapshots")]


def test_bench_reports_a_journals_memory(cli):
    out = cli(f"{SMALL_BENCH} --verify 2x3 --rule gdn --journal 3")
    assert re.search(r"in states\n.*\n.*\n\S+/journal3/\S+ +2\.28\n", out)


def test_shards_check_every_case_once_and_merge(cli):
    for shard in (1, 2):
        cli(f"{SMALL_BENCH} --decode 2 --seconds 0 --shard {shard}/2 --json {shard}.json")
    assert "relative error" in cli("bench --from 1.json 2.json --json run.json")
    assert [row["rule"] for shard in (1, 2) for row in stored_rows(f"{shard}.json")] == ["gdn", "kda", "gdn2"]
    assert [(row["status"], row["eager_us"]) for row in stored_rows("run.json")] == [("ok", None)] * 3


def test_an_interrupted_bench_keeps_its_finished_cases(cli, monkeypatch):
    measure = bench.measure

    def interrupted(case, *args, **options):
        if case.rule == "gdn2":
            raise KeyboardInterrupt
        return measure(case, *args, **options)

    monkeypatch.setattr(bench, "measure", interrupted)
    cli(f"{SMALL_BENCH} --prefill 8 --json run.json", status=130)
    assert [row["rule"] for row in stored_rows("run.json")] == ["gdn", "kda"]


def test_bench_fails_on_a_wrong_result_after_finishing_the_run(cli, wrong_prefill):
    assert "wrong" in cli(f"{SMALL_BENCH} --prefill 8 --decode 1 --rule gdn --json run.json", status=1)
    assert [(row["status"], bool(row["eager_us"])) for row in stored_rows("run.json")] == [
        ("wrong", False),
        ("ok", True),
    ]


def test_bench_lists_filtered_presets(cli):
    assert len(cli("bench --list --preset prefill").split()) == 31
    assert cli("bench --list --preset prefill channel --filter 32768 kda/b32").split() == [
        "gdn/1x32768/h2:8/d128",
        "kda/b32/w1/h32:32/float32",
    ]


def test_a_chart_needs_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "flashdelta[chart]" in cli("bench --chart run.png", status=1)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "required"),
        ("demo --tokens 0", 2, "positive integer"),
        ("demo --device abacus", 1, "cpu, cuda or cuda:N"),
        ("demo --device cuda:99", 1, "does not exist"),
        ("info --head-size 300", 1, "from 1 to 256"),
        ("bench --prefill 8x", 2, "positive integer"),
        ("bench --seconds -1", 2, "zero or more"),
        ("bench --prefill 8 --heads 2:3", 1, "not a multiple"),
        ("bench --prefill 8 --head-size 16:600", 1, "512 for values"),
        ("bench --rule kda", 1, "--rule needs --prefill, --decode or --verify"),
        ("bench --prefill 8 --conv", 1, "--conv needs --decode or --verify"),
        ("bench --verify 2x65", 1, "at most 64 tokens"),
        ("bench --verify 2x5 --journal 4", 1, "at most 4 tokens"),
        ("bench --verify 2,3", 1, "rows of one length"),
        ("bench --decode 2 --journal 65", 1, "at most 64 tokens"),
        ("bench --decode 2 --ab norm", 1, "needs a case that has norm"),
        ("bench --shard 3/2", 2, "I from 1 to N"),
        ("bench --preset fused --shard 1/10", 1, "cannot cut 9 cases"),
        ("bench --filter nothing", 1, "no case matches"),
        ("bench --device cpu --rivals cudnn", 1, "cudnn is not installed, or does not run on cpu"),
        ("bench --json missing/run.json", 1, "cannot write"),
        ("bench --from missing.json", 1, "cannot read missing.json"),
        ("bench --from run.json --preset cpu", 1, "runs nothing"),
    ],
)
def test_bad_flags_get_a_message(cli, command, status, message):
    assert message in cli(command, status=status)
