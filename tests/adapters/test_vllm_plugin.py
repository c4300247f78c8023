"""The parts of the vLLM plugin that need no vLLM. `tests_vllm` has the rest."""

import runpy
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import HALF_TOLERANCE, assert_close

import flashdelta as fd
from flashdelta.adapters.vllm import plugin
from flashdelta.adapters.vllm.batch import run_batch
from flashdelta.adapters.vllm.core import Core, Tokens, core_of
from flashdelta.adapters.vllm.packed import split_qkv
from flashdelta.adapters.vllm.warm_up import warm_up

HEADS, DIM, CHANNELS, NUM_SPEC = 2, 128, 3 * 2 * 128, 2


@pytest.mark.parametrize("switch", ["", "0"])
def test_switched_off_it_does_not_even_import_vllm(switch, monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, switch)
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert plugin.register() is None


def test_a_bad_switch_is_named(monkeypatch):
    monkeypatch.setenv(plugin.SWITCH, "yes")
    with pytest.raises(ValueError, match="FLASHDELTA_VLLM must be 0 or 1"):
        plugin.register()


def layer(rule, tokens, device):
    """A layer whose slots hold NaN, and two sequences of its inputs."""
    torch.manual_seed(0)

    def random(*shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(device, dtype)

    decays = (HEADS,) if rule == "gdn" else (HEADS, DIM)
    states, history = random(8, HEADS, DIM, DIM, dtype=torch.float32), random(8, 3 + NUM_SPEC, CHANNELS).mT
    pool = fd.StatePool(states.fill_(torch.nan), null_zero=True, history=history.fill_(torch.nan), rolling=True)
    gates = fd.Gates(A_log=random(HEADS, dtype=torch.float32), dt_bias=random(*decays, dtype=torch.float32) - 4)
    conv = fd.ShortConv(random(CHANNELS, 1, 4, dtype=torch.bfloat16 if rule == "gdn" else torch.float32) / 2)
    core = Core(pool, conv, gates, fd.GatedNorm(random(DIM), activation="sigmoid"))
    shapes = (CHANNELS,), decays, (HEADS,), (HEADS, DIM), (HEADS, DIM)
    return core, *(Tokens._make(random(tokens, *shape) for shape in shapes) for _ in range(2))


def expected(core, x):
    inputs = (t[None] for t in (*split_qkv(x.mixed_qkv, core.pool.tensor), x.g, x.beta))
    norm = fd.GatedNorm(core.norm.weight, x.output_gate[None], activation="sigmoid")
    return fd.reference(*inputs, gates=core.gates, conv=core.conv, norm=norm)[0][0]


def test_a_layer_binds_again_for_a_new_cache_or_weight_and_frees_the_old_cache():
    model, x, _ = layer("gdn", 1, "cpu")
    module = SimpleNamespace(conv1d=model.conv, A_log=model.gates.A_log, dt_bias=model.gates.dt_bias)

    def new_cache():
        """As in vLLM, both are views of one buffer."""
        pages = torch.zeros(2, HEADS * DIM * DIM + 3 * CHANNELS)
        states, history = pages.split([HEADS * DIM * DIM, 3 * CHANNELS], dim=1)
        return [history.view(2, 3, CHANNELS), states.view(2, HEADS, DIM, DIM)]

    def step(cache):
        core = core_of(module, cache, model.norm, lower_bound=None, channels_first=False)
        core.run(fd.decode, x, slots=torch.tensor([1]))
        return core

    cache = new_cache()
    assert step(cache) is step(cache)
    memory, cache = weakref.ref(cache[1].untyped_storage()), new_cache()
    assert memory() is None
    step(cache)
    assert_close(x.out, expected(model, x), HALF_TOLERANCE)
    assert cache[1][1].any()

    for part in cache:
        part.zero_()
    module.conv1d = fd.ShortConv(-model.conv.weight)
    step(cache)
    assert_close(x.out, expected(replace(model, conv=module.conv1d), x), HALF_TOLERANCE)


@pytest.mark.heavy
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_the_plugins_calls_on_each_back_end(backend, rule, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    core, a, b = layer(rule, 80, backend.device)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    def step(*spans, **batch):
        """Each span is a sequence's tokens from a start to an end. Two tokens of padding follow."""
        parts = [*(x.between(start, end) for x, start, end in spans), a.between(0, 2)]
        packed = Tokens._make(map(torch.cat, zip(*parts, strict=True)))
        absent = dict.fromkeys(("num_prefills", "num_decodes", "num_decode_tokens", "num_spec_decodes"), 0)
        run_batch(core, packed, SimpleNamespace(**absent | {"checkpoint": None} | batch))
        wanted = torch.cat([expected(core, x.between(0, end))[start:] for x, start, end in spans])
        assert_close(packed.out[:-2], wanted, HALF_TOLERANCE)
        assert not packed.out[-2:].any()

    def plain(slots, offsets, has_state):
        rows = {"non_spec_state_indices_tensor": ints(*slots), "non_spec_query_start_loc": ints(*offsets)}
        return rows | {"has_initial_state": ints(*has_state).bool(), "num_prefills": 1}

    def spec(accepted):
        rows = {"spec_state_indices_tensor": ints([1, 2, 3]), "spec_query_start_loc": ints(0, 3)}
        return rows | {"num_accepted_tokens": ints(accepted), "num_spec_decodes": 1, "num_spec_decode_tokens": 3}

    warm_up(core, a, max_rows=4, num_spec=NUM_SPEC, saves_checkpoints=True)
    assert core.pool.tensor.isnan().all() and core.pool.history.isnan().all()

    step((a, 0, 5), **plain([1], [0, 5], [False]))
    checkpoint = SimpleNamespace(offsets=[0, 64], checkpoint_offsets=ints(0, 64), state_indices=ints(0, 7))
    mixed = plain([1, 4], [0, 1, 71], [True, False]) | {"num_decodes": 1, "num_decode_tokens": 1}
    step((a, 5, 6), (b, 0, 70), **mixed, checkpoint=checkpoint)
    step((a, 6, 9), (b, 64, 67), **spec(1), **plain([7], [0, 3], [True]), spec_sequence_masks_cpu=torch.tensor([1, 0]))
    order = {"spec_token_indx": ints(1, 2, 3).long(), "non_spec_token_indx": ints(0).long()}
    order["spec_sequence_masks_cpu"] = torch.tensor([0, 1])
    step((b, 70, 71), (a, 8, 11), **spec(2), **plain([4], [0, 1], [True]), **order)


def test_the_parity_script_passes_only_equal_tokens_and_near_ties():
    compare = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "vllm_parity.py"))["compare"]
    same, close, far = ("1", {"1": -0.1}), ("2", {"2": -0.6, "3": -0.7}), ("2", {"2": -0.1, "3": -3.0})
    other = "3", {"3": -0.6, "2": -0.7}
    assert compare([same, far], [same, far])[0]
    assert compare([same, close], [same, other]) == (True, "parts at token 1, where the two choices are 0.100 apart")
    assert not compare([same, far], [same, other])[0]
    assert not compare([same], [other])[0]
