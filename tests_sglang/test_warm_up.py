"""The start-up, as the GPU back ends would see it. Their programs are built for a card, and not run."""

import pytest
import torch
from engine import lifetime, serving
from models import VERIFIES, Model

import flashdelta as fd
from flashdelta.backends.gpu.runner import staged_views
from flashdelta.backends.gpu.sizes import every_size
from flashdelta.backends.gpu.views import describe
from flashdelta.backends.triton.launch import Launch
from flashdelta.runtime import execute, plans, warmup
from flashdelta.runtime.dispatch import BACKENDS

CARD = fd.Device(arch="sm_90")
MODELS = {
    "gdn-tuples": VERIFIES["gdn-tuples"],
    "gdn-trees": VERIFIES["gdn-trees"],
    "qwen": ("gdn", {"tuples": True, "qwen_gate": "swish"}),
    "kimi-k3": ("kda", {"lower_bound": -5.0, "offers_norm": True}),
}


def kernels(backend, calls):
    """All that each is compiled for."""
    steps = (step for views in calls for step in BACKENDS[backend].program(views, CARD).steps)
    return {step.binary_key if isinstance(step, Launch) else (step.source, step.macros) for step in steps}


@pytest.mark.parametrize(("rule", "form"), MODELS.values(), ids=MODELS)
def test_serving_needs_no_kernel_that_the_start_up_did_not_compile(rule, form, monkeypatch):
    warmed, served, stock_choose, stock_plan = [], [], warmup.choose, execute.plan

    def choose(x, problem, controls):
        warmed.extend(staged_views(x, problem)[0].of(each) for each in every_size(problem, CARD))
        return stock_choose(x, problem, controls)

    def plan(x, options, controls):
        problem = plans.describe(x, options, controls)
        x, *rest = stock_plan(x, options, controls)
        if not plans.is_rehearsing():
            served.append(describe(x, problem))
        return x, *rest

    monkeypatch.setattr(warmup, "choose", choose)
    monkeypatch.setattr(execute, "plan", plan)
    with serving(Model(rule, drafts=5, dtype=torch.bfloat16, head_dim=128, **form)) as engine:
        lifetime(engine)
        lifetime(engine, graph=True)
        request = engine.arrive(length=5)
        engine.extend([request], [1])
        engine.decode([request], projections=rule == "gdn")

    assert {views.problem.options.phase for views in served} == {"prefill", "decode", "verify"}
    for backend in ("sm90", "triton"):
        assert kernels(backend, served) <= kernels(backend, warmed)
