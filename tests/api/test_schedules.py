"""Serving for a long time: seeded random schedules, and one captured step replayed over and over.

`--schedules` and `--soak-steps` set how long they run. A failing schedule shows its seed, its model and its calls.
"""

import gc
import math
import random

import pytest
import torch
from cases import indices, map_tokens, take_tokens
from harness import DECODE_TOLERANCE, Backend, Kernel, assert_close

import flashdelta as fd
from flashdelta.tools.checking.kernel import HostedKernel
from flashdelta.tools.checking.schedules import CARD_MODELS, check_schedule


@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.sweep
@pytest.mark.parametrize("first_seed", range(CARD_MODELS))
def test_random_schedules_match_the_reference(backend, first_seed, pytestconfig):
    # One test takes all the seeds of one model, so that no two processes compile the same kernels.
    for seed in range(first_seed, max(CARD_MODELS, pytestconfig.getoption("--schedules")), CARD_MODELS):
        check_schedule(HostedKernel(backend, "prefill"), seed)


class Loop:
    """A step that feeds itself from a ring of tokens, without the host, and notes its own worst error.

    The state forgets within one lap, so every lap has the same outputs, and the reference need run only one. At every
    step the sequences, one of them null, change rows. Without a journal they move to other slots too. With one,
    a row is marked to flush now and then.
    """

    LAP, DRAFTS = 128, 4
    SLOTS, SPARE_SLOT, IDLE_SLOT = (3, 2, 1, -1), 5, 7

    def __init__(self, backend, rule, form):
        self.kernel = Kernel(backend, "verify" if form == "replay" else "decode")
        rows, routing = len(self.SLOTS), {"slots": list(self.SLOTS), "pool_slots": self.IDLE_SLOT + 1}
        self.ring = ring = self.kernel.case(rule, shape=(rows, self.LAP), conv=4, norm="silu", **routing)
        ring["g"].mul_(8)
        Kernel(Backend("torch", backend.device), "decode").call(ring)  # a first lap, to forget the random states
        self.pool = pool = ring["state"]
        ring["state"] = fd.StatePool(pool.tensor.clone(), history=pool.history.clone())
        self.expected_out = fd.reference(**ring)[0]
        self.state = pool if form == "plain" else fd.Journal(pool, rule=rule, capacity=2 * self.DRAFTS + 1)

        width, draw = self.DRAFTS if form == "replay" else 1, random.Random(0)
        self.advances = [draw.randint(1, width) for _ in range(self.LAP)]  # the tokens kept by a step from there
        self.advance_at, self.window = indices(ring, self.advances), indices(ring, list(range(width)))
        self.position, self.accepted = indices(ring, [0]), indices(ring, [0] * rows)
        self.order, self.homes = indices(ring, list(range(rows))), ring["slots"].clone()
        self.counts = {"accepted": self.accepted} if form == "replay" else {}
        self.out = torch.empty_like(self.expected_out[:, :width], dtype=torch.float32).contiguous()
        self.worst = self.expected_out.new_zeros(())

    def step(self):
        index = (self.position + self.window) % self.LAP

        def take(tensor):
            return tensor.index_select(1, index).index_select(0, self.order)

        routing = {"state": self.state, "slots": self.homes.index_select(0, self.order), **self.counts}
        if self.state is self.pool:
            self.homes.copy_(torch.where(self.homes < 0, self.homes, (self.homes + 3) % self.IDLE_SLOT))
            routing["write_slots"] = self.homes.index_select(0, self.order)
        else:
            routing["flush"] = self.order == self.position % 16
        self.kernel.call(map_tokens(self.ring, take) | routing, out=self.out.fill_(math.nan))
        expected = take(self.expected_out)
        self.worst.copy_(self.worst.maximum((self.out - expected).norm() / expected.norm()))  # a NaN stays
        advance = self.advance_at.index_select(0, self.position)
        self.accepted.copy_(advance)
        self.position.add_(advance).remainder_(self.LAP)
        self.order.copy_(self.order.roll(1))

    def swap(self):
        """A journal's first sequence is forked, its slot serves a new request, and the fork is exported to it."""
        if self.state is self.pool:
            return
        home, spare = (indices(self.ring, [slot]) for slot in (self.SLOTS[0], self.SPARE_SLOT))
        fd.copy_slots(self.state, home, spare)
        request = take_tokens(self.ring, slice(1, 2), slice(self.out.size(1))) | {"state": self.state}
        self.kernel.call(request, slots=home, has_state=home < 0)
        fd.import_slots(self.state, home, fd.export_slots(self.state, spare))

    def check(self, steps):
        position = 0
        for _ in range(steps):
            position = (position + self.advances[position]) % self.LAP
        assert self.position.item() == position
        assert self.worst.item() <= DECODE_TOLERANCE
        if self.state is not self.pool:
            fd.commit(self.state, slots=self.ring["slots"], **self.counts, backend=self.kernel.backend.name)
        rest = take_tokens(self.ring, slice(None), slice(position or self.LAP))
        expected = fd.reference(**rest)[1]
        Kernel(Backend("torch", self.kernel.backend.device), "decode").check(rest)  # for its history
        ours = theirs = [slot for slot in range(len(self.pool)) if slot != self.SPARE_SLOT]
        if self.state is self.pool:
            theirs = [*self.SLOTS[:-1], self.IDLE_SLOT]
            ours = [*((slot + 3 * steps) % self.IDLE_SLOT for slot in self.SLOTS[:-1]), self.IDLE_SLOT]
        assert_close(self.pool.tensor[ours], expected[theirs], DECODE_TOLERANCE, "pool")
        assert torch.equal(self.pool.history[ours], rest["state"].history[theirs])


LOOPS = pytest.mark.parametrize(("rule", "form"), [("gdn", "plain"), ("kda", "deferred"), ("gdn2", "replay")])


@pytest.mark.heavy
@LOOPS
def test_a_step_stays_right_lap_after_lap(backend, rule, form):
    loop, steps = Loop(backend, rule, form), Loop.LAP + 9
    for step in range(steps):
        loop.step()
        if step % 20 == 0:
            loop.swap()
    loop.check(steps)


@pytest.mark.gpu
@LOOPS
def test_a_graph_soak_stays_right_in_flat_memory(backend, rule, form, pytestconfig):
    loop, steps = Loop(backend, rule, form), pytestconfig.getoption("--soak-steps")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loop.step()
    with torch.cuda.graph(graph, stream=stream):
        loop.step()
    torch.cuda.synchronize()

    gc.collect()  # earlier tests' garbage would hide a leak
    stretches, held = range(0, steps, 100), []
    for start in stretches:
        loop.step()  # replays bypass the allocator, so eager calls come between them, as they do in an engine
        if start % 2000 == 0:
            loop.swap()
        for _ in range(min(100, steps - start)):
            graph.replay()
        torch.cuda.synchronize()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert set(held) == {held[0]}
    loop.check(1 + len(stretches) + steps)
