"""Every variant of the CUDA kernels, on a Hopper card: right, and the same on every run."""

import pytest
import torch
from cases import fork
from harness import HALF_TOLERANCE, Backend, Kernel, assert_close, assert_same_bits
from variants import CUDA_PREFILLS, CUDA_STEPS, give_a_past, prefill, step, variants

import flashdelta as fd
from flashdelta.tools.checking.kernel import replay_slack

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    if fd.Device.of("cuda").arch != "sm_90":
        pytest.skip("needs a Hopper card")


def check_a_hundred_runs(phase, case, slack=0.0):
    kernel = Kernel(Backend("sm90", "cuda"), phase)
    first = kernel.check(fork(case), tolerance=kernel.tolerance(case) + slack)
    for _ in range(100):
        assert_same_bits(kernel.run(fork(case)), first)
    return first


@pytest.mark.parametrize(("make", "options"), variants(prefill, CUDA_PREFILLS))
def test_a_prefill_on_a_full_card(make, options):
    phase, case = make(**options, tokens=300, rows=3, heads=(24, 96), device="cuda")
    out = check_a_hundred_runs(phase, case).out
    triton_out = Kernel(Backend("triton", "cuda"), phase).run(case, out=torch.empty_like(out, dtype=torch.float32)).out
    assert_close(out, triton_out, HALF_TOLERANCE)


@pytest.mark.parametrize(("make", "options"), variants(step, [o for o in CUDA_STEPS if o["form"] != "commit"]))
def test_a_step(make, options):
    phase, case = make(**options, device="cuda")
    check_a_hundred_runs(phase, case)
    if give_a_past(case):
        check_a_hundred_runs(phase, case, replay_slack(case))
