"""Cards that are short of registers get other forms of Triton's scan. Any card, and the interpreter, can run those."""

import pytest
from cases import RULES, with_checkpoints

pytest.importorskip("triton")


@pytest.mark.only_on("triton")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("family", "saves"), [("rdna", False), ("rdna", True), ("ampere", True)])
def test_a_scan_that_spares_registers_matches_the_reference(prefill, family, saves, rule, monkeypatch):
    monkeypatch.setattr("flashdelta.backends.triton.variant.family", lambda _: family)
    monkeypatch.setattr("flashdelta.backends.triton.tiles.is_tight_scan", lambda *_, **__: True)
    case = prefill.case(rule, lengths=prefill.size([70, 0, 32], interpreted=[35, 0, 2]), heads=(1, 1), pool_slots=9)
    prefill.check(with_checkpoints(case, [[6], [-1], [7]], positions=[[34], [0], [32]]) if saves else case)
