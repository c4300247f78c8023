"""The fused kernel's building blocks, one at a time: on a Hopper card, or else in the emulator."""

import dataclasses
from pathlib import Path

import pytest
import torch
from cases import make_case
from compiling import views_of
from harness import assert_close

import flashdelta as fd

pytest.importorskip("cuda.bindings")

import emulator

from flashdelta.backends.cuda import Sm90Backend
from flashdelta.spec.operands import addresses_of


@pytest.fixture(scope="module")
def results():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and fd.Device.of(device).arch != "sm_90":
        pytest.skip("needs a Hopper card")
    case = make_case("kda", shape=(1, 20), heads=(1, 1), dims=(128, 128), device=device, pool_slots=3)
    case["state"] = fd.StatePool.zeros(3, 1, key_dim=128, value_dim=128, device=device)
    # Near-equal keys of norm near 1 over the first 16 channels: the hard case for an inverse.
    case["k"] = (0.24 + 0.01 * case["k"].float()).bfloat16()
    x, views = views_of("prefill", case)
    program = Sm90Backend().program(views, fd.Device(arch="sm_90"))
    (launch,), source = program.steps, str(Path(__file__).with_name("primitives.cu"))
    kernel = launch.kernels[-1]._replace(name="fused_primitives", ctas=1)
    program.steps = [dataclasses.replace(launch, source=source, kernels=[kernel])]
    with emulator.standing_in(device == "cpu"):
        program.load(x.q.device, interpreted=not x.q.is_cuda)(program.numbers, x, addresses_of(x))
    names = ("loaded", "transposed", "by_rows", "by_columns", "products", "mixed")
    inputs = {name: case[name][0, 3:19, 0].double() for name in "qkg"}
    inputs["v"] = torch.nn.functional.pad(case["v"][0, 8:, 0].double(), (0, 0, 0, 4))
    return inputs | dict(zip(names, x.target.view(6, 64, 128), strict=True))


def left_operand(results):
    return torch.cat(results["v"][:, :64].split(16, dim=1))


def test_a_swizzled_box_reads_back_with_zeros_past_the_end(results):
    assert torch.equal(results["loaded"][:16, :64].double(), results["v"][:, 64:])


def test_an_fp32_tile_reads_back_transposed(results):
    assert torch.equal(results["transposed"][:, :16].double(), results["g"][:, 64:].T)


def test_wgmma_reads_keys_and_queries_as_rows(results):
    right = torch.cat([results["k"], results["q"]])[:, 80:96]
    assert_close(results["by_rows"][:, :32], left_operand(results) @ right.T, 1e-6)


def test_wgmma_reads_keys_as_columns(results):
    assert_close(results["by_columns"], left_operand(results) @ results["k"], 1e-6)


def test_one_warp_multiplies_queries_by_keys(results):
    assert_close(results["products"][:16, :16].tril(), (results["q"][:, :16] @ results["k"][:, :16].T).tril(), 1e-6)


def test_the_mixer_solves_near_equal_keys_and_reads_the_result(results):
    keys, queries = results["k"][:, :16].cpu(), results["q"][:, :16].cpu()
    updates = left_operand(results).cpu() @ (torch.eye(16) + (keys @ keys.T).tril(-1)).inverse().T
    outputs = updates @ (queries @ keys.T).tril().T
    mixed = results["mixed"].cpu()
    assert_close(mixed[:, :16], updates, 2e-3)
    assert_close(torch.cat([mixed[:, 24:32], mixed[:, 16:24]], dim=1), outputs, 2e-3)
