"""Which calls share a plan, and which plans are kept."""

import pytest
import torch

import flashdelta as fd
from flashdelta.runtime import plans


@pytest.fixture
def built(monkeypatch):
    """The phase of each plan that is built. Nothing runs."""
    phases = []

    def build(x, problem, controls):
        phases.append(problem.options.phase)
        return lambda x: None, False

    monkeypatch.setattr(plans, "_runner", build)
    return phases


def test_a_step_in_use_keeps_its_plan_however_many_prompt_lengths_pass(built):
    vectors, gates = torch.zeros(1, plans.MAX_PLANS + 500, 1, 2), torch.zeros(1, plans.MAX_PLANS + 500, 1)
    inputs = vectors, vectors, vectors, gates, gates
    for length in range(1, vectors.size(1)):
        fd.prefill(*(tensor[:, :length] for tensor in inputs))
        if length % 100 == 1:
            fd.decode(*(tensor[:, 0] for tensor in inputs))
    assert built.count("decode") == 1
    assert plans._entry.cache_info().currsize <= plans.MAX_PLANS
