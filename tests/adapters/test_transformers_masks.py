"""Masked tokens, wherever they lie, leave the state and the convolution's window as they were."""

import pytest
import torch

pytest.importorskip("transformers")

from small_models import MODELS, VOCABULARY, count_calls, error, layer_of, new_cache, small_model

from flashdelta.adapters.transformers import families, padding, patch, unpatch

calls = pytest.fixture(count_calls, name="calls")
# One word a call. Pads on the right, on the left and inside; runs shorter than the window; calls with no token at all.
ROWS = [
    "11111111111111111111000000 1 111 1 00110 1",
    "00000000111111111111111111 0 001 1 11111 1",
    "11001011110000011111111010 1 000 0 10001 1",
    "00000000000000000000000000 0 010 1 01000 1",
    "11111111111111111111111111 1 111 1 11111 1",
]
LENGTHS = [len(word) for word in ROWS[0].split()]
KEEP = torch.tensor([[mark == "1" for mark in row.replace(" ", "")] for row in ROWS])


def alone(layer, hidden):
    """The kept tokens' outputs, and the states and windows after them, with each row on its own."""
    caches = [new_cache() for _ in ROWS]
    outputs = [layer(row[keep][None], cache)[0] for row, keep, cache in zip(hidden, KEEP, caches, strict=True)]
    return torch.cat(outputs), *map(torch.cat, zip(*map(kept_by, caches), strict=True))


def together(layer, hidden, cache, dtype=torch.long):
    masks = KEEP.to(hidden.device, dtype).split(LENGTHS, 1)
    out = torch.cat([layer(piece, cache, mask) for piece, mask in zip(hidden.split(LENGTHS, 1), masks, strict=True)], 1)
    assert not out[~KEEP].any()
    return out[KEEP], *kept_by(cache)


def kept_by(cache):
    return cache.layers[0].recurrent_states[0], cache.layers[0].conv_states[0][:, :, -3:]


def worst(got, want):
    return max(error(ours.cpu().float(), theirs.float()) for ours, theirs in zip(got, want, strict=True))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_masked_row_gives_what_it_does_alone(family, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch), torch.randn(*KEEP.shape, 32)
    want = alone(layer, hidden)
    patch()
    for dtype in (torch.long, torch.bool, torch.float32):
        assert worst(together(layer, hidden, new_cache(), dtype), want) < 1e-4
    assert error(layer(hidden, None, KEEP)[KEEP], want[0]) < 1e-4
    assert calls == {"prefill": 10, "decode": 9}


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
@pytest.mark.sampled
def test_each_back_end_skips_masked_tokens(family, backend, monkeypatch, calls):
    if backend.name == "sm90":
        pytest.skip("it has no step for transformers' layout; the bf16 test below runs its prefill")
    heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 1)
    layer, hidden = layer_of(family, monkeypatch, **heads), torch.randn(*KEEP.shape, 32)
    want = alone(layer, hidden)
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    patch()
    assert worst(together(layer.to(backend.device), hidden.to(backend.device), new_cache()), want) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_bf16_layer_skips_masked_tokens_without_a_sync(family, monkeypatch, calls):
    sizes = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 128)
    layer, hidden = layer_of(family, monkeypatch, **sizes).bfloat16(), torch.randn(*KEEP.shape, 32).bfloat16()
    want = alone(layer.float(), hidden.float())
    layer, hidden, cache = layer.to("cuda", torch.bfloat16), hidden.cuda(), new_cache()
    patch()
    assert worst(together(layer, hidden, cache), want) < 3e-2

    pieces = list(zip(hidden.split(LENGTHS, 1), KEEP.cuda().split(LENGTHS, 1), strict=True))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for piece, mask in pieces:
            layer(piece, cache, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("cause", ["activation", "float64", "gradients", "recording"])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_stock_forward_skips_masked_tokens_too(family, cause, monkeypatch, calls):
    layer = layer_of(family, monkeypatch, **{"hidden_act": "gelu"} if cause == "activation" else {})
    hidden, cache = torch.randn(*KEEP.shape, 32), new_cache()
    if cause == "float64":
        layer, hidden = layer.double(), hidden.double()
    want = alone(layer, hidden)
    if cause == "recording":
        keeps_states = hasattr(cache, "get_recurrent_states_to_keep")  # then the rule runs on pieces of the input
        cache.layers[0].activate_past_recording(*[2] if keeps_states else [])
    patch()
    assert worst(together(layer.requires_grad_(cause == "gradients"), hidden, cache), want) < 1e-4
    assert set(calls) <= {"unfused prefill", "unfused decode"}


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_masked_batch_has_the_gradients_of_its_rows_alone(family, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch).requires_grad_(), torch.randn(*KEEP.shape, 32)
    want = torch.autograd.grad(alone(layer, hidden)[0].square().sum(), layer.parameters())
    patch()
    for cache in (None, new_cache()):
        assert worst(torch.autograd.grad(layer(hidden, cache, KEEP).square().sum(), layer.parameters()), want) < 1e-3


@pytest.mark.parametrize("length", [1, 7])
def test_a_call_with_every_token_masked_changes_no_bit(length, monkeypatch, calls):
    layer, cache = layer_of("qwen3_5", monkeypatch), new_cache()
    patch()
    layer(torch.randn(2, 9, 32), cache)
    before = [tensor.clone() for tensor in kept_by(cache)]
    layer(torch.full((2, length, 32), torch.nan), cache, torch.zeros(2, length, dtype=torch.long))
    assert all(map(torch.equal, kept_by(cache), before))


@pytest.mark.slow
def test_masked_calls_compile_whole(monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(*KEEP.shape, 32)
    want, cache = alone(layer, hidden), new_cache()
    patch()
    layer(hidden, cache)
    cache.reset()
    torch.compiler.reset()
    assert worst(together(torch.compile(layer, fullgraph=True, backend="aot_eager"), hidden, cache), want) < 1e-4
    assert calls == {"prefill": 4, "decode": 3}


@torch.no_grad()
def masked_logits(model, tokens):
    cache, logits, end = None, [], 0
    positions = (KEEP.cumsum(1) - 1).clamp(min=0)
    for piece, position in zip(tokens.split(LENGTHS, 1), positions.split(LENGTHS, 1), strict=True):
        end += piece.size(1)
        mask = KEEP[:, :end].long()
        result = model(piece, attention_mask=mask, position_ids=position, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        logits.append(result.logits)
    return torch.cat(logits, 1)[KEEP]


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_a_padded_batch_continues_as_its_rows_do_alone(family, monkeypatch, calls):
    model, tokens = small_model(family, monkeypatch), torch.randint(1, VOCABULARY, KEEP.shape)
    want = torch.cat([model(row[keep][None]).logits[0] for row, keep in zip(tokens, KEEP, strict=True)])
    patch()
    assert error(masked_logits(model, tokens), want) < 3e-4
    assert calls == {"prefill": 6, "decode": 6}
    unpatch()
    assert error(masked_logits(model, tokens), want) > 1e-2


def test_the_layers_of_a_model_share_the_work_on_its_mask(monkeypatch, calls):
    model, packings = small_model("qwen3_5", monkeypatch), []

    def counted(mask):
        packings.append(mask)
        return padding.packing(mask)

    monkeypatch.setattr("flashdelta.adapters.transformers.forward.packing", counted)
    patch()
    masked_logits(model, torch.randint(1, VOCABULARY, KEEP.shape))
    assert len(packings) == 3 and calls["prefill"] == 6


def test_a_mask_that_the_caller_changes_in_place_is_read_again(monkeypatch, calls):
    layer, hidden, mask = layer_of("qwen3_5", monkeypatch), torch.randn(*KEEP.shape, 32), ~KEEP
    want = alone(layer, hidden)[0]
    patch()
    layer(hidden, None, mask)
    assert error(layer(hidden, None, mask.logical_not_())[KEEP], want) < 1e-4
