"""Which calls share a plan, which plans are kept, and that a plan is right at every count of rows and tokens."""

import random

import pytest
import torch
from cases import LAYER, fork, make_case, slot_table
from harness import assert_same_bits, assert_same_buffers

import flashdelta as fd
from flashdelta.backends.gpu.program import Program
from flashdelta.backends.gpu.runner import staged_views
from flashdelta.runtime import plans
from flashdelta.runtime.dispatch import BACKENDS
from flashdelta.tools.inspection.calls import received

HOPPER = fd.Device(arch="sm_90")
MODEL = {"heads": (16, 32), "dims": (128, 128), "dtype": torch.bfloat16, "dense": True, "device": "meta", **LAYER}
FORMS = {
    "packed prefill": ("prefill", lambda rows, length: {"lengths": [length] * rows}),
    "batched prefill": ("prefill", lambda rows, length: {"shape": (rows, length)}),
    "decode": ("decode", lambda rows, _: {"shape": (rows,)}),
    "verify": ("verify", lambda rows, length: {"shape": (rows, 2 + length % 3), "slots": slot_table(rows, 4)}),
}


@pytest.fixture
def built(monkeypatch):
    """The phase of each plan that is built."""
    phases, build = [], plans._build
    monkeypatch.setattr(plans, "_build", lambda *call: phases.append(call[1].options.phase) or build(*call))
    return phases


@pytest.fixture
def idle_card(monkeypatch):
    """Takes every device for an H100 that runs nothing. Gives the programs loaded, and the last call's numbers."""
    programs, latest = [], []
    monkeypatch.setattr(fd.Device, "of", lambda _: HOPPER)
    monkeypatch.setattr(Program, "load", lambda program, *_, **__: programs.append(program) or remember)

    def remember(numbers, *_):
        latest[:] = numbers

    return programs, latest


def test_20000_token_counts_take_one_plan_and_a_few_programs(built, idle_card):
    case = make_case(lengths=[20_001], pool_slots=3, **MODEL)
    tokens, gate = [case.pop(name) for name in ("q", "k", "v", "g", "beta")], case["norm"].gate
    rows = {name: case.pop(name) for name in ("cu_seqlens", "slots")}
    call = fd.bind(fd.prefill, **case | {"norm": fd.GatedNorm(case["norm"].weight)})
    for count in range(2, 20_002):
        call(*(tensor[:count] for tensor in tokens), gate=gate[:count], out=gate[:count], **rows)
    assert built == ["prefill"]
    assert len(idle_card[0]) <= 3  # too few tokens for two lanes, too few to gain from them, and the split


@pytest.mark.parametrize("name", ["sm90", "triton"])
@pytest.mark.parametrize("form", FORMS)
def test_a_plan_launches_what_a_program_built_for_these_very_counts_would(built, idle_card, name, form):
    (phase, sized), draw = FORMS[form], random.Random(0)
    for _ in range(40):
        rows, length = int(2 ** draw.uniform(1, 9)), int(2 ** draw.uniform(1, 13))
        case = make_case(**sized(rows, length), pool_slots=3000, **MODEL)
        getattr(fd, phase)(**case, backend=name)
        x, problem = received(lambda case=case: getattr(fd, phase)(**case))
        assert tuple(idle_card[1]) == BACKENDS[name].program(staged_views(x, problem)[0], HOPPER).numbers
    assert built == [phase]


@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize("state", ["pool", "plain"])
def test_a_plan_gives_the_same_bits_at_other_counts(kernel, state):
    if kernel.phase == "verify" and state == "plain":
        state = "pool"
    options = {"pool_slots": 9, **LAYER} if state == "pool" else {"state": "tensor"}
    for lengths in ([3, 2], [kernel.length(35), 1, 4], [2, 2]):
        case = kernel.case(lengths=lengths, **options)
        twin = fork(case)
        resized = kernel.check(case)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(plans, "_kind", plans._kind.__wrapped__)
            assert_same_bits(kernel.run(twin), resized)
        assert_same_buffers(case, twin)


@pytest.mark.parametrize("name", ["k", "v", "g", "beta", "slots", "has_state", "cu_seqlens"])
def test_a_known_plan_does_not_let_one_tensor_have_another_count(name):
    fd.prefill(**make_case(lengths=[3, 2, 2], has_state=[True] * 3, pool_slots=9))
    case = make_case(lengths=[3, 2, 2, 4], has_state=[True] * 4, pool_slots=9)
    with pytest.raises(ValueError, match="must have shape"):
        fd.prefill(**case | {name: case[name][:-1]})


@pytest.mark.parametrize("name", ["k", "v", "g", "beta"])
@pytest.mark.parametrize("shape", [(3, 4), (4, 3), (2, 6)])
def test_a_known_plan_does_not_let_one_tensor_have_another_batch(name, shape):
    fd.prefill(**make_case(shape=(2, 5), dense=True, pool_slots=9))
    case, other = (make_case(shape=each, dense=True, pool_slots=9) for each in ((3, 6), shape))
    with pytest.raises(ValueError, match="must have shape"):
        fd.prefill(**case | {name: other[name]})


def test_a_known_plan_keeps_the_limits_on_counts():
    def without_slots(rows):
        return make_case(shape=(rows,), slots=[0] * rows, pool_slots=3) | {"slots": None}

    fd.decode(**without_slots(3))
    with pytest.raises(ValueError, match="3 slots for 4 sequences"):
        fd.decode(**without_slots(4))
    packed = make_case(lengths=[3, 3], state="tensor") | {"state": None}
    fd.prefill(**packed)
    with pytest.raises(ValueError, match="cu_seqlens"):
        fd.prefill(**packed | {"cu_seqlens": packed["cu_seqlens"][:0]})
    fd.verify(**make_case(shape=(2, 3), slots=slot_table(2, 3), pool_slots=9))
    with pytest.raises(ValueError, match="room for at most 3"):
        fd.verify(**make_case(shape=(2, 4), slots=slot_table(2, 3), pool_slots=9))


def test_more_tokens_can_bring_out_into_an_input():
    case = make_case(lengths=[8], dense=True)
    memory = case["v"].new_zeros(14, *case["v"].shape[1:])

    def call(count):
        tokens = {name: case[name][:count] for name in ("q", "k", "g", "beta")}
        offsets = case["cu_seqlens"].clamp(max=count)
        return fd.prefill(**case | tokens | {"v": memory[6:][:count], "out": memory[:count], "cu_seqlens": offsets})

    call(4), call(6)
    with pytest.raises(ValueError, match="out must not share memory with v"):
        call(7)


def test_a_batch_with_gaps_does_not_take_a_dense_one_s_plan(prefill):
    prefill.check(prefill.case(shape=(2, 5), dense=True))
    case = prefill.case(shape=(2, 5), dense=True)
    prefill.check(case | {name: case[name][:, :3] for name in ("q", "k", "v", "g", "beta")})


def test_the_plans_that_were_used_last_are_kept(built):
    def call(width, **options):
        vectors, gates = torch.zeros(2, 1, width)[..., :2], torch.zeros(2, 1)
        fd.decode(vectors, vectors, vectors, gates, gates, **options)

    others = [(width, None) for width in range(3, plans.MAX_PLANS_OF_A_KIND + 9)]
    others += [(2, scale) for scale in range(1, plans.MAX_KINDS + 9)]
    for width, scale in others:
        call(2), call(width, scale=scale)
    assert len(built) == 1 + len(others)
    call(3), call(2, scale=1)
    assert len(built) == 3 + len(others)
