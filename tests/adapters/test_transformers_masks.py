"""Masked tokens, wherever they lie, leave the state and the convolution's window as they were."""

import functools
import itertools

import pytest
import torch

pytest.importorskip("transformers")

import transformers
from small_models import MODELS, VOCABULARY, count_calls, error, layer_of, new_cache, small_model

from flashdelta.adapters.transformers import families, forward, packing, patch, skipping, unpatch

calls = pytest.fixture(count_calls, name="calls")
# One word a call. Pads on the right, on the left and inside; runs shorter than the window; calls with no token at all.
ROWS = [
    "11111111111111111111000000 1 111 1 00110 1",
    "00000000111111111111111111 0 001 1 11111 1",
    "11001011110000011111111010 1 000 0 10001 1",
    "00000000000000000000000000 0 010 1 01000 1",
    "11111111111111111111111111 1 111 1 11111 1",
]
original = None  # where a library keeps the forward that it wraps
LENGTHS = [len(word) for word in ROWS[0].split()]
KEEP = torch.tensor([[mark == "1" for mark in row.replace(" ", "")] for row in ROWS])


@pytest.fixture(params=["read", "unread"])
def reading(request, monkeypatch):
    """A mask on the host is read, and one on a GPU is not."""
    if request.param == "unread":
        monkeypatch.setattr(forward, "is_readable", lambda mask: False)
    return request.param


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
def test_a_masked_row_gives_what_it_does_alone(family, reading, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch), torch.randn(*KEEP.shape, 32)
    want = alone(layer, hidden)
    patch()
    for dtype in (torch.long, torch.bool, torch.float32):
        assert worst(together(layer, hidden, new_cache(), dtype), want) < 1e-4
    assert error(layer(hidden, None, KEEP)[KEEP], want[0]) < 1e-4
    assert calls == {"unfused prefill" if reading == "read" else "prefill": 10, "decode": 9}


def add_bias(layer):
    layer.conv1d.bias = torch.nn.Parameter(torch.randn(layer.conv_dim), requires_grad=False)


def hook_gate(layer):
    layer.forget_gate.register_forward_hook(lambda module, inputs, decay: decay - 0.1)


def hook_norm(layer):
    layer.o_norm.register_forward_hook(lambda module, inputs, out: 2 * out)


@pytest.mark.parametrize("change", [add_bias, hook_gate, hook_norm])
@pytest.mark.parametrize("width", [2, 4])
def test_a_changed_layer_skips_masked_tokens(width, change, reading, monkeypatch, calls):
    layer, hidden = layer_of("kimi_linear", monkeypatch, linear_conv_kernel_dim=width), torch.randn(*KEEP.shape, 32)
    change(layer)
    want = alone(layer, hidden)[:2]
    patch()
    assert worst(together(layer, hidden, new_cache())[:2], want) < 1e-4
    assert calls.total() == len(LENGTHS)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bf16_layer_on_the_host_skips_masked_tokens(autocast, reading, monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch).bfloat16(), torch.randn(*KEEP.shape, 32).bfloat16()
    want = alone(layer.float(), hidden.float())
    patch()
    dtype = torch.float32 if autocast else torch.bfloat16
    with torch.autocast("cpu", enabled=autocast):
        got = together(layer.to(dtype), hidden.to(dtype), new_cache())
    assert got[0].dtype == torch.bfloat16 and worst(got, want) < 3e-2


@pytest.mark.parametrize("length", [1, 7])
def test_a_first_call_takes_a_mask_of_one_row_for_all(length, reading, monkeypatch, calls):
    layer, hidden, mask = layer_of("qwen3_5", monkeypatch), torch.randn(3, length + 2, 32), torch.ones(1, length)
    mask[0, length // 2] = 0
    keep = torch.cat((mask[0], torch.ones(2))).bool()
    want, cache = layer(hidden[:, keep])[:, -2:], new_cache()
    patch()
    layer(hidden[:, :length], cache, mask)
    assert error(layer(hidden[:, length:], cache), want) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
@pytest.mark.sampled
def test_each_back_end_skips_masked_tokens(family, backend, monkeypatch, calls):
    if backend.is_cuda:
        pytest.skip("these heads are too small for it; the bf16 test below runs it")
    heads = dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 1)
    layer, hidden = layer_of(family, monkeypatch, **heads), torch.randn(*KEEP.shape, 32)
    want = alone(layer, hidden)
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    monkeypatch.setattr(forward, "is_readable", lambda mask: False)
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
def test_a_call_with_every_token_masked_changes_no_bit(length, reading, monkeypatch, calls):
    layer, cache = layer_of("qwen3_5", monkeypatch), new_cache()
    patch()
    layer(torch.randn(2, 9, 32), cache)
    before = [tensor.clone() for tensor in kept_by(cache)]
    out = layer(torch.full((2, length, 32), torch.nan), cache, torch.zeros(2, length, dtype=torch.long))
    assert not out.any() and all(map(torch.equal, kept_by(cache), before))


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
def test_a_padded_batch_continues_as_its_rows_do_alone(family, reading, monkeypatch, calls):
    model, tokens = small_model(family, monkeypatch), torch.randint(1, VOCABULARY, KEEP.shape)
    want = torch.cat([model(row[keep][None]).logits[0] for row, keep in zip(tokens, KEEP, strict=True)])
    patch()
    assert error(masked_logits(model, tokens), want) < 3e-4
    assert calls == {"unfused prefill" if reading == "read" else "prefill": 6, "decode": 6}
    unpatch()
    assert error(masked_logits(model, tokens), want) > 1e-2


def test_the_layers_of_a_model_share_the_work_on_its_mask(reading, monkeypatch, calls):
    model, orders = small_model("qwen3_5", monkeypatch), []
    module, name = (skipping, "_trail_order") if reading == "read" else (packing, "_packing")
    order = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: orders.append(1) or order(*arguments))
    patch()
    masked_logits(model, torch.randint(1, VOCABULARY, KEEP.shape))
    assert len(orders) == 3 and calls["prefill"] + calls["unfused prefill"] == 6


@pytest.mark.parametrize("family", MODELS)
def test_generate_skips_a_masked_chunk_of_one_token_with_a_static_cache(family, monkeypatch, calls):
    model, tokens = small_model(family, monkeypatch), torch.randint(1, VOCABULARY, (2, 5))
    mask = torch.tensor([[1, 1, 0, 0, 1], [1, 1, 1, 1, 1]])
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    want = torch.stack(model.generate(tokens[:1, mask[0].bool()], **options).logits)
    patch()
    got = model.generate(tokens, attention_mask=mask, cache_implementation="static", prefill_chunk_size=1, **options)
    assert error(torch.stack(got.logits)[:, :1], want) < 3e-4


def test_generate_makes_the_stock_masks_for_a_family_that_is_not_patched(calls):
    patch()
    mask, embeddings = torch.tensor([[1, 0], [1, 1]]), torch.empty(2, 1, 0)
    for kind, is_patched in ((transformers.Qwen3_5TextConfig, True), (transformers.LlamaConfig, False)):
        config = kind(num_hidden_layers=1)
        config.layer_types = ["linear_attention"]
        masks = transformers.generation.utils.create_masks_for_generate(config, embeddings, mask, None)
        assert (masks["linear_attention"] is not None) == is_patched


@pytest.mark.parametrize("removed", range(8))
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_cropped_cache_is_that_of_the_shorter_input(family, removed, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch), torch.randn(len(ROWS), 15, 32)
    keep, cache, shorter = torch.cat((KEEP[:, 22:36], torch.ones_like(KEEP[:, :1])), 1), new_cache(), new_cache()
    keep[:, 9:11] = True  # a call without a mask, among those with one
    keeps_states = hasattr(cache, "get_recurrent_states_to_keep")  # older releases crop only the window
    cache.layers[0].activate_past_recording(*[8] if keeps_states else [])
    patch()
    for start, end in itertools.pairwise((0, 9, 11, 14, 15)):
        layer(hidden[:, start:end], cache, keep[:, start:end])
    cache.crop(-removed)
    layer(hidden[:, : 15 - removed], shorter, keep[:, : 15 - removed])
    compared = slice(None) if keeps_states else slice(1, None)
    assert worst(kept_by(cache)[compared], kept_by(shorter)[compared]) < 1e-4


def test_a_cache_that_is_reset_forgets_which_tokens_were_masked(monkeypatch, calls):
    layer, hidden, cache, shorter = layer_of("qwen3_5", monkeypatch), torch.randn(2, 9, 32), new_cache(), new_cache()
    cache.layers[0].activate_past_recording(*[4] if hasattr(cache, "get_recurrent_states_to_keep") else [])
    patch()
    layer(hidden, cache, (torch.arange(9) < 6).expand(2, 9))
    cache.reset()
    layer(hidden, cache)
    cache.crop(-2)
    layer(hidden[:, :7], shorter)
    assert error(kept_by(cache)[1], kept_by(shorter)[1]) < 1e-4


@pytest.mark.slow
def test_a_compiled_layer_leaves_a_cache_that_can_be_cropped(monkeypatch, calls):
    layer, hidden, cache, shorter = layer_of("qwen3_5", monkeypatch), torch.randn(2, 9, 32), new_cache(), new_cache()
    cache.layers[0].activate_past_recording(*[4] if hasattr(cache, "get_recurrent_states_to_keep") else [])
    keep = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 1, 0], [1] * 9])
    patch()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for piece in (slice(7), slice(7, 9)):
        compiled(hidden[:, piece], cache, keep[:, piece])
    cache.crop(-3)
    layer(hidden[:, :6], shorter)
    assert error(kept_by(cache)[1], kept_by(shorter)[1]) < 1e-4


def test_a_forward_that_another_library_wrote_gets_the_stock_mask(monkeypatch, calls):
    model, masks = small_model("qwen3_5", monkeypatch), []

    def own_forward(layer, hidden_states, attention_mask, **options):
        masks.append(attention_mask)
        return hidden_states

    monkeypatch.setattr(type(model.model.layers[0].linear_attn), "forward", own_forward)
    patch()
    model(torch.ones(2, 1, dtype=torch.long), attention_mask=torch.tensor([[0], [1]]), use_cache=False)
    assert masks == [None, None]


def wrapped_in_a_closure(kind, monkeypatch):
    stock = kind.forward
    return lambda layer, hidden, cache=None, mask=None: 2 * stock(layer, hidden, cache, mask)


def wrapped_twice(kind, monkeypatch):
    inner = wrapped_in_a_closure(kind, monkeypatch)
    return functools.wraps(kind.forward)(lambda *arguments: inner(*arguments))


def wrapped_by_a_global(kind, monkeypatch):
    monkeypatch.setitem(globals(), "original", kind.forward)
    return lambda *arguments: 2 * original(*arguments)


def wrapped_by_an_attribute(kind, monkeypatch):
    monkeypatch.setattr(kind, "original", kind.forward, raising=False)
    return lambda layer, *arguments: 2 * layer.original(*arguments)


@pytest.mark.parametrize("wrap", [wrapped_in_a_closure, wrapped_twice, wrapped_by_a_global, wrapped_by_an_attribute])
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_forward_that_another_library_wrapped_skips_masked_tokens(family, wrap, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch), torch.randn(*KEEP.shape, 32)
    monkeypatch.setattr(type(layer), "forward", wrap(type(layer), monkeypatch))
    want, stock = alone(layer, hidden), layer(hidden, None, KEEP)
    patch()
    patch()
    assert worst(together(layer, hidden, new_cache()), want) < 1e-4
    assert calls == {"unfused prefill": 3, "unfused decode": 3}
    unpatch()
    assert torch.equal(layer(hidden, None, KEEP), stock)


def test_a_mask_that_the_caller_changes_in_place_is_read_again(monkeypatch, calls):
    layer, hidden, mask = layer_of("qwen3_5", monkeypatch), torch.randn(*KEEP.shape, 32), ~KEEP
    want = alone(layer, hidden)[0]
    patch()
    layer(hidden, None, mask)
    assert error(layer(hidden, None, mask.logical_not_())[KEEP], want) < 1e-4
