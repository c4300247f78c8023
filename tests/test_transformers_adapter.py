"""Patched transformers models give the stock code's results, through our kernels."""

import importlib
from collections import Counter
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from small_models import KERNELS, VOCABULARY, small_model  # noqa: E402

import flashdelta as fd  # noqa: E402
from flashdelta.adapters.transformers import patch, unpatch  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FAMILIES = ["qwen3_5", "qwen3_next", "olmo_hybrid", "kimi_linear"]
DELTA_LAYERS = 2


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls that reach flashdelta, by phase, and unpatches afterwards."""
    counts, plan = Counter(), fd.api.plan

    def counting(x, options, *rest):
        counts[options.phase] += 1
        return plan(x, options, *rest)

    monkeypatch.setattr(fd.api, "plan", counting)
    yield counts
    unpatch()


def random_tokens(length):
    return torch.randint(1, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)


@torch.no_grad()
def logits_in_pieces(model, tokens, lengths):
    cache, logits = None, []
    for piece in tokens.split(lengths, dim=1):
        result = model(piece, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        logits.append(result.logits.float())
    return logits


def greedy(model, tokens):
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=8, do_sample=False)


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_decode_and_continuation_match_the_stock_code(family, monkeypatch, calls):
    model, lengths = small_model(family, monkeypatch).to(DEVICE), [70, 1, 1, 9, 1]
    tokens = random_tokens(sum(lengths))
    stock_logits, stock_tokens = logits_in_pieces(model, tokens, lengths), greedy(model, tokens[:, :70])
    assert not calls

    patch()
    for got, want in zip(logits_in_pieces(model, tokens, lengths), stock_logits, strict=True):
        assert error(got, want) < 3e-4
    assert calls == {"prefill": 2 * DELTA_LAYERS, "decode": 3 * DELTA_LAYERS}
    assert torch.equal(greedy(model, tokens[:, :70]), stock_tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_a_bf16_model_generates_through_the_gpu_kernels(family, monkeypatch, calls):
    model, prompt = small_model(family, monkeypatch, head_size=128).to(DEVICE, torch.bfloat16), random_tokens(200)
    patch()
    tokens = greedy(model, prompt)
    assert calls == {"prefill": DELTA_LAYERS, "decode": 7 * DELTA_LAYERS}
    assert all(fd.select_backend(phase, device=DEVICE).backend != "torch" for phase in calls)

    # bf16 logits can tie, so both arms are fed the same tokens and judged by their distance from fp32.
    lengths = [200] + [1] * 8
    ours = torch.cat(logits_in_pieces(model, tokens, lengths), dim=1)
    unpatch()
    stock = torch.cat(logits_in_pieces(model, tokens, lengths), dim=1)
    exact = torch.cat(logits_in_pieces(model.float(), tokens, lengths), dim=1)
    for part in (slice(0, 200), slice(200, None)):
        assert error(ours[:, part], exact[:, part]) < 2 * error(stock[:, part], exact[:, part])


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_calls_that_need_gradients_go_to_the_stock_code(family, monkeypatch, calls):
    model, tokens = small_model(family, monkeypatch), random_tokens(12).cpu()

    def gradient():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, model.get_input_embeddings().weight)[0]

    stock = gradient()
    patch()
    torch.testing.assert_close(gradient(), stock)
    assert not calls


def test_packed_sequences_do_not_share_a_state(calls):
    patch()
    kernel = transformers.models.qwen3_5.modeling_qwen3_5.torch_chunk_gated_delta_rule
    (q, k, v), (g, beta), offsets = torch.randn(3, 1, 12, 2, 8), torch.rand(2, 1, 12, 2), torch.tensor([0, 5, 12])
    out, state = kernel(q, k, v, g=-g, beta=beta, use_qk_l2norm_in_kernel=True, cu_seqlens=offsets, use_cache=False)
    assert state is None
    assert error(out, fd.reference(q, k, v, -g, beta, cu_seqlens=offsets)[0]) < 1e-5


def test_patch_reaches_every_installed_family_and_unpatch_restores_it(calls):
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    paths = [path for path in sources if any(f"def {name}(".encode() in path.read_bytes() for name in KERNELS[::2])]
    modules = [importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}") for path in paths]

    def kernels():
        return [getattr(module, name) for module in modules for name in KERNELS if hasattr(module, name)]

    stock = kernels()
    assert sorted(patch()) == sorted(path.parent.name for path in paths)
    patched = kernels()
    assert not set(patched) & set(stock)
    patch()
    assert kernels() == patched
    unpatch()
    unpatch()
    assert kernels() == stock


def test_a_family_with_unknown_kernels_is_left_alone(monkeypatch, calls):
    module = importlib.import_module("transformers.models.qwen3_next.modeling_qwen3_next")
    stock = module.torch_chunk_gated_delta_rule
    monkeypatch.delattr(module, "torch_recurrent_gated_delta_rule")
    with pytest.warns(UserWarning, match="qwen3_next unpatched"):
        assert "qwen3_next" not in patch()
    assert module.torch_chunk_gated_delta_rule is stock
