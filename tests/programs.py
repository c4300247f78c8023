"""Reaches below the public calls, for tests that compile or launch single kernels."""

from flashdelta import api, plans
from flashdelta.backends.triton.views import describe
from flashdelta.validate import validate


def views_of(phase, case, *, allow_tf32=False):
    """A case's operands, with its results allocated, and the kernels' view of them."""
    inputs = tuple(case.get(name) for name in ("q", "k", "v", "g", "beta", "w"))
    indices = tuple(case.get(name) for name in ("cu_seqlens", "slots", "write_slots", "has_state"))
    storage = case.get("out"), case.get("gates"), case["state"], case.get("layout")
    x, options = api._gather(phase, inputs, indices, *storage, None, case.get("l2norm", True), allow_tf32, False)
    problem = validate(x, options)
    x = plans.allocate(x, problem)
    return x, describe(x, problem)
