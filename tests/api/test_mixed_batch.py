"""Prompts, one-token rows and drafts in one prefill, and batches of many rows."""

import dataclasses

import pytest
import torch
from cases import LAYER, RULES, fork, indices, make_case, pool_of, slot_table, take_tokens, with_checkpoints
from harness import Backend, Kernel, assert_close, assert_same_buffers, same_bits, syncs_forbidden
from variants import FUSED

import flashdelta as fd
from flashdelta.backends.gpu import routes
from flashdelta.tools.checking.cases import offsets
from flashdelta.tools.checking.hostile import check_hostile

pytestmark = [pytest.mark.emulated, pytest.mark.sampled]

LENGTHS = [3, 35, 1, 0, 2, 1, 5]
IS_DRAFT = [True, False, False, True, True, True, False]
FORMS = ("table", "rolling", "journal")


def mixed(prefill, form, rule="gdn", *, lengths=LENGTHS, is_draft=IS_DRAFT, **options):
    rows = len(lengths)
    if form == "journal":
        options = {"journal": 3, "accepted": [0] * rows} | options
    else:
        options = {"slots": slot_table(rows, 3), "accepted": [1 + row % 3 for row in range(rows)]} | options
    if form == "rolling":
        options |= {"rolling": True, "entries": 5}
    if "shape" not in options or len(options["shape"]) == 1:
        options["lengths"] = lengths
    return prefill.case(rule, is_draft=is_draft, pool_slots=3 * rows + 5, **LAYER | options)


@pytest.fixture
def few_rows_are_many(monkeypatch):
    """The stand-ins for a card are too slow for batches as large as those that get claims."""
    monkeypatch.setattr(routes, "MANY_ROWS", 2)
    monkeypatch.setattr(routes, "FEWEST_ROWS_TO_SORT", 2)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_row_in_any_order(prefill, form, rule):
    has_state = [True, True, True, True, False, True, False]
    prefill.check(mixed(prefill, form, rule, shape=(52,), has_state=has_state))


def test_rows_resume_over_the_drafts_of_the_last_batch(prefill):
    case = mixed(prefill, "journal", lengths=[3, 2, 3, 2], is_draft=[True] * 4)
    prefill.check(case)
    later = mixed(prefill, "journal", lengths=[20, 1, 2, 0], is_draft=[False, False, True, True], accepted=[2, 2, 1, 1])
    prefill.check(later | {"state": case["state"]})


@pytest.mark.parametrize("rule", RULES)
def test_one_token_rows_go_to_the_ring_until_it_fills_or_they_are_marked(prefill, rule):
    first = mixed(prefill, "journal", rule, lengths=[1, 2, 1, 1], is_draft=[False, True, False, False])
    journal, slots = first["state"], first["slots"].tolist()
    assert prefill.changed_slots(first) == set()
    routing = {"accepted": [0, 2, 0, 0], "flush": [False, False, True, False]}
    second = mixed(prefill, "journal", rule, lengths=[1, 1, 1, 9], is_draft=[False] * 4, **routing)
    assert prefill.changed_slots(second | {"state": journal}) == set(slots[1:])


@pytest.mark.parametrize("reason", ["invariant", "checkpoints"])
def test_one_token_rows_that_stay_with_the_prompts_are_written(prefill, reason):
    case = mixed(prefill, "journal", lengths=[1, 20], is_draft=[False, False])
    case = case | {"batch_invariant": True} if reason == "invariant" else with_checkpoints(case, [[-1], [-1]], every=1)
    assert prefill.changed_slots(case) == set(case["slots"].tolist())


@pytest.mark.parametrize("form", FORMS)
def test_only_prompts_save_checkpoints(prefill, form):
    case = mixed(prefill, form, lengths=[2, 1, 19, 1], is_draft=[True, False, False, False])
    prefill.check(with_checkpoints(case, [[13], [14], [15], [16]], positions=[[1], [1], [7], [2]]))


@pytest.mark.emulated
@pytest.mark.parametrize("form", ["table", "journal"])
def test_drafts_may_be_trees(prefill, form):
    parents = [[-1, 0, 0], [7, 7, 7], [-1, -1, 1]]
    prefill.check(mixed(prefill, form, lengths=[3, 9, 3], is_draft=[True, False, True], parents=parents))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokens", [1, 3, 5])
def test_a_batch_that_is_not_packed(prefill, form, tokens):
    prefill.check(mixed(prefill, form, shape=(2, tokens), lengths=[tokens] * 2, is_draft=[False, True]))


def test_drafts_and_one_token_rows_are_not_rounded_as_prompts_are(prefill):
    case = mixed(prefill, "table", lengths=[2, 20, 1], is_draft=[True, False, False])
    steps = fork(case) | {"slots": case["slots"] * indices(case, [[1], [-1], [1]])}
    del steps["is_draft"]
    prefill.run(case), prefill.switch("verify").run(steps)
    written = [*case["slots"][0, :2].tolist(), case["slots"][2, 0].item()]
    assert_close(case["state"].tensor[written], steps["state"].tensor[written].double(), 1e-5, "states")


@pytest.mark.parametrize("form", FORMS)
def test_bad_values_harm_no_other_row(prefill, form):
    check_hostile(prefill, mixed(prefill, form, lengths=[2, 5, 1], is_draft=[True, False, False]))


@pytest.mark.parametrize(
    ("table", "checkpoint"),
    [([[1, 2, 3], [2, 5, 6]], 7), ([[1, 2, 3], [4, 5, 6]], 2), ([[1, 2, 3], [4, 5, 6]], 1)],
    ids=["a_prompt_s_slot", "a_checkpoint", "a_checkpoint_over_a_source"],
)
def test_a_slot_that_drafts_share_with_a_prompt_is_reported(prefill, table, checkpoint):
    case = mixed(prefill, "table", lengths=[2, 6], is_draft=[True, False], slots=table, accepted=[1, 1])
    with pytest.raises(ValueError, match="slot"):
        prefill.run(with_checkpoints(case, [[-1], [checkpoint]], positions=[[0], [3]])), prefill.wait()
        fd.raise_faults()


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_row_leaves_the_slot_of_drafts_alone(prefill, form):
    slots = [1, 1] if form == "journal" else [[1, 2, 3]] * 2
    routing = {"slots": slots, "accepted": [1, 1], "has_state": [False, True]}
    prefill.check(mixed(prefill, form, lengths=[0, 2], is_draft=[False, True], **routing))


@pytest.mark.parametrize("off", ["conv", "norm"])
def test_with_a_fusion_off(prefill, off):
    prefill.check(mixed(prefill, "rolling"), fusions=fd.Fusions(**{off: False}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": [1, 2], "accepted": None}, "^is_draft needs a slot table"),
        ({"write_slots": [1, 2]}, "^write_slots cannot be combined with is_draft"),
        ({"is_draft": [True]}, r"^is_draft must have shape \[2\]"),
        ({"is_draft": None, "slots": [1, 2], "accepted": None, "parents": [[-1], [-1]]}, "^parents needs is_draft"),
        ({"is_draft": None, "slots": [1, 2], "accepted": None, "flush": [True, False]}, "^flush needs is_draft"),
        ({"flush": [True, False]}, "^flush needs a Journal"),
    ],
)
def test_bad_arguments_are_named(change, message):
    options = {"is_draft": [True, False], "slots": slot_table(2, 3), "accepted": [1, 1], "pool_slots": 7}
    with pytest.raises(ValueError, match=message):
        fd.prefill(**make_case(lengths=[2, 9], **options | change))


@pytest.mark.parametrize("state", ["pool", "tensor", None])
@pytest.mark.parametrize("rule", RULES)
def test_a_plain_prefill_with_one_token_rows(prefill, few_rows_are_many, rule, state):
    layer = LAYER | {"conv": 0} if state == "tensor" else LAYER
    prefill.check(prefill.case(rule, shape=(60,), cu_seqlens=[2, 3, 4, 40, 40, 41, 55], state=state, **layer))


def test_bad_values_among_many_rows(kernel, few_rows_are_many):
    check_hostile(kernel, kernel.case(lengths=[1, kernel.length(18), 1], **LAYER))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_one_token_row_is_a_decode_unless_its_bits_must_be_a_prompt_s(prefill, few_rows_are_many, batch_invariant):
    if prefill.backend.name == "torch":
        pytest.skip("it has no kernels to choose from")
    case = prefill.case(lengths=[1, 20], write_slots=[2, -1], **LAYER)
    alone = take_tokens(fork(case), slice(1)) | {"slots": case["slots"][:1], "write_slots": None}
    out = prefill.run(case, batch_invariant=batch_invariant).out
    if batch_invariant:
        expected = prefill.run(alone, cu_seqlens=case["cu_seqlens"][:2], batch_invariant=True)
    else:  # a row that is handed over runs fused, and another kernel would sum in another order
        expected = prefill.switch("decode").run(alone, cu_seqlens=None, fusions=FUSED)
    assert same_bits(out[:1], expected.out)
    assert_same_buffers(case, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_graph_replays_with_other_kinds_of_row(prefill, form):
    case = mixed(prefill, form, shape=(52,))
    prefill.call(fork(case))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), syncs_forbidden():
        out = prefill.call(case).out
    case["cu_seqlens"].copy_(indices(case, offsets([30, 1, 2, 3, 9, 0, 1])))
    case["is_draft"].copy_(indices(case, [0, 0, 1, 1, 0, 0, 1]))
    eager = fork(case)
    graph.replay()
    assert same_bits(out, prefill.check(eager).out)
    assert same_bits(pool_of(case["state"]).tensor, pool_of(eager["state"]).tensor)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_and_bound_call_gives_the_same_bits(form):
    case = mixed(Kernel(Backend("torch", "cpu"), "prefill"), form)
    plain, norm = fork(case), case.pop("norm")
    fixed = {name: case.pop(name) for name in ("state", "gates", "conv")}
    bound = fd.bind(fd.prefill, norm=dataclasses.replace(norm, gate=None), **fixed)
    out = torch.compile(lambda: bound(**case, gate=norm.gate).out, backend="aot_eager", fullgraph=True)()
    assert same_bits(out, fd.prefill(**plain).out)
    assert same_bits(pool_of(fixed["state"]).tensor, pool_of(plain["state"]).tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_thousands_of_short_rows_around_a_long_one(kernel):
    lengths = torch.randint(4, (1500,), generator=torch.Generator().manual_seed(0)).tolist()
    lengths[1100] = 300
    kernel.check(kernel.case(shape=(sum(lengths) + 70,), cu_seqlens=offsets(lengths), heads=(1, 1), **LAYER))
