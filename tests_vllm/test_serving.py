"""Schedules of requests through vLLM's layers and metadata builders. `Engine.step` checks every result."""

import random

import pytest
import stand_ins
import torch
from engine import Row, serving, started, watching
from models import BLOCK, LAYERS, Model
from stand_ins import RELEASE
from vllm.model_executor.layers.mamba import abstract, mamba_utils

from flashdelta.adapters.engine import Core

every_family = pytest.mark.parametrize("family", LAYERS)


def serve_at_random(engine, steps):
    """Requests arrive, prefill in chunks, speculate, finish and hand their slots on. Returns the kinds of batch."""
    rng, width, running, kinds = random.Random(0), engine.model.num_spec + 1, [], set()
    for _ in range(steps):
        if not running or (len(running) < 5 and rng.random() < 0.35):
            running.append(engine.arrive(rng.choice([1, 2, 19, 45])))
        rows = []
        for request in running:
            if request.prompt_left:
                rows.append(Row(request, min(request.prompt_left, rng.choice([1, 18, 45]))))
            elif width > 1 and (request.accepted > 1 or rng.random() < 0.7):
                tokens = rng.randint(1, width)
                rows.append(Row(request, tokens, keep=rng.randint(1, tokens)))
            else:
                rows.append(Row(request, 1))
        rows.sort(key=lambda row: (row.request.prompt_left > 0) + (len(row.request.hidden) == 0))
        batch = engine.step(*rows, pad_tokens=rng.choice([0, 3]))
        kinds.add((batch.num_spec_decodes > 0, batch.num_decodes > 0, batch.num_prefills > 0))
        if rng.random() < 0.25:
            engine.finish(running.pop(0))
    return kinds


@every_family
def test_a_schedule_without_speculation(family):
    with serving(family) as engine:
        assert serve_at_random(engine, 40) == {(False, True, False), (False, False, True), (False, True, True)}


@pytest.mark.parametrize(("family", "num_spec"), [*((family, 3) for family in LAYERS), ("qwen3_5", 1), ("kimi_k3", 16)])
def test_a_schedule_with_speculation(family, num_spec):
    with serving(family, num_spec=num_spec) as engine:
        assert serve_at_random(engine, 40) >= {(True, False, False), (True, False, True), (False, False, True)}


def mix_every_kind_of_row(engine):
    a, b, c = started(engine, 5, 1, 20)
    engine.step(Row(a, 1), Row(b, 1), Row(c, 1), Row(d := engine.arrive(9), 4))
    engine.step(Row(a, 3, keep=3), Row(b, 2, keep=1), Row(c, 3, keep=2))
    engine.step(Row(a, 1, keep=1), Row(c, 3, keep=3), Row(b, 1), Row(d, 2), pad_tokens=2)  # spec rows lead
    engine.step(Row(a, 3, keep=2), Row(b, 1), Row(c, 2, keep=1), Row(d, 3), pad_tokens=2)  # they are interleaved
    engine.step(Row(b, 1), Row(d, 1), Row(a, 2, keep=2))  # they trail plain decodes


@every_family
def test_a_batch_in_any_order_is_one_call(family):
    with serving(family, num_spec=2) as engine, watching(Core, "run") as run:
        mix_every_kind_of_row(engine)
    phases = [call.args[1].__name__ for call in run.call_args_list]
    assert phases == ["prefill", "prefill", "verify", "prefill", "prefill", "prefill"]


@pytest.mark.parametrize("family", ["olmo", *["qwen3_5", "qwen3_next"] * (RELEASE >= (0, 35))])
def test_doubled_beta(family):
    with serving(family, num_spec=2, neg_eigval=True) as engine:
        mix_every_kind_of_row(engine)


@every_family
def test_vllms_own_kernels_and_ours_take_turns_on_one_cache(family):
    """This checks the reference's reading of each layer as well as the cache's format."""
    with serving(family, num_spec=2) as engine, stand_ins.interpreting_vllms_kernels():
        ours, (a, b) = type(engine.layer), started(engine, 5, 2)
        for kind in (LAYERS[family], ours):
            engine.layer.__class__ = kind
            engine.step(Row(a, 1), Row(b, 1))
        for kind, keep in ((LAYERS[family], 3), (ours, 2), (LAYERS[family], 2), (ours, 1)):
            engine.layer.__class__ = kind
            engine.step(Row(a, 3, keep=keep), Row(b, 2, keep=1))


@every_family
def test_bf16_models(family):
    with serving(family, num_spec=2, dtype=torch.bfloat16) as engine:
        mix_every_kind_of_row(engine)


@every_family
def test_it_takes_the_norm_wherever_vllm_can_hand_it_over(family):
    with serving(family, dtype=torch.bfloat16) as engine, watching(Core, "run") as run:
        (request,) = started(engine, 5)
        engine.step(Row(request, 1))
    keeps_norm = family == "qwen3_next" or (family in ("olmo", "glm") and RELEASE < (0, 35))
    assert [call.args[2].output_gate is None for call in run.call_args_list] == [keeps_norm] * 2


def test_a_compiled_layer_hands_over_the_norm():
    with serving("qwen3_5", dtype=torch.bfloat16) as engine, watching(Core, "run") as run:
        engine.layer.compile(fullgraph=True, backend="eager")
        started(engine, 5)
    assert run.call_args.args[2].output_gate is not None


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_k3"])
def test_bf16_states(family):
    with serving(family, num_spec=2, dtype=torch.bfloat16, state_dtype="bfloat16") as engine:
        assert engine.layer.kv_cache[1].dtype == torch.bfloat16
        mix_every_kind_of_row(engine)


@every_family
def test_a_tensor_parallel_rank_with_channel_first_histories(family, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", mamba_utils.get_conv_state_layout.__wrapped__)  # cached
    with serving(family, num_spec=2, ranks=2) as engine:
        assert engine.layer.kv_cache[0].size(-1) == 3 + 2
        mix_every_kind_of_row(engine)


@every_family
def test_the_widest_speculation(family):
    with serving(family, num_spec=63) as engine:
        (a,) = started(engine, 3)
        engine.step(Row(a, 64, keep=64))
        engine.step(Row(a, 2, keep=1))


@every_family
@pytest.mark.parametrize("graphs", [False, True])
def test_graph_padding(family, graphs, monkeypatch):
    stand_ins.interpret_kimi_k3s_staging(monkeypatch)
    with serving(family, num_spec=2, graphs=graphs) as engine:
        a, b = started(engine, 5, 7)
        engine.step(Row(a, 1), Row(b, 1), pad_rows=2, pad_tokens=2)
        engine.step(Row(a, 1), Row(b, 1), Row(engine.arrive(6), 6), pad_rows=2, pad_tokens=4)
        engine.step(Row(a, 3, keep=3), Row(b, 3, keep=1), pad_rows=2, pad_tokens=6)
        engine.step(Row(a, 2, keep=1), Row(b, 1, keep=1), pad_rows=1, pad_tokens=6)
        engine.step(Row(a, 3, keep=2), Row(engine.arrive(4), 4), pad_rows=2, pad_tokens=1)


def offers_checkpoints(engine):
    if RELEASE < (0, 35):
        return engine.spec.num_prefill_checkpoint_blocks > 0
    return abstract.get_mamba_prefill_checkpoint_alignment(engine.config) is not None


@pytest.mark.parametrize("family", [family for family in LAYERS if not Model(family).is_olmos_own_layer])
@pytest.mark.parametrize("num_spec", [0, 2])
def test_a_request_resumes_from_anothers_checkpoint(family, num_spec):
    with serving(family, num_spec=num_spec, prefix_cache=True) as engine:
        assert offers_checkpoints(engine)
        (running,) = started(engine, 4)
        first = Row(running, 3, keep=1) if num_spec else Row(running, 1)
        long, short, longer = (engine.arrive(prompt) for prompt in (BLOCK + 6, 9, 3 * BLOCK + 1))
        batch = engine.step(first, Row(long, long.prompt), Row(short, 9), Row(longer, longer.prompt))
        assert batch.checkpoint.offsets[-3:] == [BLOCK, 0, 3 * BLOCK]

        hit = engine.resume(long, BLOCK, prompt=2 * BLOCK + 5)
        batch = engine.step(Row(engine.resume(longer, 3 * BLOCK, prompt=3 * BLOCK + 2), 2), Row(hit, BLOCK + 5))
        assert batch.checkpoint.offsets == [0, BLOCK]
        engine.step(Row(engine.resume(hit, 2 * BLOCK, prompt=2 * BLOCK + 1), 1))


@every_family
def test_checkpoints_are_offered_only_to_a_prefix_cache(family):
    with serving(family) as engine:
        assert not offers_checkpoints(engine)
        assert engine.step(Row(engine.arrive(BLOCK + 6), BLOCK + 6)).checkpoint is None
