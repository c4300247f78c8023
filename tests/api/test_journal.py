"""Drafts without snapshots, and deferred writes. Every check also fills the spare records with NaN."""

import dataclasses
import gc
import math
import random

import pytest
import torch
from cases import (
    LAYER,
    RULES,
    chain,
    fork,
    indices,
    make_case,
    map_tokens,
    random_tree,
    short_id,
    take_tokens,
    token_inputs,
    with_checkpoints,
)
from harness import DECODE_TOLERANCE, Backend, Kernel, assert_close, assert_same_bits, same_bits

import flashdelta as fd
from flashdelta.spec.journal import DRAFTS, KEPT, START

pytestmark = pytest.mark.sampled


class Requests:
    """A journal, and checked calls on it with new inputs each time."""

    def __init__(self, backend, rule="gdn", *, capacity=4, slots=(3, 1), tolerance=None, **options):
        self.backend, self.rule, self.tolerance, self.calls = backend, rule, tolerance, 0
        self.options = {"pool_slots": 5, "slots": list(slots), "journal": capacity, **options}
        self.journal = Kernel(backend, "verify").case(rule, lengths=[0] * len(slots), **self.options)["state"]

    def case(self, phase, lengths, **options):
        self.calls += 1
        case = Kernel(self.backend, phase).case(self.rule, lengths=lengths, seed=self.calls, **self.options | options)
        return case | {"state": self.journal}

    def check(self, phase, lengths, **options):
        return Kernel(self.backend, phase).check(self.case(phase, lengths, **options), tolerance=self.tolerance).out

    def commit(self, **lists):
        Kernel(self.backend, "verify").check_commit(self.journal, tolerance=self.tolerance or DECODE_TOLERANCE, **lists)

    def states(self):
        return self.journal.pool.tensor.clone()

    def written(self, phase, lengths, **options):
        """`check`, and say whose states it wrote."""
        before = self.states()
        self.check(phase, lengths, **options)
        return [slot for slot in self.options["slots"] if not same_bits(self.states()[slot], before[slot])]

    def pending(self):
        """Each slot's drafts, negated, or if it has none, its kept tokens."""
        return [
            -drafts or kept for kept, drafts in zip(self.kept(), self.journal.marks[:, 0, DRAFTS].tolist(), strict=True)
        ]

    def kept(self):
        return [(bits % 2**64).bit_count() for bits in self.journal.marks[:, 0, KEPT].tolist()]


@pytest.mark.emulated
@pytest.mark.parametrize("layer", [{}, LAYER], ids=["plain", "layer"])
@pytest.mark.parametrize("rule", RULES)
def test_commit_folds_in_the_accepted_drafts(backend, rule, layer):
    requests = Requests(backend, rule, slots=[3, 1, 0], **layer)
    before = requests.states()
    requests.check("verify", [4, 3, 2])
    assert same_bits(requests.states(), before)
    requests.commit(slots=[3, 1, 0], accepted=[4, 1, 0])
    assert same_bits(requests.states()[0], before[0])
    assert requests.pending() == [0] * 5


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_the_next_verify_resumes_after_them(backend, rule):
    requests = Requests(backend, rule, **LAYER)
    requests.check("verify", [4, 2], accepted=[3, 99])  # nothing is pending, so the counts are ignored
    requests.check("verify", [2, 3], accepted=[3, 0])
    requests.check("verify", [1, 0], accepted=[2, 1])
    assert requests.pending() == [0, 1, 0, -1, 0]


@pytest.mark.emulated
def test_a_commit_without_counts_leaves_drafts_pending(backend):
    requests = Requests(backend, **LAYER)
    requests.check("verify", [4, 0])
    requests.check("decode", [0, 2], slots=[-1, 1])
    requests.commit()
    assert requests.pending() == [0, 0, 0, -4, 0]
    requests.check("verify", [2, 1], accepted=[3, 0])


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_resuming_over_drafts_without_a_count_is_reported_and_loses_none(backend, phase):
    requests = Requests(backend, slots=[3, 1, 0], **LAYER)
    requests.check("verify", [2, 0, 1])
    assert not requests.check(phase, [1, 2, 0])[0].any()
    assert (requests.pending()[3], requests.pending()[0]) == (-2, -1)
    requests.commit(slots=[3, 0], accepted=[2, 1])


def test_a_second_commit_does_nothing(backend):
    requests = Requests(backend, **LAYER)
    requests.check("verify", [2, 1])
    requests.commit(accepted=[4, 1, 0, 2, 0])
    committed = requests.states()
    requests.commit(accepted=[4, 1, 0, 2, 0])
    assert same_bits(requests.states(), committed)


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["verify", "decode", "commit"])
@pytest.mark.parametrize("count", [-1, 3, 2**31 - 1])
def test_a_count_beyond_the_pending_drafts_makes_its_row_null(backend, phase, count):
    requests = Requests(backend, **LAYER)
    requests.check("verify", [2, 2])
    if phase == "commit":
        requests.commit(slots=[3, 1], accepted=[count, 2])
    else:
        assert not requests.check(phase, [1, 1], accepted=[count, 2])[0].any()
    assert requests.pending()[3] == -2
    requests.commit(slots=[3], accepted=[2])


def test_null_and_over_long_rows_leave_their_drafts_pending(backend):
    requests = Requests(backend, slots=[3, 1, 0, 9], null_zero=True, **LAYER)
    requests.check("verify", [2, 1, 1, 1])
    requests.check("verify", [5, 1, 1, 1], slots=[3, -1, 0, 5], accepted=[1] * 4)
    assert requests.pending() == [0, -1, 0, -2, 0]
    requests.commit(slots=[-1, 0, 5, 3, 1], accepted=[1] * 5)


@pytest.mark.emulated
@pytest.mark.parametrize("rule", RULES)
def test_a_tree_commits_the_path_to_the_last_accepted_node(backend, rule):
    requests = Requests(backend, rule, capacity=6, **LAYER)
    trees = {"parents": [[-1, 0, 0, 1, 2, 4], [-1, -1, 0, 1, 9, 9]]}
    requests.check("verify", [6, 4], **trees)
    requests.check("verify", [5, 2], accepted=[6, 4], **trees)
    requests.commit(slots=[3, 1], accepted=[5, 2])


@pytest.mark.emulated
@pytest.mark.parametrize("capacity", [4, 12])
@pytest.mark.parametrize("phase", ["verify", "decode"])
def test_a_chain_may_follow_a_tree(backend, phase, capacity):
    requests = Requests(backend, capacity=capacity, **LAYER)
    requests.check("verify", [4, 3], parents=[[-1, 0, 0, 2], [-1, -1, 1, 0]])
    requests.check(phase, [1, 2], accepted=[4, 3])


@pytest.mark.emulated
def test_a_bad_parent_keeps_the_earlier_drafts(backend):
    requests = Requests(backend, **LAYER)
    requests.check("verify", [2, 1], parents=[chain(4)] * 2)
    requests.check("verify", [3, 2], parents=[[-1, 0, 2, 0], chain(4)], accepted=[2, 1])
    assert requests.pending() == [0, -2, 0, -2, 0]


@pytest.mark.sweep
@pytest.mark.heavy
@pytest.mark.emulated
@pytest.mark.parametrize("parents", [None, [random_tree(64), chain(64)]], ids=["chain", "tree"])
def test_the_64th_draft_can_be_accepted(backend, parents):
    requests = Requests(backend, capacity=64, parents=parents, **LAYER)
    requests.check("verify", [64, 64])
    requests.check("verify", [9, 33], accepted=[64, 63])
    requests.commit(slots=[3, 1], accepted=[9, 33])


@pytest.mark.emulated
@pytest.mark.parametrize("poison", [1e4, math.nan])
@pytest.mark.parametrize(
    ("rule", "capacity", "parents", "kept"),
    [("gdn", 4, None, [0, 1]), ("gdn", 8, None, [0, 1]), ("kda", 8, [[-1, 0, 0, 1]], [0, 2])],
    ids=["flushed", "chain", "tree"],
)
def test_rejected_drafts_have_no_effect(verify, rule, capacity, parents, kept, poison):
    case = verify.case(rule, lengths=[4], journal=capacity, parents=parents, **LAYER)
    results = []
    for is_poisoned in (False, True):
        trial = map_tokens(fork(case), torch.clone)
        for tensor in token_inputs(trial).values() if is_poisoned else ():
            tensor[[draft for draft in range(4) if draft not in kept]] = poison
        first = verify.run(trial).out[kept]
        second = verify.run(case | {"state": trial["state"], "accepted": indices(case, [kept[-1] + 1])})
        fd.commit(trial["state"], backend=verify.backend.name)
        results.append([first, second.out, trial["state"].pool.tensor, trial["state"].pool.history])
    assert all(map(same_bits, *results))


@pytest.mark.emulated
@pytest.mark.parametrize("layer", [{}, LAYER], ids=["plain", "layer"])
@pytest.mark.parametrize("rule", RULES)
def test_decode_writes_a_state_only_when_its_journal_fills(backend, rule, layer):
    requests = Requests(backend, rule, capacity=3, **layer)
    writes = [requests.written("decode", lengths) for lengths in ([1, 2], [1, 0], [1, 1], [1, 1])]
    assert writes == [[], [], [3, 1], []]
    requests.commit()


@pytest.mark.emulated
@pytest.mark.parametrize("layer", [{}, LAYER], ids=["plain", "layer"])
@pytest.mark.parametrize("rule", RULES)
def test_a_verify_writes_a_state_only_when_its_ring_has_no_room(backend, rule, layer):
    requests = Requests(backend, rule, capacity=7, max_drafts=3, heads=(1, 2), **layer)
    writes = [requests.written("verify", [3, 3], accepted=[3, 1]) for _ in range(7)]
    assert writes == [[], [], [3], [], [3], [1], [3]]
    assert requests.journal.marks[[3, 1], 0, START].tolist() == [18 % 10, 5]
    requests.commit(slots=[3, 1], accepted=[2, 3])


@pytest.mark.emulated
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.float16], ids=short_id)
@pytest.mark.parametrize("rule", RULES)
def test_single_tokens_go_round_the_ring(backend, rule, state_dtype):
    tolerance = DECODE_TOLERANCE + (state_dtype != torch.float32) * torch.finfo(state_dtype).eps / 2
    options = {"capacity": 3, "max_drafts": 1, "heads": (1, 2), "state_dtype": state_dtype, "tolerance": tolerance}
    requests = Requests(backend, rule, **options, **LAYER)
    requests.check("decode", [1, 0])
    writes = [requests.written("decode", None, shape=(2,)) for _ in range(7)]
    assert writes == [[], [3], [1], [], [3], [1], []]
    requests.check("verify", None, shape=(2, 1))
    requests.check("decode", None, shape=(2,), accepted=[1, 0])
    requests.commit()


@pytest.mark.emulated
@pytest.mark.heavy
@pytest.mark.parametrize("rule", RULES)
def test_a_long_ring_is_read_a_tile_at_a_time(backend, rule):
    requests = Requests(backend, rule, capacity=64, max_drafts=20, **LAYER)
    requests.check("decode", [15, 33])
    for _ in range(3):
        requests.check("decode", None, shape=(2,))
    tree = [-1, *[0] * 18, 3]
    assert not requests.written("verify", [20, 20], parents=[tree, [-1] * 20])
    assert requests.written("verify", [20, 11], accepted=[20, 19]) == [1]
    requests.check("decode", [6, 1], accepted=[19, 11])
    assert requests.kept() == [0, 12, 0, 46, 0]
    requests.commit()


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["verify", "decode"])
def test_a_marked_row_writes_its_state(backend, phase):
    requests = Requests(backend, capacity=8, slots=[3, 1, 0], **LAYER)
    requests.check("verify", [2, 2, 2])
    assert requests.written(phase, [1, 1, 0], accepted=[2, 1, 1], flush=[True, False, True]) == [3, 0]
    assert (requests.kept()[3], requests.kept()[0]) == (0, 0)
    requests.check("decode", [1, 1, 1], accepted=[1, 0, 0])


@pytest.mark.emulated
def test_a_commit_without_counts_writes_the_tokens_before_the_drafts(backend):
    requests = Requests(backend, capacity=8, **LAYER)
    requests.check("verify", [3, 2])
    requests.check("verify", [2, 3], accepted=[2, 2])
    requests.commit()
    assert (requests.kept(), requests.pending()) == ([0] * 5, [0, -3, 0, -2, 0])
    requests.check("decode", [1, 1], accepted=[1, 3])


@pytest.mark.emulated
def test_keys_are_recorded_once_for_a_group_of_heads(backend):
    requests = Requests(backend, capacity=8, heads=(2, 4))
    Kernel(backend, "verify").run(requests.case("verify", [2, 1]))
    assert requests.journal.keys[3, :, 0].any(-1).tolist() == [True, True, False, False]


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["verify", "decode"])
def test_a_call_that_groups_its_heads_otherwise_flushes(backend, phase):
    requests = Requests(backend, capacity=8, heads=(2, 2))
    requests.check("decode", [2, 0])
    assert requests.written(phase, [1, 1], heads=(1, 2)) == [3]
    assert requests.written("decode", [1, 1], accepted=[1, 1]) == [3, 1][phase == "decode" :]


@pytest.mark.parametrize("max_drafts", [0, 5, 2.0])
def test_max_drafts_lies_within_the_capacity(max_drafts):
    with pytest.raises(ValueError, match=r"^max_drafts must be from 1 to the capacity, 4"):
        make_case(shape=(1,), journal=4, max_drafts=max_drafts)


@pytest.mark.parametrize("capacity", [1, 4])
def test_a_decode_longer_than_the_journal_writes_its_state(backend, capacity):
    requests = Requests(backend, capacity=capacity, **LAYER)
    requests.check("decode", [1, 0])
    requests.check("decode", [6, 4])
    assert requests.pending() == [0] * 5


@pytest.mark.emulated
def test_deferred_decodes_and_drafts_take_turns(backend):
    requests = Requests(backend, capacity=8, **LAYER)
    requests.check("decode", [2, 1])
    requests.check("verify", [3, 2], accepted=[0, 77])  # deferred tokens are kept whatever the count
    requests.check("decode", [1, 1], accepted=[2, 0])
    requests.check("decode", [1, 2], accepted=[-5, 1])
    requests.commit(slots=[1], accepted=[0])
    assert requests.pending() == [0, 0, 0, 6, 0]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rule", "dtype", "state_dtype", "layout"),
    [
        ("gdn", torch.bfloat16, torch.bfloat16, "vk"),
        ("kda", torch.float16, torch.float16, "vk"),
        ("gdn2", torch.float32, torch.float32, "kv"),
    ],
    ids=short_id,
)
def test_dtypes_and_layouts(backend, rule, dtype, state_dtype, layout):
    # Records made from an unrounded state are replayed on the rounded one, which the model starts from.
    tolerance = DECODE_TOLERANCE + torch.finfo(state_dtype).eps / 2
    requests = Requests(backend, rule, dtype=dtype, state_dtype=state_dtype, layout=layout, tolerance=tolerance)
    requests.check("decode", [2, 1])
    requests.check("verify", [3, 1])
    requests.commit(slots=[3, 1], accepted=[2, 1])


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("heads", [(2, 4), (1, 3)], ids=str)
def test_grouped_heads_share_their_recorded_inputs(backend, heads):
    requests = Requests(backend, slots=[3], heads=heads, **LAYER)
    requests.check("verify", [3])
    requests.check("verify", [2], accepted=[2])
    requests.check("decode", [1], accepted=[1])
    requests.check("decode", [1])
    requests.commit(slots=[3])


@pytest.mark.gpu
def test_a_shared_journal_does_not_race_on_a_full_card(backend):
    requests = Requests(backend, slots=range(48), pool_slots=48, heads=(16, 32), **LAYER)
    draw = random.Random(0)
    for phase, length in (("verify", 4), ("verify", 4), ("decode", 1), ("decode", 2), ("decode", 2), ("verify", 4)):
        requests.check(phase, [length] * 48, accepted=[draw.randint(0, 4) for _ in range(48)])
    requests.commit(accepted=[3] * 48)


@pytest.mark.emulated
@pytest.mark.parametrize("then", ["verify", "decode", "prefill"])
@pytest.mark.parametrize("first", ["verify", "decode"])
def test_a_reused_slot_forgets_what_was_pending(backend, first, then):
    requests = Requests(backend, **LAYER)
    requests.check(first, [2, 2])
    for tensor in (requests.journal.pool.tensor, requests.journal.pool.history):
        tensor[3] = math.nan
    requests.check(then, [1, 1], has_state=[False, True], accepted=[99, 1])
    requests.commit(slots=[3, 1], accepted=[1, 1])


@pytest.mark.parametrize("slots", [[3, -1, 5, 2**31 - 1], None], ids=["some", "all"])
def test_reset_drops_what_is_pending(backend, slots):
    requests = Requests(backend, slots=[3, 4], **LAYER)
    requests.check("decode", [2, 1])
    requests.journal.reset(None if slots is None else torch.tensor(slots, device=backend.device))
    assert requests.pending() == [0, 0, 0, 0, int(slots is not None)]
    for slot in slots or range(5):
        requests.journal.forget(slot)
    requests.check("decode", [1, 1])


@pytest.mark.emulated
def test_a_prefill_folds_in_deferred_tokens_and_accepted_drafts(backend):
    requests = Requests(backend, **LAYER)
    requests.check("decode", [2, 1], slots=[3, 4])
    requests.check("verify", [4, 1], slots=[1, 0])
    requests.check("prefill", [18, 3], accepted=[77, 3])
    assert requests.pending() == [-1, 0, 0, 0, 1]


@pytest.mark.parametrize(("accepted", "left"), [([2, 2], 0), ([2, 1], 0), ([3, 3], -2)], ids=["same", "apart", "bad"])
def test_forks_of_one_slot_must_accept_alike(backend, accepted, left):
    requests = Requests(backend, **LAYER)
    requests.check("verify", [2, 1])
    out = requests.check("prefill", [2, 3], slots=[3, 3], write_slots=[0, 2], accepted=accepted)
    assert (requests.pending()[3], bool(out[2:].any())) == (left, accepted == [2, 2])


@pytest.mark.emulated
def test_an_empty_row_forks_what_is_settled_and_leaves_drafts_pending(backend):
    requests = Requests(backend, **LAYER)
    requests.check("decode", [2, 1])
    requests.check("verify", [2, 1])
    requests.check("prefill", [0, 0, 2], slots=[3, 3, 4], write_slots=[3, 0, 4])
    pool = requests.journal.pool
    assert same_bits(pool.tensor[0], pool.tensor[3]) and same_bits(pool.history[0], pool.history[3])
    assert (requests.pending()[0], requests.pending()[3]) == (0, -2)
    requests.check("decode", [1, 1], slots=[3, 0], accepted=[2, 0])


def wrapped(requests):
    """The journal's pool, as a caller who never saw the journal would wrap it."""
    return dataclasses.replace(requests.journal.pool)


@pytest.mark.emulated
@pytest.mark.parametrize("pending", ["decode", "verify"])
def test_a_checkpoint_from_another_state_starts_with_an_empty_journal(prefill, pending):
    requests = Requests(prefill.backend, **LAYER)
    requests.check(pending, [2, 1], slots=[2, 4])
    # The earlier column to name a position is not written, and so keeps its records.
    case = prefill.case(lengths=[16], **LAYER)
    saved = fd.Checkpoints(indices(case, [[4, 2]]), positions=indices(case, [[16, 16]]), pool=wrapped(requests))
    prefill.check(case | {"checkpoints": saved})
    assert (requests.pending()[2], abs(requests.pending()[4])) == (0, 1)
    requests.journal.forget(2)
    requests.check("decode", [1, 1], slots=[2, 4], accepted=[0, 1])


@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_a_call_on_the_pool_itself_keeps_its_journal_true(backend, phase):
    requests, kernel = Requests(backend, **LAYER), Kernel(backend, phase)
    requests.check("decode", [2, 1])
    routing = {"slots": [[3, 1]]} if phase == "verify" else {"slots": [3], "write_slots": [1]}
    case = requests.case(phase, [2], **routing)
    flushed = fork(case)["state"]
    fd.commit(flushed, backend=backend.name)
    expected = kernel.check(case | {"state": dataclasses.replace(flushed.pool, tensor=flushed.pool.tensor.clone())})
    result = kernel.run(case | {"state": (pool := wrapped(requests))})
    assert_same_bits(result._replace(state=pool.tensor), expected)
    assert requests.pending() == [0] * 5


def test_part_of_a_journal_s_pool_is_refused_and_the_rest_of_its_buffer_is_not():
    case = make_case(lengths=[16], pool_slots=6)
    states = case["state"].tensor
    journal = fd.Journal(fd.StatePool(states[:4]), rule="gdn")
    assert fd.Journal(journal.pool, rule="gdn").nbytes  # one that comes and goes does not hide it
    with pytest.raises(ValueError, match=r"^state is part of a pool that a journal wraps"):
        fd.decode(**case | {"state": fd.StatePool(states[:3])})
    outside = case | {"state": fd.StatePool(states[4:])}
    with pytest.raises(ValueError, match="checkpoints is part of a pool that a journal wraps"):
        fd.prefill(**outside, checkpoints=fd.Checkpoints(indices(case, [[0]]), pool=fd.StatePool(states[2:4])))
    fd.prefill(**outside)


def test_a_call_on_the_pool_itself_reports_pending_drafts():
    case = make_case(lengths=[2], journal=4)
    fd.verify(**case)
    with pytest.raises(ValueError, match=r"^accepted must be given: row 0"):
        fd.decode(**case | {"state": case["state"].pool})
    pool = case.pop("state").pool
    fd.decode(**case, state=pool)  # the journal is gone


@pytest.mark.sweep
def test_a_prefill_clears_the_slots_that_it_overwrites(prefill):
    requests = Requests(prefill.backend, **LAYER)
    requests.check("decode", [2, 1], slots=[0, 4])
    prefill.check(with_checkpoints(requests.case("prefill", [18, 3], write_slots=[3, 0]), [[4], [-1]]))
    assert requests.pending() == [0] * 5


def test_prefills_may_fork_from_a_slot_with_deferred_tokens(backend):
    requests = Requests(backend, **LAYER)
    requests.check("decode", [2, 1])
    requests.check("prefill", [2, 3], slots=[3, 3], write_slots=[0, 2])


@pytest.mark.parametrize(
    "routing",
    [
        {"slots": [-1, 0], "write_slots": [3, 2]},
        {"slots": [3, 0], "write_slots": [99, 2]},
        {"slots": [0, 3], "cu_seqlens": [0, 2, 99]},
        {"slots": [0, 2], "checkpoint_slots": [[3], [1]]},
    ],
    ids=["null_read", "write_outside", "bad_offsets", "skipped_checkpoints"],
)
def test_a_prefill_keeps_the_drafts_of_slots_that_it_does_not_use(backend, routing):
    requests, routing = Requests(backend, **LAYER), dict(routing)
    requests.check("verify", [2, 2])
    saved, case = routing.pop("checkpoint_slots", None), requests.case("prefill", [2, 3])
    case |= {name: indices(case, values) for name, values in routing.items()}
    Kernel(backend, "prefill").check(with_checkpoints(case, saved) if saved else case)
    assert requests.journal.marks[[3, 1], 0, DRAFTS].tolist() == [2, 2]


def test_a_prefill_refuses_a_journal_that_its_steps_could_not_use():
    case = make_case("gdn", lengths=[3], journal=4, **LAYER)
    with pytest.raises(ValueError, match=r"^conv must be given"):
        fd.prefill(**case | {"conv": None})
    with pytest.raises(ValueError, match="another rule"):
        fd.prefill(**case | {"state": fd.Journal(case["state"].pool, rule="kda")})


@pytest.mark.parametrize("rule", RULES)
def test_the_torch_back_end_reads_and_writes_the_same_records(backend, rule):
    if backend.name == "torch":
        pytest.skip("this is the other side of the test")
    requests, other = Requests(backend, rule, **LAYER), Backend("torch", backend.device)
    requests.check("verify", [3, 2])
    Kernel(other, "verify").check(requests.case("verify", [2, 3], accepted=[2, 2]))
    requests.commit(slots=[3, 1], accepted=[1, 3])


@pytest.mark.parametrize("rule", RULES)
def test_nine_drafts_cost_less_than_half_a_state(rule):
    journal = make_case(rule, lengths=[1], heads=(16, 32), dims=(128, 128), conv=4, journal=9)["state"]
    states = journal.pool.tensor.nbytes
    assert journal.nbytes == sum(t.untyped_storage().nbytes() for t in journal.tensors)
    assert states + journal.pool.history.nbytes + journal.nbytes < 1.5 * states


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("rule", RULES)
def test_replay_does_not_build_up_error(verify, rule):
    steps = 8192 if verify.on_card else 1024
    accepted = torch.randint(0, 5, (steps,), generator=torch.Generator().manual_seed(0))
    stream = verify.case(rule, shape=(1, int(accepted.sum()) + 4), heads=(1, 1), journal=16)
    stream["k"] = stream["k"][:, :1] + 0.3 * stream["k"]
    stream["g"].fill_(-1e-3)
    plain = take_tokens(fork(stream), slice(None), slice(-4))
    plain["state"] = plain["state"].pool
    expected_out, expected_state = fd.reference(**plain)
    decoded = verify.switch("decode").run(plain, out=torch.empty_like(plain["v"], dtype=torch.float32))

    is_kept = torch.arange(4) < accepted[:, None]
    drafts = take_tokens(stream, 0, (accepted.cumsum(0) - accepted)[:, None] + torch.arange(4))
    for name in "qkv":
        drafts[name][~is_kept] = 1e4
    out = torch.empty_like(drafts["v"], dtype=torch.float32)
    counts = indices(stream, [[count, 0, 0, 0] for count in (0, *accepted.tolist())])[:, :1]  # every row aligned
    for step in range(steps):
        verify.call(take_tokens(drafts, slice(step, step + 1)), accepted=counts[step], out=out[step : step + 1])
    fd.commit(stream["state"], slots=stream["slots"], accepted=counts[-1], backend=verify.backend.name)

    assert_close(stream["state"].pool.tensor[1], expected_state[1], DECODE_TOLERANCE, "state")
    for replayed, direct, expected in zip(
        *(t.chunk(4) for t in (out[is_kept], decoded.out[0], expected_out[0])), strict=True
    ):
        assert_close(replayed, expected, DECODE_TOLERANCE, "out")
        assert (replayed - expected).norm() <= 3 * (direct - expected).norm()


def test_a_call_on_a_journal_s_pool_hands_back_no_state():
    case = make_case(shape=(2,), journal=4)
    fd.decode(**case)
    assert fd.decode(**case | {"state": case["state"].pool}).state is None


def test_a_bound_call_keeps_its_journal_in_force():
    case = make_case(shape=(2,), journal=4)
    twin, tokens = fork(case), [case[name] for name in ("q", "k", "v", "g", "beta")]
    pool, step = case["state"].pool, fd.bind(fd.decode, state=case.pop("state"))
    step(*tokens, slots=case["slots"]), fd.decode(**twin)
    gc.collect()
    assert same_bits(fd.decode(**case, state=pool).out, fd.decode(**twin | {"state": twin["state"].pool}).out)


def test_a_second_journal_neither_hides_nor_drops_pending_tokens():
    case = make_case(shape=(2,), journal=4)
    twin, first = fork(case), case["state"]
    fd.decode(**case), fd.decode(**twin)
    second = fd.Journal(first.pool, rule="gdn")
    with pytest.raises(ValueError, match="tokens pending in an earlier one"):
        fd.decode(**case | {"state": second})
    assert same_bits(
        fd.decode(**case | {"state": first.pool}).out, fd.decode(**twin | {"state": twin["state"].pool}).out
    )
    fd.decode(**case | {"state": second})


def test_a_journal_that_another_has_replaced_is_refused():
    case = make_case(shape=(2,), journal=4)
    first, slots = case["state"], case["slots"]
    step = fd.bind(fd.decode, state=first)
    second = fd.Journal(first.pool, rule="gdn")
    fd.commit(first)
    fd.decode(**case | {"state": second})
    calls = (
        lambda: fd.decode(**case),
        lambda: step(*(case[name] for name in ("q", "k", "v", "g", "beta")), slots=slots),
        lambda: fd.commit(first),
        lambda: fd.export_slots(first, slots),
    )
    for call in calls:
        with pytest.raises(ValueError, match="a later Journal has taken over"):
            call()


def test_a_journal_that_is_rebound_loses_no_token_unasked():
    case = make_case(shape=(2,), journal=4)
    twin = fork(case)
    fd.decode(**case)
    case["state"] = fd.Journal(case["state"].pool, rule="gdn")
    gc.collect()
    with pytest.raises(ValueError, match="tokens pending in an earlier one"):
        fd.decode(**case)
    case["state"].reset()
    assert same_bits(fd.decode(**case).out, fd.decode(**twin).out)


def test_a_reset_takes_no_mask():
    with pytest.raises(TypeError, match="slots must be a tensor of int32 or int64"):
        make_case(shape=(2,), journal=4)["state"].reset(torch.tensor([False, False, True]))


def test_the_reference_takes_no_journal():
    with pytest.raises(TypeError, match="state must be a StatePool or a tensor"):
        fd.reference(**make_case(shape=(2,), journal=4))
