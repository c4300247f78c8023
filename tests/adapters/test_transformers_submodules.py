"""A submodule that is wrapped, replaced or hooked does under the patch what it does in the stock code."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import parametrize

pytest.importorskip("transformers")

from small_models import count_calls, error, layer_of, new_cache, outputs_in_pieces, small_model

from flashdelta.adapters.transformers import families, patch, unpatch

calls = pytest.fixture(count_calls, name="calls")


def bend(tensor):
    """Keeps the sign, so that a log decay stays one."""
    return tensor * (1.5 + tensor.sin())


class Wrapper(nn.Module):
    """Shows its base's weights and no other attribute, as peft's adapters do."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)
    kernel_size = property(lambda self: self.base.kernel_size)

    def forward(self, *inputs):
        return bend(self.base(*inputs))


class Bent(nn.Module):
    def forward(self, weight):
        return bend(weight)


def wrap(layer, name, request):
    setattr(layer, name, Wrapper(getattr(layer, name)))


def subclass(layer, name, request):
    base = type(module := getattr(layer, name))
    module.__class__ = type("Changed", (base,), {"forward": lambda *inputs: bend(base.forward(*inputs))})


def override_on_the_instance(layer, name, request):
    forward = (module := getattr(layer, name)).forward
    module.forward = lambda *inputs: bend(forward(*inputs))


def override_on_the_class(layer, name, request):
    forward = (kind := type(getattr(layer, name))).forward
    kind.forward = functools.wraps(forward)(lambda *inputs: bend(forward(*inputs)))
    request.addfinalizer(lambda: setattr(kind, "forward", forward))


def hook(layer, name, request):
    getattr(layer, name).register_forward_hook(lambda module, inputs, out: bend(out))


def pre_hook(layer, name, request):
    getattr(layer, name).register_forward_pre_hook(lambda module, inputs: tuple(map(bend, inputs)))


def global_hook(layer, name, request):
    target = getattr(layer, name)
    handle = registry.register_module_forward_hook(lambda module, inputs, out: bend(out) if module is target else None)
    request.addfinalizer(handle.remove)


def global_pre_hook(layer, name, request):
    target = getattr(layer, name)
    handle = registry.register_module_forward_pre_hook(
        lambda module, inputs: tuple(map(bend, inputs)) if module is target else None
    )
    request.addfinalizer(handle.remove)


def parametrization(layer, name, request):
    module = getattr(layer, name)
    parametrize.register_parametrization(module, "dt_bias" if name == "forget_gate" else "weight", Bent())


CHANGES = [
    wrap,
    subclass,
    override_on_the_instance,
    override_on_the_class,
    hook,
    pre_hook,
    global_hook,
    global_pre_hook,
    parametrization,
]


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("family", families.FAMILIES)
@torch.no_grad()
def test_a_changed_submodule_does_what_it_does_in_the_stock_code(family, change, monkeypatch, request, calls):
    layer, hidden, norm = layer_of(family, monkeypatch), torch.randn(2, 6, 32), families.FAMILIES[family].norm

    def run():
        return outputs_in_pieces(layer, hidden, new_cache(), (5, 1))

    for name in ("forget_gate", norm, "conv1d"):
        if not hasattr(layer, name):
            continue
        patch()
        before = run()
        change(layer, name, request)
        calls.clear()
        changed_after_the_patch = run()
        kind = "normless " if name != "forget_gate" or change in (global_hook, global_pre_hook) else ""
        kind = "unfused " if name == "conv1d" and change is wrap else kind
        assert calls == {kind + "prefill": 1, kind + "decode": 1}

        unpatch()
        stock = run()
        # transformers reads the convolution's weight, and never calls the module.
        assert (error(before, stock) > 1e-3) == (name != "conv1d" or change is parametrization)
        assert error(changed_after_the_patch, stock) < 1e-4
    patch()
    assert error(run(), stock) < 1e-4


@pytest.mark.parametrize("family", families.FAMILIES)
@torch.no_grad()
def test_hooks_see_what_they_see_in_the_stock_code(family, monkeypatch, calls):
    layer, hidden, mask = layer_of(family, monkeypatch), torch.randn(2, 9, 32), torch.ones(2, 9, dtype=torch.long)
    mask[0, :4] = 0

    def observe():
        seen = {name: [] for name, _ in layer.named_modules()}
        handles = [
            module.register_forward_hook(lambda _, inputs, out, log=seen[name]: log.append((inputs[0], out)))
            for name, module in layer.named_modules()
        ]
        layer(hidden, new_cache(), mask)
        for handle in handles:
            handle.remove()
        return seen

    stock = observe()
    patch()
    torch.testing.assert_close(observe(), stock, atol=1e-4, rtol=1e-4)
    calls.clear()
    layer(hidden)
    assert calls == {"prefill": 1}  # fused again, now that the hooks are gone


def test_a_hook_can_bring_gradients_into_a_frozen_layer(monkeypatch, calls):
    layer, hidden, steering = layer_of("qwen3_5", monkeypatch), torch.randn(2, 5, 32), torch.randn(4).requires_grad_()
    layer.in_proj_b.register_forward_hook(lambda module, inputs, out: out + steering)
    stock = torch.autograd.grad(layer(hidden).sum(), steering)
    patch()
    torch.testing.assert_close(torch.autograd.grad(layer(hidden).sum(), steering), stock)


def test_another_library_keeps_the_forward_that_it_gave_the_layer(monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(2, 5, 32)
    forward = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", functools.wraps(forward)(lambda *inputs: bend(forward(*inputs))))
    stock = layer(hidden)
    patch()
    assert error(layer(hidden), stock) < 1e-4
    assert calls == {"unfused prefill": 1}


def test_a_forward_that_a_hook_kept_before_the_patch_is_taken_over(monkeypatch, calls):
    layer, hidden = layer_of("qwen3_5", monkeypatch), torch.randn(2, 5, 32)
    layer.kept = layer.forward
    layer.forward = lambda *inputs: bend(layer.kept(*inputs))
    stock = layer(hidden)
    patch()
    assert error(layer(hidden), stock) < 1e-4
    unpatch()
    assert torch.equal(layer(hidden), stock)
    assert calls == {"prefill": 1}


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_step_calls_a_hooked_norm(monkeypatch, request, calls):
    layer, hidden, cache = layer_of("qwen3_5", monkeypatch), torch.randn(2, 6, 32), new_cache()
    hook(layer, "norm", request)
    stock = layer(hidden)
    patch()
    layer(hidden[:, :5], cache)
    assert error(torch.compile(layer, fullgraph=True, backend="aot_eager")(hidden[:, 5:], cache), stock[:, 5:]) < 1e-4
    assert calls == {"normless prefill": 1, "normless decode": 1}


def generated_logits(model, **options):
    options |= {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(input_ids=torch.arange(1, 19).view(2, 9), **options).logits)


@pytest.mark.parametrize("method", ["layer norm tuning", "LoRA"])
@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_peft_adapters_give_the_stock_logits(family, method, monkeypatch, calls):
    peft = pytest.importorskip("peft")
    model, norm = small_model(family, monkeypatch), families.FAMILIES[family].norm
    if method == "LoRA":
        # peft wants a rank that is a multiple of the convolution's groups.
        rank = next(module.groups for module in model.modules() if isinstance(module, nn.Conv1d))
        config = peft.LoraConfig(target_modules=["conv1d", "in_proj_qkv", "f_b_proj"], rank_pattern={"conv1d": rank})
    else:
        config = peft.LNTuningConfig(target_modules=rf".*_attn\.{norm}")
    model = peft.get_peft_model(model, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.3)
    use_cache = method != "LoRA"  # with a cache, newer releases raise on a wrapped convolution
    stock = generated_logits(model, use_cache=use_cache)
    patch()
    assert error(generated_logits(model, use_cache=use_cache), stock) < 3e-4
    assert calls.total() == 6


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_an_offloaded_model_gives_the_stock_logits(family, monkeypatch, calls):
    accelerate = pytest.importorskip("accelerate")
    model = small_model(family, monkeypatch)
    stock = generated_logits(model)
    early = accelerate.cpu_offload(copy.deepcopy(model), "cpu")
    patch()
    for offloaded in (early, accelerate.cpu_offload(model, "cpu")):
        assert error(generated_logits(offloaded), stock) < 3e-4
        assert all(parameter.is_meta for parameter in offloaded.parameters())
    assert calls == {"normless prefill": 4, "normless decode": 8}
