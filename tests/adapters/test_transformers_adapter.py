"""Patched transformers models give the stock code's results, through our kernels."""

import importlib
import json
import logging
import runpy
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

from small_models import (  # noqa: E402
    KERNELS,
    MODELS,
    VOCABULARY,
    count_calls,
    error,
    layer_of,
    new_cache,
    outputs_in_pieces,
    small_model,
)
from transformers.cache_utils import Cache, LinearAttentionLayer  # noqa: E402

import flashdelta as fd  # noqa: E402
from flashdelta.adapters.transformers import families, patch, unpatch  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DELTA_LAYERS = 2
calls = pytest.fixture(count_calls, name="calls")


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


def greedy(model, tokens, **options):
    return model.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=8, do_sample=False, **options)


@pytest.mark.parametrize("family", MODELS)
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


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_family_shares_its_cache_with_the_stock_code(family, monkeypatch, calls):
    layer, hidden, ours, theirs = layer_of(family, monkeypatch), torch.randn(3, 2, 24, 32), new_cache(), new_cache()
    want = [outputs_in_pieces(layer, hidden[0], theirs)]
    patch()
    got = [outputs_in_pieces(layer, hidden[0], ours), outputs_in_pieces(layer, hidden[1], theirs), layer(hidden[2])]
    assert calls == {"prefill": 5, "decode": 4}
    unpatch()
    want += [outputs_in_pieces(layer, hidden[1], ours), layer(hidden[2])]
    assert max(map(error, got, want)) < 1e-4
    if hasattr(LinearAttentionLayer, "get_seq_length"):
        assert ours.layers[0].get_seq_length() == theirs.layers[0].get_seq_length() == 48


def test_the_cache_is_updated_in_place(monkeypatch, calls):
    layer, hidden, cache = layer_of("qwen3_5", monkeypatch), torch.randn(2, 24, 32), new_cache()
    patch()
    first = outputs_in_pieces(layer, hidden, cache)
    states, windows = cache.layers[0].recurrent_states[0], cache.layers[0].conv_states[0]
    assert states.shape == (2, 4, 8, 16) and states.dtype == torch.float32
    cache.reset()
    assert torch.equal(outputs_in_pieces(layer, hidden, cache), first)
    assert cache.layers[0].recurrent_states[0] is states and cache.layers[0].conv_states[0] is windows
    with pytest.raises(ValueError, match="past_key_values holds 2 sequences"):
        layer(hidden[:1], cache)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_cache_can_be_viewed_and_stored_as_the_stock_one_can(family, monkeypatch, calls):
    layer, hidden, ours, theirs = layer_of(family, monkeypatch), torch.randn(2, 2, 24, 32), new_cache(), new_cache()
    outputs_in_pieces(layer, hidden[0], theirs)
    want = theirs.layers[0].recurrent_states[0].clone(), layer(hidden[1], theirs)
    patch()
    outputs_in_pieces(layer, hidden[0], ours)
    tensors = {name: getattr(ours.layers[0], name)[0] for name in ("conv_states", "recurrent_states")}
    for name, tensor in tensors.items():
        stock = getattr(theirs.layers[0], name)[0]
        assert (tensor.shape, tensor.stride(), tensor.dtype) == (stock.shape, stock.stride(), stock.dtype)
    assert error(tensors["recurrent_states"].view(-1), want[0].view(-1)) < 1e-4

    loaded, resumed = safetensors.load(safetensors.save(tensors)), new_cache()
    resumed.update_conv_state(loaded["conv_states"], 0)
    resumed.update_recurrent_state(loaded["recurrent_states"], 0)
    assert error(layer(hidden[1], resumed), want[1]) < 1e-4


def test_a_cache_that_says_it_has_no_state_starts_afresh(monkeypatch, calls):
    layer, hidden, cache = layer_of("qwen3_5", monkeypatch), torch.randn(2, 9, 32), new_cache()
    stock = layer(hidden, cache)
    patch()
    cache.layers[0].has_previous_state[0] = False
    assert error(layer(hidden, cache), stock) < 1e-4


def test_a_cache_with_its_own_way_to_store_states_keeps_it(monkeypatch, calls):
    class Coarse(LinearAttentionLayer):
        def update_recurrent_state(self, states, *rest, **options):
            return super().update_recurrent_state(states.sign(), *rest, **options)

    layer, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(2, 24, 32)
    stock = outputs_in_pieces(layer, hidden, Cache(layers=[Coarse()]))
    patch()
    assert error(outputs_in_pieces(layer, hidden, Cache(layers=[Coarse()])), stock) < 1e-4
    assert calls == {"unfused prefill": 2, "unfused decode": 2}


def test_heads_too_large_for_the_kernels_go_to_the_stock_code(monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch, linear_value_head_dim=520), torch.randn(2, 5, 32)
    stock = layer(hidden)
    patch()
    assert torch.equal(layer(hidden), stock)


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_autocast_gives_the_stock_result(family, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch), torch.randn(2, 24, 32)
    with torch.autocast("cpu", torch.bfloat16):
        stock = outputs_in_pieces(layer, hidden, new_cache())
        patch()
        ours = outputs_in_pieces(layer, hidden, new_cache())
    assert ours.dtype == stock.dtype and error(ours.float(), stock.float()) < 3e-2


@pytest.mark.parametrize("family", MODELS)
def test_a_left_padded_row_generates_what_it_does_alone(family, monkeypatch, calls):
    model, tokens = small_model(family, monkeypatch), random_tokens(20).cpu()
    model.get_input_embeddings().weight.data[0].normal_()  # padding must not be harmless just because it is zeros
    tokens[0, :18] = 0
    options = {"output_logits": True, "return_dict_in_generate": True}
    alone = [torch.stack(greedy(model, row[row != 0][None], **options).logits) for row in tokens]
    patch()
    together = torch.stack(greedy(model, tokens, **options).logits)
    assert calls == {"unfused prefill": DELTA_LAYERS, "decode": 7 * DELTA_LAYERS}  # the host convolves a masked call
    assert error(together, torch.cat(alone, dim=1)) < 3e-4


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_other_ways_to_generate_give_the_stock_tokens(options, monkeypatch, calls):
    model, tokens = small_model("qwen3_5", monkeypatch), random_tokens(9).cpu()
    tokens[0, :3] = 0
    for user in ("masks", "forward"):  # as on a GPU, where each step gets a mask because it cannot be read
        monkeypatch.setattr(f"flashdelta.adapters.transformers.{user}.is_readable", lambda mask: False)
    stock = greedy(model, tokens, **options)
    patch()
    assert torch.equal(greedy(model, tokens, **options), stock)
    assert calls["prefill"] + calls["decode"] == 8 * DELTA_LAYERS


@pytest.mark.parametrize("settings", [{"hidden_act": "gelu"}, {"linear_conv_kernel_dim": 5}, {}], ids=str)
def test_what_cannot_be_fused_still_gets_the_delta_rule(settings, monkeypatch, calls):
    layer, hidden, caches = (
        layer_of("qwen3_5", monkeypatch, **settings),
        torch.randn(2, 24, 32),
        [new_cache(), new_cache()],
    )
    for cache in () if settings else caches:
        cache.layers[0].activate_past_recording()
    stock = outputs_in_pieces(layer, hidden, caches[0])
    patch()
    assert error(outputs_in_pieces(layer, hidden, caches[1]), stock) < 1e-4
    assert calls == {"unfused prefill": 2, "unfused decode": 2}


@pytest.mark.slow
def test_a_patched_step_compiles_whole(monkeypatch, calls):
    layer, hidden, cache = layer_of("qwen3_5", monkeypatch), torch.randn(2, 8, 32), new_cache()
    stock = layer(hidden)
    patch()
    layer(hidden[:, :6], cache)
    step = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert error(outputs_in_pieces(step, hidden[:, 6:], cache, 1), stock[:, 6:]) < 1e-4
    assert calls == {"prefill": 1, "decode": 2}


def test_a_forward_that_a_hook_kept_obeys_unpatch(monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(2, 5, 32)
    stock = layer(hidden)
    patch()
    kept = layer.forward
    unpatch()
    assert torch.equal(kept(hidden), stock)
    assert not calls


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_packed_sequences_share_neither_a_state_nor_a_window(family, monkeypatch, calls):
    layer, hidden = layer_of(family, monkeypatch), torch.randn(1, 24, 32)
    alone = outputs_in_pieces(layer, hidden, None, [5, 19])
    patch()
    for cache in (None, new_cache()):
        assert error(layer(hidden, cache, cu_seq_lens_q=torch.tensor([0, 5, 24])), alone) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
@pytest.mark.parametrize("settings", [{}, {"linear_conv_kernel_dim": 5}], ids=["fused", "unfused"])
def test_packed_sequences_skip_their_masked_tokens(family, settings, monkeypatch, calls):
    layer, hidden, offsets = layer_of(family, monkeypatch, **settings), torch.randn(1, 24, 32), torch.tensor([0, 5, 24])
    keep = ~torch.isin(torch.arange(24), torch.tensor([1, 4, 5, 9, 10, 23]))[None]
    alone = outputs_in_pieces(layer, hidden, None, [5, 19]), outputs_in_pieces(layer, hidden[keep][None], None, [3, 15])
    patch()
    assert error(layer(hidden, cu_seq_lens_q=offsets), alone[0]) < 1e-4
    assert error(layer(hidden, None, keep, cu_seq_lens_q=offsets)[keep], alone[1][0]) < 1e-4


def test_the_delta_rule_alone_restarts_at_each_packed_sequence(calls):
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
        layers = [getattr(module, families.FAMILIES[module.__name__.split(".")[2]].layer) for module in modules]
        functions = [getattr(module, name) for module in modules for name in KERNELS if hasattr(module, name)]
        return functions + [layer.forward for layer in layers]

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


@pytest.mark.parametrize("version", ["5.16.1", "6.0.0.dev0"])
def test_an_unknown_version_is_left_alone(version, monkeypatch, calls):
    layer = layer_of("qwen3_5", monkeypatch)
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.warns(UserWarning, match=f"transformers {version} unpatched"):
        assert patch() == []
    layer(torch.randn(2, 5, 32))
    assert not calls


def test_patch_says_once_what_it_took_over(caplog, calls):
    with caplog.at_level(logging.INFO, "flashdelta"):
        patch()
        patch()
    assert ["qwen3_5" in record.message for record in caplog.records if record.name == "flashdelta"] == [True]


def test_the_end_to_end_benchmark_reports_times_and_notices_wrong_logits(tmp_path, monkeypatch, calls):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "transformers_end_to_end.py"))
    script["GEOMETRY"].update(
        {name: 2 if "heads" in name else 32 for name in script["GEOMETRY"]}, initializer_range=0.1
    )
    sizes = ["--prompt-tokens=40", "--new-tokens=3", "--rounds=1", "--blocks=1"]
    arguments = [*sizes, "--device=cpu", "--without-fla", f"--json={tmp_path / 'report.json'}"]
    script["main"](arguments)
    arms = json.loads((tmp_path / "report.json").read_text())["arms"]
    assert list(arms) == ["stock", "flashdelta"] and calls.keys() == {"prefill", "decode"}
    assert all(
        arm["agrees"] and len(arm["first_token_ms"]) == len(arm["output_token_ms"]) == 2 for arm in arms.values()
    )

    def forgetful(call, *, state, **fixed):
        return fd.bind(call, state=None if call is fd.decode else state, **fixed)

    monkeypatch.setattr("flashdelta.adapters.transformers.forward.bind", forgetful)
    with pytest.raises(SystemExit, match="logits of flashdelta disagree"):
        script["main"](arguments)


@torch.no_grad()
def test_a_float64_model_goes_to_the_stock_code(monkeypatch, calls):
    model, tokens = small_model("qwen3_5", monkeypatch).double(), random_tokens(12).cpu()
    stock = model(tokens).logits
    patch()
    assert torch.equal(model(tokens).logits, stock)
    assert not calls
