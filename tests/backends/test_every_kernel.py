"""The quick tier's share of the GPU back ends: each kernel at least once, and each rule in a prefill and a step."""

import pytest
from cases import LAYER, RULES, slot_table

import flashdelta as fd
from flashdelta.backends.gpu.program import Program

pytestmark = [pytest.mark.quick, pytest.mark.emulated]

PREFILL = dict.fromkeys(("triton", "sm80"), frozenset({"schedule", "prepare", "scan", "conv", "norm"}))
PREFILL |= {"sm90": {"prefill.cu"}}
STEP = {"triton": {"recurrence"}, "sm90": {"step.cu"}, "sm80": {"step.cu"}}
UNFUSED = {name: kernels | {"conv", "norm", "scatter"} for name, kernels in STEP.items()}
MIXED = {"triton": {"claims", "recurrence"}, "sm90": {"step.cu"}, "sm80": {"claims", "step.cu"}}
LONG = {"triton": {"split", "chain", "window"}}


@pytest.fixture
def check(backend, monkeypatch):
    """Check a call, and that it launches these kernels on the back ends that have any."""
    launched, load = set(), Program.load

    def spy(program, device, **how):
        names = (getattr(step, "source", None) or step.kernel.__name__ for step in program.steps)
        launched.update(name.removesuffix("_kernel") for name in names)
        return load(program, device, **how)

    def check(kernel, case, expected, **options):
        kernel.check(case, **options)
        assert launched >= expected.get(backend.name, set())

    monkeypatch.setattr(Program, "load", spy)
    return check


@pytest.mark.parametrize("rule", RULES)
def test_a_prefill(prefill, rule, check):
    check(prefill, prefill.case(rule, lengths=[35], heads=(1, 1), **LAYER), PREFILL)


@pytest.mark.parametrize("rule", RULES)
def test_a_decode(decode, rule, check):
    check(decode, decode.case(rule, shape=(1,), heads=(1, 2), **LAYER), STEP, fusions=fd.Fusions(conv=True, norm=True))


def test_a_verify_with_nothing_fused(verify, check):
    case = verify.case(shape=(1, 2), slots=slot_table(1, 2), pool_slots=3, heads=(1, 1), **LAYER)
    check(verify, case, UNFUSED, fusions=fd.Fusions(conv=False, norm=False, snapshots=False))


def test_a_prefill_with_drafts(prefill, check):
    routing = {"slots": slot_table(2, 2), "is_draft": [True, False], "pool_slots": 5}
    check(prefill, prefill.case(lengths=[2, 1], heads=(1, 1), **routing, **LAYER), MIXED)


def test_a_prompt_that_is_cut_into_windows_and_split(prefill, check, monkeypatch):
    monkeypatch.setattr("flashdelta.backends.triton.split._LAUNCH_TOKENS", 0)
    monkeypatch.setattr("flashdelta.backends.triton.split._LINK_TOKENS", 80)
    monkeypatch.setattr("flashdelta.backends.triton.prefill._window_chunks", lambda _: 8)
    case = prefill.case(lengths=[270], heads=(1, 1))
    case["g"].mul_(0.02)
    check(prefill, case, LONG)


def test_no_kernel_is_left_out():
    from flashdelta.backends.triton import kernels

    defined = {name.removesuffix("_kernel") for name in vars(kernels) if name.endswith("_kernel")}
    assert defined == PREFILL["triton"] | UNFUSED["triton"] | MIXED["triton"] | LONG["triton"]
