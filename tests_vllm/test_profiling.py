"""The profiling pass, as the GPU back ends would see it. Their programs are built for a card, and not run."""

import pytest
import torch
from engine import Engine, Row
from models import BLOCK, HIDDEN, MAX_ROWS, PREFIX, Model
from vllm.forward_context import set_forward_context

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
        sized = (staged_views(x, problem)[0].of(each) for x, problem in rehearsed for each in every_size(problem))
        return {kernel_of(step) for views in sized for step in backend.program(views, card).steps}

    return kernels


def needs(calls, backend, card):
    """Their kernels, and the most scratch memory of any."""
    programs = [backend.program(views, card) for views in calls]
    return {kernel_of(step) for p in programs for step in p.steps}, max(p.scratch_bytes for p in programs)


def dummy_run(model, layer, config, tokens, metadata=None):
    with set_forward_context(metadata, config):
        return model.forward(layer, torch.randn(tokens, HIDDEN).to(model.dtype))


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear", "kimi_k3"])
def test_serving_needs_no_kernel_or_scratch_memory_that_profiling_did_not(family, calls, warmed):
    model = Model(family, dtype=torch.bfloat16, num_spec=2, prefix_cache=True)
    with model.built() as (layer, config):
        assert not dummy_run(model, layer, config, PROFILED_TOKENS).any()
        profiled = calls.copy()
        calls.clear()

        engine = Engine(model, layer, config)
        requests = [engine.arrive(prompt) for prompt in (12 * BLOCK + 1, *range(1, MAX_ROWS))]
        engine.step(*(Row(request, request.prompt) for request in requests))
        for some in (requests[:1], requests):
            engine.step(*(Row(request, 1) for request in some))
            engine.step(*(Row(request, 3, keep=1) for request in some))
        engine.step(Row(requests[0], 1), Row(requests[1], 2, keep=1), Row(engine.arrive(7), 7))

    for name, card in (("sm90", CARD), ("triton", CARD), ("triton", SMALL_CARD)):
        backend = BACKENDS[name]
        (kernels, scratch), (_, reserved) = needs(calls, backend, card), needs(profiled, backend, card)
        assert kernels <= warmed(backend, card)
        assert scratch <= reserved


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_later_dummy_runs_only_output_zeros(family, backend, calls, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend)
    model = Model(family, num_spec=3)
    with model.built() as (layer, config):
        assert not dummy_run(model, layer, config, 5).any()
        assert {views.problem.options.phase for views in calls} == {"prefill", "decode", "verify"}
        calls.clear()
        assert not dummy_run(model, layer, config, 5).any()
        assert not dummy_run(model, layer, config, 1, {f"{PREFIX}.other": object()}).any()
        assert not calls
