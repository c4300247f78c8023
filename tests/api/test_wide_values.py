"""Value heads of 257 to 512 channels: torch serves them, and Triton does when it is forced."""

import compiling
import pytest
import torch
from cases import make_case, short_id, slot_table, with_checkpoints
from variants import FP32, prefill, step

import flashdelta as fd
from flashdelta.adapters.fla import calls, route

FUSED = {"gates": "softplus", "conv": 4, "norm": "silu"}


@pytest.mark.parametrize(
    ("rule", "dims", "options"),
    [("gdn", (256, 512), FUSED), ("kda", (16, 300), {"layout": "kv"}), ("gdn2", (32, 512), {"dtype": FP32})],
    ids=short_id,
)
def test_prefill_and_decode_are_right(kernel, rule, dims, options):
    lengths = kernel.size([70, 2], interpreted=[34 if kernel.phase == "prefill" else 2])
    kernel.check(kernel.case(rule, lengths=lengths, heads=(1, 1), dims=dims, **options))


@pytest.mark.parametrize(
    "drafts", [{"slots": slot_table(1, 2), "pool_slots": 3}, {"journal": 2}], ids=["table", "journal"]
)
def test_verify_is_right(verify, drafts):
    verify.check(verify.case("kda", lengths=[2], heads=(1, 1), dims=(16, 512), accepted=[1], **FUSED, **drafts))


def test_checkpoints_are_right(prefill):
    case = prefill.case(lengths=[34], heads=(1, 1), dims=(16, 512), pool_slots=4)
    prefill.check(with_checkpoints(case, [[2, 3]], every=16))


@pytest.mark.also_verify
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
def test_a_card_runs_triton_only_when_it_is_forced(phase, arch, monkeypatch):
    def choose(value_dim, **options):
        return fd.select_backend(phase, device=fd.Device(arch=arch), value_dim=value_dim, **options).backend

    assert [choose(256), choose(257), choose(512)] == ["triton", "torch", "torch"]
    assert choose(512, backend="triton") == "triton"
    with pytest.raises(ValueError, match=r"^value_dim must be from 1 to 512"):
        choose(513)
    monkeypatch.setenv("FLASHDELTA_BACKEND", "triton")
    assert choose(512) == "triton"


def test_the_warning_says_why_and_how_to_force_triton(monkeypatch):
    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_90"))
    with pytest.warns(UserWarning, match='slow torch back end.*never run on a card with V > 256.*backend="triton"'):
        fd.prefill(**make_case(lengths=[3], dims=(16, 512), dtype=torch.bfloat16))


def test_on_a_card_the_dispatcher_of_fla_keeps_such_a_call(monkeypatch):
    monkeypatch.setattr(fd.Device, "of", lambda _: fd.Device(arch="sm_90"))
    monkeypatch.setattr(route, "_why_slow", route._why_slow.__wrapped__)  # or its cache would outlive this card
    offer = route.Route("chunk_gated_delta_rule", calls.chunk_gated_delta_rule, "prefill", "gdn").verify
    keys, gates = torch.empty(1, 3, 2, 16, device="meta"), torch.empty(1, 3, 2, device="meta")
    narrow, wide = (offer(keys, keys, keys.new_empty(1, 3, 2, size), gates, gates) for size in (256, 512))
    assert narrow == (True, None)
    assert not wide[0] and "V > 256" in wide[1]


@pytest.fixture(scope="module")
def compiler():
    with compiling.compiler() as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_90", "gfx1100"])  # the least shared memory, and the largest tiles
@pytest.mark.parametrize(
    ("make", "kernels"), [(prefill, {"prepare", "scan", "norm"}), (step, {"recurrence"})], ids=["prefill", "step"]
)
def test_the_default_layer_of_fla_compiles_and_fits(compiler, arch, make, kernels):
    usages, faults = compiler.call(compiling.compile_case, arch, make, {"rule": "gdn", "dims": (256, 512), **FUSED})
    assert not faults, "\n".join(faults)
    assert {usage.kernel for usage in usages} >= kernels
