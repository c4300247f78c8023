"""The comparison of kernels between two revisions lists those that changed, came or went."""

import runpy
from pathlib import Path
from types import SimpleNamespace

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "compare_kernels.py")))


def kernel(name, fingerprint, registers=32):
    names = {"rule": "gdn", "call": "prefill", "backend": "triton", "kernel": name}
    return names | {"fingerprint": fingerprint, "registers": registers, "spills": 0, "shared_bytes": 0}


def test_only_other_code_is_a_difference():
    old = script.by_name([kernel("scan", "a"), kernel("scan", "b"), kernel("split", "c")])
    new = script.by_name([kernel("scan", "a"), kernel("scan", "d", registers=40), kernel("chain", "e")])
    assert script.differences(old, old) == []
    assert [line[3:6] for line in script.differences(old, new)] == [
        ["scan", "2", "32 -> 40"],
        ["split", "1", "32 -> -"],
        ["chain", "1", "- -> 32"],
    ]
