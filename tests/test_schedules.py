"""Serving for a long time: seeded random schedules, and one captured step replayed over and over.

`--schedules` and `--soak-steps` set how long they run. A failing schedule prints its model and its calls, and its
test's id repeats it, given a `--schedules` above its seed.
"""

import gc
import math
import random
from dataclasses import dataclass

import pytest
import torch
from cases import (
    GATE_FORMS,
    RULES,
    indices,
    make_case,
    map_tokens,
    offsets,
    pool_of,
    surrounded,
    take_tokens,
    with_checkpoints,
    with_side_buffer,
)
from harness import DECODE_TOLERANCE, Backend, Kernel, assert_close

import flashdelta as fd

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# Where a verify keeps its drafts, and whether they are trees. Their number shares no factor with that of the rules.
FORMS = (
    ("journal", False),
    ("table", False),
    ("rolling", False),
    ("side_buffer", False),
    ("newest_first", False),
    ("journal", True),
    ("table", True),
    ("side_buffer", True),
)
CACHE_SLOTS = 6
RUN = 32  # tokens


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--schedules")))


@dataclass(frozen=True)
class Model:
    """Every choice that can cost a compile. A schedule adds only lengths, slots, counts and values."""

    form: str
    tree: bool
    rows: int
    drafts: int
    packed: bool
    margin: int  # NaNs on both sides of each input's last axis
    every: int
    options: dict  # for `make_case`

    @classmethod
    def draw(cls, seed, backend):
        if backend.device == "cuda":
            seed %= len(FORMS)  # any number of schedules shares these few models' kernels
        draw, (form, tree) = random.Random(f"model {seed}"), FORMS[seed % len(FORMS)]
        rows, drafts = draw.randint(1, 4), draw.randint(1, 7)
        heads = draw.choice([(1, 1), (1, 2), (1, 3), (2, 2), (2, 4)])
        dims = draw.choice([8, 16, 24, 33, 64]), draw.choice([4, 16, 20, 31, 64])
        dtypes, layouts, widths = FLOATS, ["vk", "vk", "kv"], [2, 3, 4] if form == "rolling" else [0, 0, 2, 3, 4]
        if backend.interpreted:
            rows, drafts, heads, dims = 2, 2, (1, 1), (16, 8)
        elif backend.device == "cuda":
            rows, drafts, dims = 4, 4, (128, 128)
            if tree:
                layouts = ["kv"]
            else:  # whole layers that the sm90 back end serves from start to end
                dtypes, layouts, widths = FLOATS[:2], ["vk"], [2, 3, 4]
        conv = draw.choice(widths)
        options = {
            "rule": RULES[seed % len(RULES)],
            "heads": heads,
            "dims": dims,
            "dtype": draw.choice(dtypes),
            "gates": draw.choice(list(GATE_FORMS)),
            "gate_dtype": draw.choice(FLOATS),
            "state_dtype": draw.choice([*FLOATS, torch.float32]),
            "layout": draw.choice(layouts),
            "null_zero": draw.random() < 0.5,
            "conv": conv,
            "bias": draw.random() < 0.5,
            "channels_last": draw.random() < 0.5,
            "norm": draw.choice([None, "silu", "sigmoid"]),
        }
        if form == "rolling":
            options |= {"rolling": True, "entries": conv - 2 + drafts}
        if form == "journal":
            options["journal"] = drafts
        packed, margin, every = draw.random() < 0.75, draw.choice([0, 0, 3, 8]), draw.choice([16, 32, 48])
        return cls(form, tree, rows, drafts, packed, margin, every, options)


@dataclass
class Request:
    slots: list  # its row of a slot table
    states: int = 0  # how many of those it may resume from


class Schedule:
    """An engine that acts at random. Each call is compared with the reference, and so is every byte of the pool."""

    def __init__(self, backend, seed):
        self.backend, self.draw = backend, random.Random(seed)
        self.model = model = Model.draw(seed, backend)
        self.has_table = model.form in ("table", "rolling")
        width, count = model.drafts if self.has_table else 1, model.rows + 1
        size = 1 + count * width + CACHE_SLOTS
        slots = self.draw.sample(range(1, size), size - 1)
        self.requests = [Request(slots[n * width : (n + 1) * width]) for n in range(count)]
        self.cache = slots[-CACHE_SLOTS:]  # checkpoints go here, and new requests may start from them
        self.null_slots = [-1, size, 2**31 - 1, *([0] if model.options["null_zero"] else [])]
        # Weights stay, because a journal's records and a history outlive the call that made them.
        first = make_case(lengths=[0], pool_slots=size, device=backend.device, seed=seed, **model.options)
        self.kept = {name: first[name] for name in ("state", "conv", "gates") if name in first}
        self.pool = pool_of(first["state"])
        self.journal = first["state"] if model.form == "journal" else None
        print(model)

    def run(self):
        actions = [self.prefill, self.decode, self.verify, self.reuse, *([self.commit] if self.journal else [])]
        if not self.backend.interpreted:
            actions += self.draw.choices([*actions, self.decode, self.verify, self.verify], k=6)
        self.draw.shuffle(actions)
        for action in (self.prefill, *actions, self.decode):
            action()
        if self.journal:
            self.commit()

    def prefill(self):
        """The next piece of some prompts. A new request starts from nothing or from a checkpoint."""
        draw, every, batch = self.draw, self.model.every, self.batch(self.requests)
        lengths = self.lengths(18 if self.backend.interpreted else draw.choice([5, 40, 70, 140]))
        if self.backend.name != "torch" and self.model.options["dtype"] != torch.float32:
            # The limit for bf16 products is for a run of tokens. One token's output may cancel to little more than the
            # rounding errors of its terms, so at least one live row is made a run.
            live = max(batch, key=self.is_live)
            lengths = [n + RUN * (r is live or not self.model.packed) for r, n in zip(batch, lengths, strict=True)]
        shared, *spare = draw.sample(self.cache, CACHE_SLOTS)
        reads, writes, has_state = [], [], []
        for request in batch:
            forks = not request.states and draw.random() < 0.5
            # A rolling history belongs to the first slot alone.
            column = self.accepted(request) - 1 if self.model.form == "table" else 0
            reads.append(shared if forks and self.is_live(request) else request.slots[column])
            writes.append(request.slots[0])
            has_state.append(forks or request.states > 0)
        case = self.case("prefill", lengths, slots=reads, write_slots=writes, has_state=has_state)
        if draw.random() < 0.5:
            saved = draw.sample(spare + [-1] * 2 * len(batch), 2 * len(batch))
            slots = [saved[row :: len(batch)] for row in range(len(batch))]
            positions = [[draw.choice([0, 7, every, every, 2 * every, 3 * every]) for _ in row] for row in slots]
            print(f"  checkpoints {slots} at {positions}")
            case = with_checkpoints(case, slots, every=every, positions=positions)
        self.check("prefill", case)
        for request in batch:
            request.states = 1

    def decode(self):
        batch, longest = self.batch(self.requests), self.draw.choice([1, 1, 2 if self.backend.interpreted else 5])
        self.check("decode", self.case("decode", self.lengths(longest), **self.routing(batch)))
        for request in batch:
            request.states = 1

    def verify(self):
        draw, model = self.draw, self.model
        # Only a journal gives a new request a state whatever is accepted.
        batch = self.batch([request for request in self.requests if request.states or self.journal])
        lengths = self.lengths(model.drafts + (model.packed and draw.random() < 0.2))  # at times one too many
        routing = self.routing(batch)
        if model.tree:
            routing["parents"] = [[draw.randint(-1, token - 1) for token in range(model.drafts)] for _ in batch]
        case, newest_first = self.case("verify", lengths, **routing), model.form == "newest_first"
        if not self.has_table and not self.journal:
            rows = draw.sample(range(len(batch) + 1), len(batch))
            case = with_side_buffer(case, len(batch) + 1, model.drafts, rows=rows, newest_first=newest_first)
        self.check("verify", case)
        for row, (request, length) in enumerate(zip(batch, lengths, strict=True)):
            if not self.is_live(request) or not 0 < length <= model.drafts:
                continue
            request.states = length if self.has_table else 1
            if "snapshots" in case:
                snapshots, index = case["snapshots"], (rows[row], draw.randrange(length))
                self.pool.tensor[request.slots[0]] = snapshots.states[index]
                if snapshots.history is not None:
                    self.pool.history[request.slots[0]] = snapshots.history[index]

    def commit(self):
        if self.draw.random() < 0.7:  # or else there would seldom be drafts to commit
            self.verify()
        batch = self.batch([request for request in self.requests if request.states])
        lists = {name: values for name, values in self.routing(batch).items() if name != "has_state"}
        print("commit", lists)
        self.kernel("verify").check_commit(self.journal, tolerance=DECODE_TOLERANCE + self.slack(), **lists)

    def reuse(self):
        """A request ends, with whatever it had pending. What it leaves must never reach the next one."""
        request = self.draw.choice(self.requests)
        print("reuse", request.slots)
        request.states = 0
        self.draw.shuffle(request.slots)
        for tensor in (self.pool.tensor, self.pool.history):
            if tensor is not None:
                tensor[request.slots] = math.nan

    def batch(self, ready):
        """Some of these requests, padded with null rows, in any order."""
        draw, rows = self.draw, self.model.rows
        batch = draw.sample(ready, min(len(ready), rows - (draw.random() < 0.25)))
        width = len(self.requests[0].slots)
        batch += [Request([draw.choice(self.null_slots)] * width) for _ in range(rows - len(batch))]
        return draw.sample(batch, rows)

    def is_live(self, request):
        return request.slots[0] not in self.null_slots

    def lengths(self, longest):
        draw, rows = self.draw, self.model.rows
        if not self.model.packed:
            return [draw.randint(1, longest)] * rows
        return [draw.choice([longest, draw.randint(1, longest), draw.randint(0, longest)]) for _ in range(rows)]

    def accepted(self, request):
        if self.journal:
            return self.draw.randint(0, len(self.journal.drafts.get(request.slots[0], ())))
        return self.draw.randint(1, max(1, request.states))

    def routing(self, batch):
        routing = {
            "slots": [list(request.slots) if self.has_table else request.slots[0] for request in batch],
            "has_state": [request.states > 0 for request in batch],
        }
        if self.has_table or self.journal:
            routing["accepted"] = [self.accepted(request) for request in batch]
        return routing

    def case(self, phase, lengths, **routing):
        draw, model = self.draw, self.model
        tokens = {"shape": (len(lengths), lengths[0])}
        if model.packed:  # with tokens at both ends that belong to no row
            starts = offsets([draw.choice([0, 0, 2]), *lengths])[1:]
            tokens = {"shape": (starts[-1] + draw.choice([0, 0, 3]),), "cu_seqlens": starts}
        print(phase, tokens, routing)
        options = model.options | tokens | routing | {"seed": draw.getrandbits(32), "pool_slots": 1}
        case = make_case(device=self.backend.device, **options) | self.kept
        return map_tokens(case, lambda tensor: surrounded(tensor, model.margin)) if model.margin else case

    def kernel(self, phase, tree=False):
        """Triton takes the calls that the sm90 back end refuses, as it does under dispatch."""
        name, device = self.backend
        if name == "sm90":
            options = self.model.options
            shape = {"dtype": options["dtype"], "layout": options["layout"], "tree": tree}
            if name in fd.select_backend(phase, device=device, **shape).refusals:
                name = "triton"
        return Kernel(Backend(name, device), phase)

    def slack(self):
        """A journal replays records made from an unrounded state on the rounded one, which the oracle starts from."""
        return torch.finfo(self.pool.tensor.dtype).eps / 2 if self.journal else 0

    def check(self, phase, case):
        kernel = self.kernel(phase, "parents" in case)
        kernel.check(case, tolerance=kernel.tolerance(case) + self.slack())


@pytest.mark.sampled
@pytest.mark.sweep
def test_a_random_schedule_matches_the_reference(backend, seed):
    Schedule(backend, seed).run()


class Loop:
    """A step that feeds itself from a ring of tokens, without the host, and notes its own worst error.

    The state forgets within one lap, so every lap has the same outputs, and the reference need run only one.
    """

    LAP, ROWS, DRAFTS = 128, 3, 4

    def __init__(self, backend, rule, form):
        self.kernel = Kernel(backend, "verify" if form == "replay" else "decode")
        self.ring = ring = self.kernel.case(rule, shape=(self.ROWS, self.LAP), conv=4, norm="silu")
        ring["g"].mul_(8)
        Kernel(Backend("torch", backend.device), "decode").call(ring)  # a first lap, to forget the random states
        self.pool = pool = ring["state"]
        ring["state"] = fd.StatePool(pool.tensor.clone(), history=pool.history.clone())
        self.expected_out = fd.reference(**ring)[0]
        self.state = pool if form == "plain" else fd.Journal(pool, rule=rule, capacity=self.DRAFTS)

        width, draw = self.DRAFTS if form == "replay" else 1, random.Random(0)
        self.advances = [draw.randint(1, width) for _ in range(self.LAP)]  # the tokens kept by a step from there
        self.advance_at, self.window = indices(ring, self.advances), indices(ring, list(range(width)))
        self.position, self.accepted = indices(ring, [0]), indices(ring, [0] * self.ROWS)
        self.counts = {"accepted": self.accepted} if form == "replay" else {}
        self.out = torch.empty_like(self.expected_out[:, :width], dtype=torch.float32).contiguous()
        self.worst = self.expected_out.new_zeros(())

    def step(self):
        index = (self.position + self.window) % self.LAP
        case = map_tokens(self.ring, lambda tensor: tensor.index_select(1, index)) | {"state": self.state}
        self.kernel.call(case | self.counts, out=self.out.fill_(math.nan))
        expected = self.expected_out.index_select(1, index)
        self.worst.copy_(self.worst.maximum((self.out - expected).norm() / expected.norm()))  # a NaN stays
        advance = self.advance_at.index_select(0, self.position)
        self.accepted.copy_(advance)
        self.position.add_(advance).remainder_(self.LAP)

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
        assert_close(self.pool.tensor, expected, DECODE_TOLERANCE, "pool")
        assert torch.equal(self.pool.history, rest["state"].history)


LOOPS = pytest.mark.parametrize(("rule", "form"), [("gdn", "plain"), ("kda", "deferred"), ("gdn2", "replay")])


@pytest.mark.heavy
@LOOPS
def test_a_step_stays_right_lap_after_lap(backend, rule, form):
    loop, steps = Loop(backend, rule, form), Loop.LAP + 9
    for _ in range(steps):
        loop.step()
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
        for _ in range(min(100, steps - start)):
            graph.replay()
        torch.cuda.synchronize()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert set(held) == {held[0]}
    loop.check(1 + len(stretches) + steps)
