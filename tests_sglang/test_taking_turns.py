"""SGLang's own Triton kernels and flashdelta on one pool. Each must pass the same oracle, from what the other left."""

import pytest
import stand_ins
import torch
from engine import serving
from models import Model, each_verify
from place import ON_CARD


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if not ON_CARD:
        stand_ins.interpret_sglangs_kernels(monkeypatch)


def turns(engine, count):
    for turn in range(count):
        engine.backend = engine.stock if turn % 2 else engine.ours
        yield


@pytest.mark.parametrize(("rule", "lower_bound"), [("gdn", None), ("kda", None), ("kda", -5.0)])
def test_decodes(rule, lower_bound):
    with serving(Model(rule, lower_bound=lower_bound)) as engine:
        requests = [engine.arrive(), engine.arrive()]
        engine.extend(requests, [9, 2])
        for _ in turns(engine, 4):
            engine.decode(requests, track=[True, False])


@each_verify
def test_verifies(rule, form):
    with serving(Model(rule, drafts=5, **form)) as engine:
        requests = [engine.arrive(length=3), engine.arrive(length=8)]
        for _ in turns(engine, 3):
            engine.verify(requests, [3, 1], parents=engine.model.trees, track=[1, -1])


@pytest.mark.parametrize(("rule", "track_every"), [("gdn", 128), ("kda", 64)])
def test_extends_with_tracking(rule, track_every):
    """SGLang's prefill takes no fp32. In bf16 the interpreter cannot multiply, and its GDN errs beyond our limit."""
    dtype = torch.bfloat16 if ON_CARD and rule == "kda" else torch.float16
    with serving(Model(rule, dtype=dtype, track_every=track_every)) as engine:
        requests = [engine.arrive(), engine.arrive()]
        for _ in turns(engine, 3):
            engine.extend(requests, [2 * track_every - 58, track_every], track=[track_every, track_every])
