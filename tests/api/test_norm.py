"""The gated RMSNorm of the output, in every call."""

import dataclasses
import math

import pytest
import torch
from cases import LAYER, fork, set_basis, surrounded
from harness import assert_close, assert_same_bits

import flashdelta as fd

pytestmark = pytest.mark.sampled


def fp32_out(case):
    return torch.full_like(case["v"], math.nan, dtype=torch.float32)


def with_norm(case, **changes):
    return case | {"norm": dataclasses.replace(case["norm"], **changes)}


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize(("rule", "activation"), [("gdn", "silu"), ("kda", "sigmoid")])
def test_the_norm_alone_takes_the_unrounded_output(kernel, rule, activation):
    case = kernel.case(rule, lengths=[kernel.length(40), 1], norm=activation)
    kernel.check(case, out=fp32_out(case))


@pytest.mark.sweep
@pytest.mark.parametrize("dims", [(24, 100), (96, 192)], ids=str)
def test_the_mean_covers_exactly_one_head(kernel, dims):
    case = kernel.case(lengths=[2, 1], heads=(1, 2), dims=dims, **LAYER)
    case = with_norm(case, gate=surrounded(case["norm"].gate, 8))
    kernel.check(case, out=surrounded(torch.full_like(case["v"], math.nan), 8))


@pytest.mark.parametrize("eps", [0.0, 1.0])
def test_epsilon_goes_under_the_root(kernel, eps):
    # The first token is padding, whose zeros must not become 0 / 0.
    kernel.check(with_norm(kernel.case(shape=(4,), cu_seqlens=[1, 4], **LAYER), eps=eps))


@pytest.mark.emulated
@pytest.mark.also_verify
def test_null_tokens_output_zeros_whatever_their_gates_hold(kernel):
    case = kernel.case(shape=(8,), cu_seqlens=[1, 3, 5, 6], slots=[0, 2, -1], null_zero=True, **LAYER)
    clean = kernel.run(fork(case))
    case["norm"].gate[:3], case["norm"].gate[5:] = math.nan, math.inf
    assert_same_bits(kernel.check(case), clean)


@pytest.mark.emulated
def test_saturated_gates_and_weights_of_any_size(kernel):
    case = kernel.case(lengths=[4], **LAYER)
    case["norm"].weight[2:8] = case["v"].new_tensor([0, -1, 1e-39, -0.0, -30, 1e-20])
    case["norm"].gate[..., 4:6] = 200
    case["norm"].gate[..., :4] = case["v"].new_tensor([-1e4, -95, 95, 20])
    kernel.check(case)


@pytest.mark.sweep
@pytest.mark.also_verify
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
def test_a_readout_beyond_fp16_is_normalised_before_it_is_rounded(kernel, fused, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_FUSE_NORM", str(int(fused)))
    case = kernel.case(lengths=[2], heads=(1, 1), dtype=torch.float16, norm="sigmoid")
    set_basis(case["q"], 0)
    for tensor in (case["g"], case["beta"], case["norm"].gate):
        tensor.zero_()
    case["state"].tensor.fill_(1e6)
    case |= {"norm": fd.GatedNorm(torch.ones_like(case["norm"].weight), case["norm"].gate, activation="sigmoid")}
    assert_close(kernel.run(case).out, 0.5, kernel.tolerance(case))
