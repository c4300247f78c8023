"""Copies, exports and imports of slots, and the calls that follow them, against a float64 model of every slot."""

import copy
import itertools
import math
import random
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from cases import LAYER, RULES, chain, make_case, pool_of, random_tree, short_id, take_tokens, token_inputs
from harness import DECODE_TOLERANCE, HALF_TOLERANCE, Backend, assert_close, same_bits, same_storage, syncs_forbidden

import flashdelta as fd
from flashdelta.spec import faults
from flashdelta.spec.journal import KEPT
from flashdelta.tools.checking.oracle import buffers

pytestmark = pytest.mark.sampled

CPU = Backend("torch", "cpu")
GOLDEN = Path(__file__).with_name("export-1.safetensors")
SLOTS = 5
every_route = pytest.mark.parametrize("route", ["copy", "export"])


class Memory(NamedTuple):
    """What a sequence carries, with a copy of its key head's channels for each value head."""

    state: torch.Tensor  # [HV, V, K]
    window: torch.Tensor | None  # [HV, 2 K + V, W - 1]

    def with_heads(self, heads, other, other_heads):
        def splice(ours, theirs):
            return torch.cat([ours[: heads.start], theirs[other_heads], ours[heads.stop :]])

        return Memory(
            *(None if ours is None else splice(ours, theirs) for ours, theirs in zip(self, other, strict=True))
        )


class Cache:
    """A pool or a journal, and its model: for each slot, the memory after each possible `accepted`."""

    seeds = itertools.count()

    def __init__(self, backend, rule="gdn", *, heads=(1, 2), dims=None, **options):
        self.backend, self.rule, self.heads = backend, rule, heads
        self.dims = dims or ((128, 128) if backend.device == "cuda" or backend.is_cuda else (16, 8))
        self.options = LAYER | {"pool_slots": SLOTS} | options
        self.state = self.case([0])["state"]
        self.pool = pool_of(self.state)
        self.model = [[self.stored(slot)] for slot in range(SLOTS)]
        self.tolerance = DECODE_TOLERANCE if self.pool.tensor.dtype == torch.float32 else HALF_TOLERANCE * 2

    def case(self, lengths, **arguments):
        shape = {"heads": self.heads, "dims": self.dims, "device": self.backend.device, "lengths": lengths}
        return make_case(self.rule, seed=next(Cache.seeds), **shape, **self.options, **arguments)

    def tensor(self, values):
        return None if values is None else torch.tensor(values, dtype=torch.int32, device=self.backend.device)

    def by_head(self, channels):
        (key_heads, value_heads), key_dim = self.heads, self.dims[0]
        q, k, v = channels.double().tensor_split([key_heads * key_dim, 2 * key_heads * key_dim])
        shared = (t.unflatten(0, (key_heads, -1)).repeat_interleave(value_heads // key_heads, 0) for t in (q, k))
        return torch.cat([*shared, v.unflatten(0, (value_heads, -1))], dim=1)

    def by_channel(self, window):
        q, k, v = window.tensor_split([self.dims[0], 2 * self.dims[0]], dim=1)
        group = self.heads[1] // self.heads[0]
        return torch.cat([t.flatten(0, 1) for t in (q[::group], k[::group], v)])

    def stored(self, slot):
        state, history = self.pool.tensor[slot].double(), self.pool.history
        window = None if history is None else self.by_head(history[slot, :, : self.options["conv"] - 1])
        return Memory(state if self.pool.layout == "vk" else state.mT, window)

    def step(self, memory, case, token):
        case = take_tokens(case, slice(token, token + 1))
        arguments = token_inputs(case) | {name: case[name] for name in ("gates", "conv", "norm") if name in case}
        history = window = None
        if memory.window is not None:
            history = self.by_channel(memory.window)[None].float()
            newest = self.by_head(torch.cat([case[name].flatten() for name in "qkv"])[:, None])
            window = torch.cat([memory.window[..., 1:], newest], dim=2)
        out, states = fd.reference(
            **arguments, state=fd.StatePool(memory.state[None].float().contiguous(), history=history)
        )
        return out[0], Memory(states[0], window)

    def invoke(self, function, **arguments):
        return function(**arguments, backend=self.backend.name)

    def run(self, phase, slots, lengths, *, accepted=None, parents=None):
        """A checked call on new tokens. A row of `slots` may be a row of a slot table."""
        case = self.case(lengths, slots=slots, accepted=accepted, parents=parents) | {"state": self.state}
        result = self.invoke(getattr(fd, phase), **case)
        expected = []
        for row, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
            table = slot if isinstance(slot, list) else []
            memories = [self.kept(table[0] if table else slot, accepted[row] if accepted else 0)]
            for parent in (parents[row] if parents else chain(length))[:length]:
                out, memory = self.step(memories[parent + 1], case, len(expected))
                expected.append(out)
                memories.append(memory)
            for column, memory in zip(table, memories[1:], strict=False):
                self.model[column] = [memory]
            if not table:
                self.model[slot] = memories if phase == "verify" else memories[-1:]
        assert_close(result if phase == "verify" else result.out, torch.stack(expected), self.tolerance, "out")

    def kept(self, slot, accepted):
        return self.model[slot][accepted if len(self.model[slot]) > 1 else 0]

    def check(self, accepted=None):
        """Commit these counts, by default the most that each slot allows, and compare the whole pool."""
        accepted = accepted or [len(memories) - 1 for memories in self.model]
        if self.state is not self.pool:
            self.invoke(fd.commit, journal=self.state, accepted=self.tensor(accepted))
        self.model = [[self.kept(slot, count)] for slot, count in enumerate(accepted)]
        for slot, (expected,) in enumerate(self.model):
            state, window = self.stored(slot)
            assert_close(state, expected.state, self.tolerance, f"slot {slot}")
            assert window is None or torch.equal(window, expected.window), f"the history of slot {slot}"

    def buffers(self):
        return buffers({"state": self.state})


class Unchanged:
    """Every byte of a cache and around it, but for some slots."""

    def __init__(self, cache):
        self.cache, self.before = cache, copy.deepcopy(cache.buffers())

    def check(self, written=()):
        for name, tensor in self.cache.buffers().items():
            self.before[name][list(written)] = tensor[list(written)]
            assert same_storage(self.before[name], tensor), f"{name} changed outside slots {written}"


def transfer(route, source, slots, to, write_slots, *, accepted=None, heads=None, write_heads=None):
    slots, write_slots, accepted = map(source.tensor, (slots, write_slots, accepted))
    if route == "copy":
        options = {"accepted": accepted, "heads": heads, "write_heads": write_heads}
        fd.copy_slots(source.state, slots, write_slots, to=None if to is source else to.state, **options)
    elif route == "export":
        exported = fd.export_slots(source.state, slots, accepted=accepted, heads=heads, device="cpu")
        fd.import_slots(to.state, write_slots, exported, write_heads=write_heads)
    else:
        exported = fd.export_slots(source.state, slots)
        fd.import_slots(to.state, write_slots, exported, accepted=accepted, heads=heads, write_heads=write_heads)


def move(route, source, slots, to, write_slots, *, skipped=(), **options):
    """Move the slots and their models, and see that nothing else changes. The route "import" chooses on arrival."""
    guards = Unchanged(source), Unchanged(to)
    transfer(route, source, slots, to, write_slots, **options)

    accepted, moved = options.get("accepted"), {}
    heads, write_heads = options.get("heads") or range(source.heads[1]), options.get("write_heads")
    for row, (slot, write_slot) in enumerate(zip(slots, write_slots, strict=True)):
        if isinstance(slot, list):
            slot = slot[accepted[row] - 1]
        if row in skipped or slot < source.pool.null_zero or write_slot < to.pool.null_zero:
            continue
        memories = [source.kept(slot, accepted[row])] if accepted else source.model[slot]
        present = itertools.cycle(to.model[write_slot])
        moved[write_slot] = [next(present).with_heads(write_heads or range(to.heads[1]), m, heads) for m in memories]
    for slot, memories in moved.items():
        to.model[slot] = memories
    to.tolerance = max(to.tolerance, source.tolerance)
    guards[0].check(moved if to is source else ())
    guards[1].check(moved)


def busy(backend, rule="gdn", *, journal=4, **options):
    """A journal with two deferred tokens in slot 1, three drafts in slot 2, and one draft in slot 4."""
    cache = Cache(backend, rule, journal=journal, **options)
    cache.run("decode", [1], [2])
    cache.run("verify", [2, 4], [3, 1])
    return cache


@pytest.fixture(autouse=True)
def same_inputs_in_any_order():
    Cache.seeds = itertools.count()


@pytest.mark.emulated
@every_route
@pytest.mark.parametrize("order", [1, -1], ids=["narrowing", "widening"])
def test_a_history_and_three_pending_tokens_cross_layouts_and_dtypes(backend, route, order):
    kinds = [{"layout": "vk", "state_dtype": torch.float32}, {"layout": "kv", "state_dtype": torch.bfloat16}][::order]
    dims = None if backend.device == "cuda" or backend.is_cuda else (16, 16)  # square hides a transposition
    source, to = (Cache(backend, dims=dims, journal=4, **kind) for kind in kinds)
    source.run("decode", [1], [3])
    source.run("verify", [2], [3])
    move(route, source, [1, 2], to, [3, 0])
    to.run("decode", [3, 0], [1, 1], accepted=[0, 2])
    to.check()
    source.check()


@every_route
@pytest.mark.parametrize("layout", ["vk", "kv"])
@pytest.mark.parametrize("conv", [0, 2, 4])
def test_a_fork_goes_on_as_its_parent_would(backend, route, layout, conv):
    cache = Cache(backend, layout=layout, conv=conv, channels_last=layout == "vk")
    move(route, cache, [1, 1], cache, [0, 4])
    assert same_bits(cache.pool.tensor[[0, 4]], cache.pool.tensor[[1, 1]])
    cache.run("decode", [0, 1, 4], [1, 1, 1])
    cache.check()


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
@every_route
def test_pending_tokens_travel_to_a_journal_of_another_capacity(backend, rule, route):
    source, to = busy(backend, rule, journal=8), busy(backend, rule, journal=3)
    move(route, source, [1, 2, 2, 0], to, [2, 1, 3, 4])
    to.run("verify", [2, 1], [1, 2], accepted=[0, 2])
    to.check()


@pytest.mark.parametrize("route", ["copy", "export", "import"])
@pytest.mark.parametrize("rule", RULES)
def test_accepted_settles_drafts_for_a_plain_pool(backend, route, rule):
    source, to = busy(backend, rule), Cache(backend, rule, layout="kv", history_dtype=torch.float32)
    move(route, source, [2, 2, 2, 1, 0], to, [0, 1, 2, 3, 4], accepted=[0, 2, 3, 99, -1])
    to.run("decode", [1, 3], [1, 1])
    to.check()
    source.check()


@pytest.mark.parametrize("route", ["copy", "export", "import"])
def test_a_prefill_resumes_from_a_prefix_hit(backend, route):
    source, to = busy(backend), busy(backend)
    move(route, source, [1, 2], to, [2, 1], accepted=[0, 2])
    to.tolerance = 2 * HALF_TOLERANCE
    to.run("prefill", [2, 1], [5, 3])
    to.check()


@pytest.mark.parametrize("route", ["copy", "export", "import"])
@pytest.mark.parametrize("settle", [False, True], ids=["pending", "settled"])
def test_any_path_of_a_tree_can_be_accepted(backend, route, settle):
    size = 6 if backend.interpreted else 64
    source, to = Cache(backend, "kda", journal=size), Cache(backend, "kda", journal=size)
    source.run("verify", [3], [size], parents=[random_tree(size)])
    accepted = [size, size - 1, size // 2, 1, 0]
    move(route, source, [3] * SLOTS, to, list(range(SLOTS)), accepted=accepted if settle else None)
    to.check(accepted)


@pytest.mark.emulated
@pytest.mark.parametrize("route", ["copy", "export"])
@pytest.mark.parametrize("conv", [0, 4])
def test_a_ring_that_has_wrapped_and_has_gaps_moves_with_its_drafts(backend, route, conv):
    source, to = (Cache(backend, "kda", journal=8, max_drafts=3, conv=conv) for _ in range(2))
    source.run("decode", [1], [7])
    source.run("verify", [1], [3])
    source.run("verify", [1], [3], accepted=[2], parents=[[-1, -1, 1]])
    source.run("verify", [1], [2], accepted=[3])
    assert source.state.marks[1, 0, :4].tolist() == [7, 0b11011, 2, 2]
    move(route, source, [1, 1], to, [0, 3])
    to.run("verify", [0, 3], [2, 1], accepted=[2, 0])
    to.check()
    source.check()


@every_route
def test_rejected_drafts_and_spare_records_have_no_effect_even_as_nan(route):
    source, to = Cache(CPU, journal=4), Cache(CPU, journal=4)
    source.run("verify", [1, 2], [2, 2])
    for ring in source.state.tensors[:3]:
        ring[:, :, 1:] = math.nan
    source.state.inputs[:, 1:] = math.nan
    move(route, source, [1, 2, 3], to, [0, 1, 2], accepted=[1, 0, 0])
    to.check()


@pytest.mark.parametrize("log_decay", [-1e-6, -2661, -math.inf])
def test_any_decay_folds_in(log_decay):
    journal, zero, one = Cache(CPU, "kda", journal=4, conv=0).state, torch.tensor([0]), torch.tensor([1])
    case = make_case("kda", lengths=[3], dims=(16, 8), slots=[0]) | {"state": journal}
    case["g"][1, :, ::2] = log_decay
    _, expected = fd.reference(**case | {"state": journal.pool})
    fd.decode(**case)
    fd.copy_slots(journal, zero, one)
    assert_close(journal.pool.tensor[1], expected[0], DECODE_TOLERANCE)


@every_route
def test_overlapping_slots_are_all_read_before_any_is_written(backend, route):
    cache = busy(backend)
    move(route, cache, [1, 2, 0, 4], cache, [2, 0, 1, 4])
    cache.check()


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=short_id)
def test_a_move_within_one_dtype_keeps_every_bit(route, dtype):
    source, to = busy(CPU, "gdn2", state_dtype=dtype), Cache(CPU, "gdn2", journal=7, state_dtype=dtype, layout="kv")
    source.pool.tensor[2, 0, 0, :3] = torch.tensor([-0.0, math.inf, 1e-40])
    transfer(route, source, [1, 2], to, [1, 2])
    ours, theirs = (fd.export_slots(cache.state, torch.tensor([1, 2])) for cache in (source, to))
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[name], theirs[name]) for name in ours)
    assert same_bits(to.pool.tensor[2].mT, source.pool.tensor[2])


@pytest.mark.parametrize("route", ["copy", "export", "import"])
@pytest.mark.parametrize(("whole", "shard"), [((2, 4), (1, 2)), ((1, 4), (1, 2))], ids=["split", "shared_key_head"])
def test_a_sequence_splits_into_shards(backend, route, whole, shard):
    source = busy(backend, heads=whole)
    for heads in (range(2), range(2, 4)):
        to = Cache(backend, heads=shard, journal=3, layout="kv")
        move(route, source, [1, 2], to, [0, 3], heads=heads)
        to.run("decode", [0, 3], [1, 1], accepted=[0, 2])
        to.check()


@every_route
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_shards_join_with_their_drafts(backend, route, rule):
    to = Cache(backend, rule, heads=(2, 4), journal=4)
    to.run("decode", [0, 3], [2, 3])
    for heads in (range(2, 4), range(2)):
        move(route, busy(backend, rule), [1, 2], to, [0, 3], write_heads=heads)
    to.run("decode", [0, 3], [1, 1], accepted=[0, 2])
    to.check()


@every_route
@pytest.mark.parametrize("journal", [0, 4])
def test_heads_that_are_not_written_lose_nothing(backend, route, journal):
    source, to = busy(backend, heads=(2, 4)), Cache(backend, heads=(3, 6), journal=journal)
    to.run("decode", [0], [3])
    move(route, source, [2], to, [0], accepted=[2], heads=range(2), write_heads=range(2, 4))
    to.check()


def test_drafts_of_some_heads_leave_the_other_states_alone():
    source, to = busy(CPU, conv=0), Cache(CPU, heads=(2, 4), journal=4, conv=0)
    to.run("decode", [0], [3])
    move("copy", source, [2], to, [0], write_heads=range(2))
    to.check()


@every_route
@pytest.mark.parametrize(("conv", "rolling"), [(4, False), (4, True), (2, True)])
def test_accepted_picks_from_a_slot_table(backend, route, conv, rolling):
    source = Cache(backend, conv=conv, rolling=rolling, entries=conv + 1 if rolling else None)
    to = Cache(backend, conv=conv, entries=3)
    source.run("verify", [[3, 0, 2]], [3])
    move(route, source, [[3, 0, 2]] * 3 + [[-1] * 3], to, [4, 1, 0, 2], accepted=[1, 2, 3, 0])
    to.run("decode", [4, 1, 0], [1, 1, 1])
    to.check()


@every_route
def test_a_flattened_slot_table_takes_its_rolling_history_along(route):
    source, to = (Cache(CPU, rolling=True, entries=5) for _ in range(2))
    source.run("verify", [[3, 0, 2]], [3])
    move(route, source, [3, 0, 2], to, [1, 2, 4])
    last = Cache(CPU, journal=2)
    move(route, to, [[1, 2, 4]], last, [0], accepted=[3])
    last.check()
    with pytest.raises(ValueError, match="cannot hold the 5 entries of the rolling history"):
        transfer(route, source, [3, 0, 2], Cache(CPU, entries=5), [1, 2, 4])


@every_route
def test_entries_past_the_widest_window_are_left_alone(route):
    source, to = Cache(CPU, entries=6), Cache(CPU, entries=5)
    spare = to.pool.history[..., 3:].clone()
    move(route, source, [0], to, [1])
    assert same_bits(to.pool.history[..., 3:], spare)
    to.check()


@every_route
@pytest.mark.parametrize("null_zero", [False, True])
def test_padding_is_skipped_and_is_never_an_error(backend, route, null_zero):
    source, to = busy(backend, null_zero=null_zero), Cache(backend, null_zero=null_zero)
    null = 0 if null_zero else -1
    move(route, source, [null, 1, 2, 2, -(2**31), null], to, [3, 3, null, null, 99, null])
    move(route, source, [null, 1], to, [1, null], accepted=[99, 99])
    move(route, source, [], to, [])
    to.check()


def test_a_pool_of_no_slots_serves_padding():
    journal = fd.Journal(fd.StatePool.zeros(0, 2, key_dim=4, value_dim=4), rule="gdn")
    padding = torch.tensor([-1])
    fd.copy_slots(journal, padding, padding)
    assert not fd.export_slots(journal, padding)["live"].any()


@pytest.mark.parametrize("seed", range(4))
def test_random_moves_among_calls(backend, seed):
    draw = random.Random(seed)
    rule = draw.choice(RULES)
    caches = [Cache(backend, rule, journal=size, layout=layout) for size, layout in ((3, "vk"), (5, "kv"), (0, "vk"))]
    for _ in range(4 if backend.interpreted else 25):
        source, to = draw.choice(caches), draw.choice(caches)

        def counts(slots, source=source):
            is_journal = source.state is not source.pool
            return [draw.randrange(len(source.model[slot])) for slot in slots] if is_journal else None

        slots = draw.sample(range(SLOTS), 3)
        phase = draw.choice(["decode", "verify"]) if counts(slots) else "decode"
        source.run(phase, slots, [draw.randint(1, 3) for _ in slots], accepted=counts(slots))
        slots, write_slots = draw.choices(range(-1, SLOTS), k=3), draw.sample(range(-1, SLOTS), 3)
        accepted = counts(slots) if to.state is to.pool or draw.random() < 0.3 else None
        move(draw.choice(["copy", "export", "import"]), source, slots, to, write_slots, accepted=accepted)
    for cache in caches:
        cache.check()


@every_route
def test_slots_beyond_2_to_the_31_elements(backend, route):
    small = Cache(backend, state_dtype=torch.bfloat16)
    tensor, history = small.pool.tensor, small.pool.history
    pages = tensor.new_empty(4100, 2**19)  # each holds a state and then a history
    states, windows = pages[:, : tensor[0].numel() + history[0].numel()].tensor_split([tensor[0].numel()], dim=1)
    large = copy.copy(small)
    large.state = fd.StatePool(states.view(-1, *tensor.shape[1:]), history=windows.view(-1, *history.shape[1:]))
    bystanders = [0, 2, 3, 4, 4095, 4096]
    pages[bystanders] = 7.0
    transfer(route, small, [1], large, [4099])
    transfer(route, large, [4099], large, [4098])
    transfer(route, large, [4098], small, [0])
    assert same_bits(states[4099], tensor[1].flatten())
    assert (pages[bystanders] == 7).all()
    small.model[0] = small.model[1]
    small.check()


# Bad values. Row 0 is always good, and reads slot 1 of a `busy` journal.

BAD_VALUES = {
    "slot": ({"slots": [1, SLOTS]}, "slots names a slot past the end of the pool in row 1"),
    "largest_slot": ({"slots": [1, 2**31 - 1]}, "slots names a slot past the end of the pool in row 1"),
    "write_slot": ({"write_slots": [3, SLOTS]}, "slots names a slot past the end of the pool in row 1"),
    "repeat": ({"slots": [1, 0, 3], "write_slots": [3, 1, 1]}, "row 1 write a slot that is written twice"),
    "too_many_accepted": ({"accepted": [0, 4]}, "accepted is out of range in row 1"),
    "negative_accepted": ({"accepted": [0, -1]}, "accepted is out of range in row 1"),
    "no_journal": ({"journal": 0}, "row 1 .* drafts"),
    "small_journal": ({"journal": 2}, "row 1 .* drafts"),
    "drafts_of_other_heads": ({"write_heads": range(2), "write_slots": [3, 4]}, "row 1 .* drafts"),
}


def bad_move(backend, journal=4, **arguments):
    to = Cache(backend, journal=journal, heads=(2, 4) if "write_heads" in arguments else (1, 2))
    if journal:
        to.run("verify", [4], [2])
    return {"source": busy(backend), "slots": [1, 2], "to": to, "write_slots": [3, 0]} | arguments


@pytest.mark.parametrize("route", ["copy", "export", "import"])
@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_raises_on_a_cpu_before_anything_changes(route, name):
    changes, message = BAD_VALUES[name]
    arguments = bad_move(CPU, **changes)
    guards = Unchanged(arguments["source"]), Unchanged(arguments["to"])
    with pytest.raises(ValueError, match=message):
        transfer(route, **arguments)
    for guard in guards:
        guard.check()


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_on_a_device_skips_its_row_and_is_reported_later(backend, name, monkeypatch):
    changes, message = BAD_VALUES[name]
    arguments = bad_move(backend, **changes)
    if backend.device == "cpu":
        mailbox = faults.Mailbox(torch.device("cpu"))
        monkeypatch.setattr(faults, "report", lambda fault, rows, **_: mailbox.post(rows * fault.value))
    move("copy", **arguments, skipped=[1, 2])
    with pytest.raises(ValueError, match=f"in an earlier call, .*{message}"):
        if backend.device == "cpu":
            mailbox.raise_report()
        else:
            torch.cuda.synchronize()
            transfer("copy", arguments["source"], [1], arguments["source"], [0])
    arguments["to"].check()
    arguments["source"].check()


@pytest.mark.parametrize("count", [0, 4])
def test_accepted_must_name_a_column_of_a_slot_table(count):
    cache = Cache(CPU)
    with pytest.raises(ValueError, match="accepted is out of range in row 0"):
        transfer("copy", cache, [[1, 2, 3]], cache, [0], accepted=[count])


def test_heads_with_another_tree_of_drafts_are_refused():
    source, to = busy(CPU), Cache(CPU, heads=(2, 4), journal=4)
    to.run("verify", [0], [3], parents=[[-1, 0, 0]])
    with pytest.raises(ValueError, match="drafts"):
        transfer("copy", source, [2], to, [0], write_heads=range(2))


# No sync. Meta tensors have no values, so any read raises.


def meta_pool(rolling=False):
    history = torch.zeros(SLOTS, 2 * 2 * 16 + 4 * 8, 5 if rolling else 3, device="meta")
    return fd.StatePool(torch.zeros(SLOTS, 4, 8, 16, device="meta"), history=history, rolling=rolling)


def meta_calls():
    slots, table = (torch.zeros(shape, dtype=torch.int32, device="meta") for shape in ((2,), (2, 3)))
    journal = fd.Journal(meta_pool(), rule="kda")
    blank = fd.export_slots(Cache(CPU, "kda", heads=(2, 4)).state, torch.tensor([0, 1]))
    drafts = fd.export_slots(busy(CPU, "kda", heads=(2, 4)).state, torch.tensor([1, 2]))
    return {
        "pool": lambda: fd.copy_slots(meta_pool(), slots, slots),
        "table": lambda: fd.copy_slots(meta_pool(rolling=True), table, slots, to=journal, accepted=slots),
        "drafts": lambda: fd.copy_slots(journal, slots, slots),
        "settled": lambda: fd.copy_slots(journal, slots, slots, to=meta_pool(), accepted=slots),
        "heads": lambda: fd.copy_slots(journal, slots, slots, heads=range(2), write_heads=range(2, 4)),
        "export": lambda: fd.export_slots(journal, slots, accepted=slots),
        "import": lambda: fd.import_slots(journal, slots, blank),
        "import_drafts": lambda: fd.import_slots(journal, slots, drafts),
    }


def test_moves_read_no_value_back_and_first_raise_what_was_reported(monkeypatch):
    monkeypatch.setattr(faults, "_mailboxes", {})
    for call in meta_calls().values():
        call()
        faults.mailbox(torch.device("meta")).words[0] = fd.Fault.SLOT << faults.ROW_BITS | 7
        with pytest.raises(ValueError, match=r"in an earlier call, .* row 7"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("settle", [False, True], ids=["pending", "settled"])
def test_a_captured_copy_serves_new_slots(backend, settle):
    source, to = busy(backend), Cache(backend, journal=3, layout="kv")
    slots, write_slots, accepted = (source.tensor([-1, -1, -1]) for _ in range(3))

    def call():
        fd.copy_slots(source.state, slots, write_slots, to=to.state, accepted=accepted if settle else None)

    call()
    with syncs_forbidden():
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    for tensor, values in ((slots, [1, 2, -1]), (write_slots, [0, 3, 4]), (accepted, [0, 2, 0])):
        tensor.copy_(source.tensor(values))
    graph.replay()
    to.model[0], to.model[3] = source.model[1], [source.kept(2, 2)] if settle else source.model[2]
    to.check()


# The format


def test_an_export_is_only_as_large_as_its_slots():
    cache = busy(CPU, journal=64, heads=(2, 4), state_dtype=torch.bfloat16, layout="kv")
    exported = fd.export_slots(cache.state, torch.tensor([2, -1, 1, 4]), heads=range(2, 4))
    channels = 2 * 16 + 2 * 8
    assert {name: (list(tensor.shape), tensor.dtype) for name, tensor in exported.items()} == {
        "version": ([], torch.int32),
        "live": ([4], torch.bool),
        "states": ([4, 2, 8, 16], torch.bfloat16),
        "history": ([4, channels, 3], torch.bfloat16),
        "draft_counts": ([4], torch.int32),
        "draft_parents": ([4], torch.int32),
        "draft_keys": ([4, 2, 16], torch.float32),
        "draft_updates": ([4, 2, 8], torch.float32),
        "draft_log2_decays": ([4, 2, 1], torch.float32),
        "draft_inputs": ([4, channels], torch.bfloat16),
    }
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in exported.values())
    assert exported["draft_parents"].tolist() == [-1, 0, 1, -1]
    assert not exported["states"][1].any() and not exported["history"][1].any()
    assert fd.export_slots(cache.state, torch.tensor([1])).keys() == {"version", "live", "states", "history"}


def test_an_export_passes_through_safetensors():
    safetensors = pytest.importorskip("safetensors.torch")
    source, to = busy(CPU), Cache(CPU, journal=3)
    stored = safetensors.save(fd.export_slots(source.state, torch.tensor([1, 2])) | {"tokens": torch.arange(3)})
    fd.import_slots(to.state, torch.tensor([4, 0]), safetensors.load(stored))
    to.model[4], to.model[0] = source.model[1:3]
    to.check()


@pytest.mark.parametrize("accepted", range(4))
def test_a_stored_export_of_version_1_opens(accepted):
    """Its rows are a plain slot, padding, and a tree of drafts. The reference gave the `expected` entries."""
    stored = pytest.importorskip("safetensors.torch").load_file(GOLDEN)
    cache = Cache(CPU, dims=(4, 2), journal=5, layout="kv")
    fd.import_slots(cache.state, torch.tensor([3, 2, 1]), stored)
    memories = [Memory(*pair) for pair in zip(stored["expected_states"], stored["expected_windows"], strict=True)]
    cache.model[3], cache.model[1] = memories[:1], memories[1:]
    cache.check([accepted] * SLOTS)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"version": torch.tensor(2), "states": None}, ValueError, "version 2, .* reads version 1"),
        ({"version": None}, ValueError, "lacks the entry 'version'"),
        ({"draft_counts": None}, ValueError, "lacks the entry 'draft_counts'"),
        ({"draft_inputs": None}, ValueError, "lacks the entry 'draft_inputs'"),
        ({"history": None}, ValueError, "lacks the entry 'history'"),
        ({"states": torch.zeros(2, 2, 8, 16).double()}, TypeError, r"exported\['states'\] must be a tensor of"),
        ({"live": torch.ones(3).bool()}, ValueError, r"exported\['live'\] must have shape \[2\]"),
        ({"draft_counts": torch.tensor([-1, 4]).int()}, ValueError, "draft_counts'] must be from 0 to 64"),
        ({"draft_counts": torch.tensor([0, 2]).int()}, ValueError, r"draft_parents'\] must have shape \[2\]"),
        ({"draft_parents": torch.tensor([-1, 1, 0]).int()}, ValueError, "neither -1 nor an earlier draft"),
        ({"draft_log2_decays": torch.zeros(3, 2, 4)}, ValueError, "1 or 16 decays"),
        ({"draft_log2_decays": torch.zeros(3, 2, 16)}, ValueError, "journal for gdn, but exported is for another"),
    ],
)
def test_a_damaged_export_is_refused(changes, error, message):
    cache = busy(CPU)
    exported, guard = fd.export_slots(cache.state, torch.tensor([1, 2])) | changes, Unchanged(cache)
    with pytest.raises(error, match=message):
        fd.import_slots(cache.state, torch.tensor([0, 3]), {n: t for n, t in exported.items() if t is not None})
    guard.check()


# Bad arguments


@every_route
@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ({"dims": (8, 16)}, {}, "has K = 8 and V = 16, but .* has 16 and 8"),
        ({"heads": (1, 2)}, {}, "takes 2 value heads, but .* gives 4"),
        ({"heads": (1, 4)}, {}, "history has 64 channels for these heads, but .* has 96"),
        ({"conv": 0}, {}, "must have a history exactly when"),
        ({"conv": 3}, {}, "history has 2 entries, but .* has 3"),
        ({"rule": "kda"}, {}, "journal for kda, but .* another rule"),
        ({}, {"heads": range(1, 3)}, "^heads must be whole groups of the 2 value heads"),
        ({}, {"heads": range(2, 5)}, "^heads must be one or more consecutive value heads out of 4"),
        ({}, {"write_heads": range(0, 4, 2)}, "^write_heads must be one or more consecutive"),
        ({}, {"write_heads": range(0)}, "^write_heads must be one or more consecutive"),
    ],
)
def test_another_geometry_is_refused(route, destination, options, message):
    source, to = busy(CPU, heads=(2, 4)), Cache(CPU, **{"heads": (2, 4), "journal": 4} | destination)
    guard = Unchanged(to)
    with pytest.raises(ValueError, match=message):
        transfer(route, source, [2], to, [0], **options)
    guard.check()


def test_bad_arguments_are_named():
    journal, pool, one = Cache(CPU, journal=4).state, Cache(CPU).state, torch.tensor([1])
    expanded = fd.StatePool(pool.tensor, history=pool.history[:1].expand(SLOTS, -1, -1))
    odd = fd.StatePool(pool.tensor, history=pool.history[:, 1:])
    for changes, error, message in [
        ({"state": pool.tensor}, TypeError, "state must be a flashdelta.StatePool or Journal"),
        ({"to": pool.tensor}, TypeError, "to must be a flashdelta.StatePool or Journal"),
        ({"to": meta_pool()}, ValueError, "to is on device meta"),
        ({"to": expanded}, ValueError, "to.history must not be an expanded view"),
        ({"state": odd, "heads": range(1)}, ValueError, "heads needs a history of 2 H K"),
        ({"slots": [1]}, TypeError, "slots must be a torch.Tensor"),
        ({"slots": one.float()}, TypeError, "slots must have dtype int32 or int64"),
        ({"slots": one.to("meta")}, ValueError, "slots is on device meta"),
        ({"slots": one[None], "accepted": one}, ValueError, r"slots must have shape \[N\]"),
        ({"write_slots": one.repeat(2)}, ValueError, r"write_slots must have shape \[1\]"),
        ({"accepted": one[0]}, ValueError, r"accepted must have shape \[1\]"),
        ({"state": pool, "accepted": one}, ValueError, "accepted needs a slot table"),
        ({"state": pool, "slots": one[None]}, ValueError, "accepted must be given with a slot table"),
        ({"heads": (0, 2)}, TypeError, "heads must be a range"),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            fd.copy_slots(**{"state": journal, "slots": one, "write_slots": one} | changes)
    with pytest.raises(ValueError, match=r"^slots must have shape \[1\]"):
        fd.import_slots(pool, one.repeat(2), fd.export_slots(pool, one))
    with pytest.raises(TypeError, match=r"^exported must be a dict"):
        fd.import_slots(pool, one, pool.tensor)


def test_a_pool_s_journal_is_found_without_being_named():
    case = make_case(lengths=[2, 1], slots=[1, 2], journal=4)
    journal = case["state"]
    fd.decode(**case)
    expected = fd.export_slots(journal, torch.tensor([1]))
    fd.copy_slots(journal.pool, torch.tensor([1]), torch.tensor([2]), to=fd.StatePool(journal.pool.tensor))
    assert journal.marks[:, 0, KEPT].tolist() == [0, 0b11, 0, 0]
    assert same_bits(journal.pool.tensor[2:3], expected["states"])


@pytest.mark.parametrize("route", ["copy", "export"])
@pytest.mark.parametrize("g", [-2.5e-4, -1.5e-3])  # the second moves an entry by three quarters of a unit
def test_tokens_that_are_folded_into_16_bits_keep_their_slow_decay(route, g):
    case, slot = make_case(lengths=[2], dims=(128, 128), state_dtype=torch.bfloat16, journal=4), torch.tensor([1])
    states = case["state"].pool.tensor.fill_(1)
    fd.decode(**case | {"g": torch.full_like(case["g"], g), "beta": torch.zeros_like(case["beta"])})
    fd.copy_slots(case["state"], slot, slot + 1)
    moved = states[2] if route == "copy" else fd.export_slots(case["state"], slot)["states"]
    assert 1 - moved.double().mean().item() == pytest.approx(-2 * g, rel=0.1)
