"""The profiling pass, as the GPU back ends would see it. Their programs are built for a card, and not run."""

import importlib
from unittest import mock

import pytest
import stand_ins
import torch
from engine import Engine, ReplayEngine, Request, Row
from models import BLOCK, HIDDEN, MAX_ROWS, PREFIX, Model
from vllm.forward_context import set_forward_context
from vllm.model_executor.warmup import kimi_k3_triton_warmup, qwen_triton_warmup
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

import flashdelta as fd
from flashdelta.backends.gpu.runner import staged_views
from flashdelta.backends.gpu.sizes import every_size
from flashdelta.backends.gpu.views import describe
from flashdelta.backends.triton.launch import Launch
from flashdelta.runtime import execute, plans, warmup
from flashdelta.runtime.dispatch import BACKENDS

SMALL_CARD = fd.Device(arch="sm_90", multiprocessors=1)  # which a few rows fill
CARD = fd.Device(arch="sm_90")
PROFILED_TOKENS = 12 * BLOCK + 40


def kernel_of(step):
    """All that it is compiled for."""
    return step.binary_key if isinstance(step, Launch) else (step.source, step.macros)


@pytest.fixture
def calls(monkeypatch):
    """The views of each call."""
    seen, stock = [], execute.plan

    def plan(x, options, controls):
        problem = plans.describe(x, options, controls)
        x, *rest = stock(x, options, controls)
        if not plans.is_rehearsing():
            seen.append(describe(x, problem))
        return x, *rest

    monkeypatch.setattr(execute, "plan", plan)
    return seen


@pytest.fixture
def warmed(monkeypatch):
    """Says which kernels the warm-ups so far would have compiled, for any back end and card."""
    rehearsed, stock = [], warmup.choose
    monkeypatch.setattr(warmup, "choose", lambda *call: rehearsed.append(call[:2]) or stock(*call))

    def kernels(backend, card):
        sized = (staged_views(x, problem)[0].of(each) for x, problem in rehearsed for each in every_size(problem, card))
        return {kernel_of(step) for views in sized for step in backend.program(views, card).steps}

    return kernels


def needs(calls, backend, card):
    """Their kernels, and the most scratch memory of any."""
    programs = [backend.program(views, card) for views in calls]
    return {kernel_of(step) for p in programs for step in p.steps}, max(p.scratch_bytes for p in programs)


def dummy_run(model, layer, config, tokens, metadata=None):
    with set_forward_context(metadata, config):
        return model.forward(layer, torch.randn(tokens, HIDDEN).to(model.dtype))


@pytest.mark.parametrize(
    ("family", "num_spec", "ring"),
    [("qwen3_5", 2, 0), ("kimi_k3", 2, 0), *[("qwen3_5", 0, 4), ("qwen3_5", 2, 4)] * (stand_ins.RELEASE >= (0, 36))],
)
def test_serving_needs_no_kernel_or_scratch_memory_that_profiling_did_not(family, num_spec, ring, calls, warmed):
    model = Model(family, dtype=torch.bfloat16, num_spec=num_spec, ring=ring, prefix_cache=True, head_dim=64)
    with model.built() as (layer, config), stand_ins.interpreting_vllms_kernels():
        assert not dummy_run(model, layer, config, PROFILED_TOKENS).any()
        profiled = calls.copy()
        calls.clear()

        engine = (ReplayEngine if ring else Engine)(model, layer, config)
        requests = [engine.arrive(prompt) for prompt in (12 * BLOCK + 1, *range(1, MAX_ROWS))]
        engine.step(*(Row(request, request.prompt) for request in requests))
        for some in (requests[:1], requests):
            engine.step(*(Row(request, 1) for request in some))
        for some in (requests[1:2], requests[1:]) if num_spec else ():
            engine.step(*(Row(request, 3, keep=1) for request in some))
        second = Row(requests[1], 2, keep=1) if num_spec else Row(requests[1], 1)
        for prompt in (7, BLOCK + 1):  # without a checkpoint and with one
            engine.step(Row(requests[0], 1), second, Row(engine.arrive(prompt), prompt))

    for name, card in (("sm90", CARD), ("triton", CARD), ("triton", SMALL_CARD)):
        backend = BACKENDS[name]
        (kernels, scratch), (_, reserved) = needs(calls, backend, card), needs(profiled, backend, card)
        assert kernels <= warmed(backend, card)
        assert scratch <= reserved


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_later_dummy_runs_only_output_zeros(family, calls, log):
    model = Model(family, num_spec=3)
    with model.built() as (layer, config):
        assert not dummy_run(model, layer, config, 5).any()
        assert {views.problem.options.phase for views in calls} == {"prefill", "decode", "verify"}
        calls.clear()
        assert not dummy_run(model, layer, config, 5).any()
        assert not dummy_run(model, layer, config, 1, {f"{PREFIX}.other": object()}).any()
        assert not calls
    norm = "vLLM's" if family == "qwen3_next" else "fused"
    assert log()[-1][1].endswith(f"prompts on its torch back end, steps on torch, and the norm is {norm}")


@pytest.mark.parametrize("ring", [0, 4] if stand_ins.RELEASE >= (0, 36) else [0])
def test_a_dummy_run_may_share_a_slot_whose_cursors_are_stale(ring):
    """As vLLM's do when it times long contexts on a small cache."""
    model = Model("qwen3_5", num_spec=2, ring=ring)
    with model.built() as (layer, config):
        engine = Engine(model, layer, config)
        request = Request(torch.empty(9, HIDDEN), 9, [1, 2, 3])
        metadata = engine.metadata([Row(request, 3, keep=1)] * 2)
        assert dummy_run(model, layer, config, 6, {PREFIX: metadata}).shape == (6, HIDDEN)


@pytest.mark.parametrize(("family", "expected"), [("qwen3_5", []), ("qwen3_next", ["_warm_gated_rms_norm_kernel"])])
def test_vllm_warms_only_the_qwen_kernels_that_still_run(family, expected, monkeypatch):
    stock, ran = importlib.reload(qwen_triton_warmup), []  # as it was before any layer was taken over
    for name in dir(stock):
        if name.startswith("_warm_"):
            monkeypatch.setattr(stock, name, lambda *_, name=name: ran.append(name))
    model = Model(family, dtype=torch.bfloat16)
    with model.built() as (layer, config):
        Engine(model, layer, config)
        runner = mock.Mock(device=torch.device("cpu"), compilation_config=config.compilation_config, max_num_tokens=8)
        stock.qwen_triton_warmup(runner, config.model_config)
    assert ran == expected


def test_vllm_does_not_warm_kimis_verify(monkeypatch):
    monkeypatch.setattr(kimi_k3_triton_warmup, "_warm_recurrent_kda", verify := mock.Mock())
    monkeypatch.setattr(kimi_k3_triton_warmup, "_warm_attn_res", other := mock.Mock())
    with Model("kimi_k3", num_spec=2).built() as (_, config), stand_ins.named_cuda():
        kimi_k3_triton_warmup.kimi_k3_triton_warmup(mock.Mock(model_runner=config))
    assert other.called and not verify.called


@pytest.mark.parametrize(("conv_width", "is_stock"), [(4, False), (5, True)])
def test_a_layer_asks_for_its_kernels_warm_ups_only_if_it_stays_vllms(conv_width, is_stock):
    model = Model("glm", conv_width=conv_width)
    registry = JitWarmupRegistry(config := model.vllm_config())
    with registry.activate(), model.built(config):
        assert bool(len(registry)) == is_stock
