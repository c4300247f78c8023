"""The parts of the vLLM plugin that need no vLLM. `tests_vllm` has the rest."""

import functools
import itertools
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness import HALF_TOLERANCE, assert_close, same_bits

import flashdelta as fd
from flashdelta.adapters.engine import Core, Tokens
from flashdelta.adapters.packed import split_qkv
from flashdelta.adapters.vllm import plugin
from flashdelta.adapters.vllm.batch import run_batch
from flashdelta.adapters.vllm.core import Parts, core_of
from flashdelta.adapters.vllm.replay import Replay, run_replay_batch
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
    convs = [model.conv]
    parts = Parts(convs, model.norm, model.gates.A_log, model.gates.dt_bias)

    def new_cache():
        """As in vLLM, both are views of one buffer."""
        pages = torch.zeros(2, HEADS * DIM * DIM + 3 * CHANNELS)
        states, history = pages.split([HEADS * DIM * DIM, 3 * CHANNELS], dim=1)
        return [history.view(2, 3, CHANNELS), states.view(2, HEADS, DIM, DIM)]

    def step(cache):
        core = core_of(parts, cache, channels_first=False, batch_invariant=False)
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
    convs[0] = fd.ShortConv(-model.conv.weight)
    step(cache)
    assert_close(x.out, expected(replace(model, conv=convs[0]), x), HALF_TOLERANCE)


class Steps:
    """Runs batches of spans. A span is a sequence's tokens from a start to an end."""

    def __init__(self, core, run=run_batch):
        self.core, self.run = core, functools.partial(run, core)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.core.pool.tensor.device)

    def __call__(self, *spans, **batch):
        """Two tokens of padding follow. Returns each span's output."""
        parts = [*(x.between(start, end) for x, start, end in spans), spans[0][0].between(0, 2)]
        packed = Tokens._make(map(torch.cat, zip(*parts, strict=True)))
        absent = dict.fromkeys(("num_prefills", "num_decodes", "num_decode_tokens", "num_spec_decodes"), 0)
        self.run(packed, SimpleNamespace(**absent | {"checkpoint": None} | batch))
        wanted = torch.cat([expected(self.core, x.between(0, end))[start:] for x, start, end in spans])
        assert_close(packed.out[:-2], wanted, HALF_TOLERANCE)
        assert not packed.out[-2:].any()
        return packed.out[:-2].split([end - start for _, start, end in spans])

    def plain(self, slots, lengths, has_state, decodes=0):
        return {
            "non_spec_state_indices_tensor": self.ints(*slots),
            "non_spec_query_start_loc": self.ints(0, *itertools.accumulate(lengths)),
            "has_initial_state": self.ints(*has_state).bool(),
            "num_prefills": len(slots) - decodes,
            "num_decodes": decodes,
            "num_decode_tokens": decodes,
        }

    def drafts(self, accepted, *, at=0, among=3):
        """One row of three, which starts `at` this token."""
        tokens = range(among)
        return {
            "spec_state_indices_tensor": self.ints([1, 2, 3]),
            "spec_query_start_loc": self.ints(0, 3),
            "num_accepted_tokens": self.ints(accepted),
            "num_spec_decodes": 1,
            "spec_token_indx": self.ints(*tokens[at : at + 3]).long(),
            "non_spec_token_indx": self.ints(*tokens[:at], *tokens[at + 3 :]).long(),
        }

    def checkpoint(self, offsets, slots):
        return {"checkpoint": SimpleNamespace(checkpoint_offsets=self.ints(*offsets), state_indices=self.ints(*slots))}


@pytest.mark.heavy
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_the_plugins_calls_on_each_back_end(backend, rule, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    core, a, b = layer(rule, 80, backend.device)
    step = Steps(core)

    warm_up(step.run, a.between(0, 8), max_rows=2, num_spec=NUM_SPEC, saves_checkpoints=True)
    assert core.pool.tensor.isnan().all() and core.pool.history.isnan().all()

    step((a, 0, 4), **step.plain([1], [4], [False]))
    step((a, 4, 5), **step.plain([1], [1], [True], decodes=1))
    step((a, 5, 6), (b, 0, 3), **step.plain([1, 4], [1, 3], [True, False], decodes=1))
    saving = step.plain([4], [67], [True]) | step.checkpoint([61], [7])
    step((a, 6, 9), (b, 3, 70), **step.drafts(1, among=70), **saving)
    plain = step.plain([4, 7], [1, 3], [True, True])
    step((b, 70, 71), (a, 8, 11), (b, 64, 67), **step.drafts(2, at=1, among=7), **plain)
    step((a, 11, 14), **step.drafts(3))


@pytest.mark.heavy
@pytest.mark.emulated
@pytest.mark.parametrize("speculates", [False, True])
def test_the_plugins_calls_on_replay_pages(backend, speculates, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    core, a, _ = layer("gdn", 16, backend.device)
    capacity, places = (4, 7) if speculates else (2, 2)
    rings = [core.pool.tensor.new_full((8, HEADS, places, *last), torch.nan) for last in ((DIM,), (DIM,), ())]
    cursors = torch.zeros(8, 2, dtype=torch.int32, device=backend.device)
    replay = Replay(rings, capacity, cursors if speculates else None)
    step = Steps(core, functools.partial(run_replay_batch, replay=replay))

    step((a, 0, 4), **step.plain([1], [4], [False]))
    if speculates:
        for start, accepted, cursor in ((4, 1, (0, 0)), (6, 2, (0, 2)), (7, 1, (2, 1)), (10, 3, (2, 4))):
            cursors[1] = step.ints(*cursor)
            step((a, start, start + 3), **step.drafts(accepted))
    else:
        for start, count in ((4, 0), (5, 1), (6, 0)):
            plan = {"write_pos_d": step.ints(count), "is_flush_d": step.ints(count).to(torch.int8)}
            step((a, start, start + 1), **step.plain([1], [1], [True], decodes=1), **plan)


@pytest.mark.heavy
@pytest.mark.emulated
def test_an_invariant_layers_bits_depend_on_no_neighbour_and_no_cut(backend, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", backend.name)
    core, a, b = layer("gdn", 70, backend.device)
    step = Steps(replace(core, batch_invariant=True))

    (prompt,) = step((a, 0, 65), **step.plain([1], [65], [False]))
    (first,) = step((a, 65, 66), **step.plain([1], [1], [True], decodes=1))
    (second,) = step((a, 66, 67), **step.plain([1], [1], [True], decodes=1))

    saving = step.plain([3, 2], [66, 64], [False, False]) | step.checkpoint([64, 0], [7, 0])
    _, start = step((b, 0, 66), (a, 0, 64), **saving)
    end, _ = step((a, 64, 65), (b, 66, 67), **step.plain([2, 3], [1, 1], [True, True], decodes=2))
    beside_prompt, _ = step((a, 65, 66), (b, 0, 5), **step.plain([2, 4], [1, 5], [True, False], decodes=1))
    _, beside_decode = step((b, 67, 68), (a, 66, 67), **step.plain([3, 2], [1, 1], [True, True], decodes=2))
    if backend.name != "torch":  # which promises only the values
        assert same_bits(torch.cat([start, end, beside_prompt, beside_decode]), torch.cat([prompt, first, second]))
        assert same_bits(core.pool.tensor[1], core.pool.tensor[2])
