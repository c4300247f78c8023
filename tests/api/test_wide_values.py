"""Value heads of 257 to 512 channels."""

import compiling
import pytest
from cases import short_id, slot_table, with_checkpoints
from variants import FP32, prefill, step

import flashdelta as fd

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
def test_a_card_runs_them_on_triton(phase, arch):
    def choose(value_dim):
        return fd.select_backend(phase, device=fd.Device(arch=arch), value_dim=value_dim).backend

    assert {choose(255), choose(257), choose(512)} == {"triton"}
    with pytest.raises(ValueError, match=r"^value_dim must be from 1 to 512"):
        choose(513)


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
