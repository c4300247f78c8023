"""The vLLM drop-ins against vLLM's own Triton kernels, where those are installed."""

import pytest
import torch
from harness import HALF_TOLERANCE, assert_close

from flashdelta.adapters import vllm as ours

OPS = "vllm.third_party.flash_linear_attention.ops"
KEY_HEADS, HEADS, DIM, SLOTS = 2, 4, 128, 28

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def forced(backend, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    torch.manual_seed(0)


def inputs(tokens, device):
    """`mixed_qkv`, `a`, `b`, `A_log` and `dt_bias`, and then the output gate. Activations are slices, as in a model."""
    channels = (2 * KEY_HEADS + HEADS) * DIM
    projected = torch.randn(tokens, channels + HEADS * DIM, device=device).bfloat16()
    b, a = torch.randn(tokens, 2 * HEADS, device=device).bfloat16().chunk(2, dim=1)
    A_log, dt_bias = torch.randn(HEADS, device=device), torch.randn(HEADS, device=device) - 3
    return (projected[:, :channels], a, b, A_log, dt_bias), projected[:, channels:].unflatten(1, (HEADS, DIM))


def assert_same_effects(run, theirs, our_kernel, device):
    """`run` calls a kernel on a pool, and returns its output."""
    pages = torch.randn(SLOTS, HEADS * DIM * DIM + 64, device=device)
    their_pages, our_pages = pages.clone(), pages.clone()
    their_out, our_out = (
        run(kernel, copy[:, 64:].unflatten(1, (HEADS, DIM, DIM)))
        for kernel, copy in ((theirs, their_pages), (our_kernel, our_pages))
    )
    assert_close(our_out, their_out, HALF_TOLERANCE, "output")
    assert_close(our_pages, their_pages, HALF_TOLERANCE, "pool")
    assert torch.equal((our_pages != pages).any(1), (their_pages != pages).any(1))


def test_packed_decode(backend):
    theirs = pytest.importorskip(f"{OPS}.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode
    slots = torch.tensor([5, 1, 0, 27, -1], dtype=torch.int32, device=backend.device)
    arguments, gate = inputs(len(slots), backend.device)

    def run(kernel, states):
        out = gate.new_full((len(slots), 1, HEADS, DIM), torch.nan)
        kernel(*arguments, DIM**-0.5, states, out, slots, True)
        return out

    assert_same_effects(run, theirs, ours.fused_recurrent_gated_delta_rule_packed_decode, backend.device)


@pytest.mark.parametrize("width", [4, 9])
def test_mtp(backend, width):
    theirs = pytest.importorskip(f"{OPS}.fused_gdn_decode_post_conv_mtp").fused_gdn_decode_post_conv_mtp_triton
    ints = {"dtype": torch.int32, "device": backend.device}
    table = torch.cat([torch.arange(1, 1 + 3 * width, **ints).view(3, width), torch.zeros(1, width, **ints)])
    offsets = torch.tensor([0, width, width + 1, width + 4, width + 4], **ints)
    accepted = torch.tensor([2, width, 1, 1], **ints)
    arguments, gate = inputs(width + 4, backend.device)
    weight = torch.randn(DIM, device=backend.device).bfloat16()

    def run(kernel, states):
        out = gate.new_full(gate.shape, torch.nan)
        kernel(*arguments, table, offsets, accepted, states, gate, weight, out, DIM**-0.5, 1e-6, "silu")
        return out

    assert_same_effects(run, theirs, ours.fused_gdn_decode_post_conv_mtp, backend.device)
