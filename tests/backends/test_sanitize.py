"""The run for compute-sanitizer reaches every kernel, and every kind of index."""

import re
from pathlib import Path

import pytest

import flashdelta as fd
from flashdelta.tools.checking.cases import index_tensors

pytest.importorskip("triton")

import sanitize

from flashdelta.backends.gpu.program import Program

BACKENDS = Path(fd.__file__).parent / "backends"


def test_it_launches_every_kernel_and_spoils_every_index(monkeypatch):
    launched, spoiled = set(), {name: set() for name in sanitize.BACKENDS}

    def record(program, device, *, interpreted):
        launched.update(getattr(step, "source", None) or step.kernel.__name__ for step in program.steps)
        return lambda *_: None

    def plan_only(kernel, case, tolerance):
        spoiled[kernel.backend.name].update(index_tensors(case))
        kernel.call(case)

    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_90"))
    monkeypatch.setattr(Program, "load", record)
    monkeypatch.setattr(sanitize, "fork_and_swap", lambda kernel, case: None)
    for call in sanitize.calls():
        sanitize.run(call, "cpu", plan_only)

    sources = "".join(path.read_text() for path in BACKENDS.rglob("*.py"))
    triton_kernels = set(re.findall(r"@triton\.jit\ndef (?!follow_previous)(\w+_kernel)\(", sources))
    assert launched == triton_kernels | {path.name for path in BACKENDS.rglob("*.cu")} - {"empty.cu"}  # a probe
    indices = {"cu_seqlens", "slots", "write_slots", "accepted", "snapshots.rows"}
    indices |= {"checkpoints.slots", "checkpoints.positions", "parents"}
    indices |= {"records.rows", "records.starts", "records.counts"}
    assert spoiled == dict.fromkeys(sanitize.BACKENDS, indices)
