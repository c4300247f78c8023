"""Steps over the caller's own rings of records, as vLLM's replay pages and SGLang's buffers hold them."""

import dataclasses
import random

import pytest
import torch
from cases import LAYER, RULES, fork, indices, make_case, short_id, take_tokens, with_records, with_wide_indices
from harness import DECODE_TOLERANCE, Kernel, assert_close, assert_same_buffers, same_bits

import flashdelta as fd
from flashdelta.tools.checking.hostile import check_hostile

pytestmark = pytest.mark.sampled

ROLLING = LAYER | {"rolling": True, "entries": 6}


@pytest.mark.emulated
@pytest.mark.parametrize("layer", [{}, LAYER], ids=["plain", "layer"])
@pytest.mark.parametrize("rule", RULES)
def test_a_decode_records_its_token_until_the_ring_fills_or_it_is_marked(decode, rule, layer):
    case = decode.case(rule, shape=(4,), heads=(1, 2), flush=[False, False, True, False], **layer)
    assert decode.changed_slots(with_records(case, 6, counts=[0, 5, 2, 4], starts=[3, 2, 5, 4])) == {3, 2}


@pytest.mark.emulated
@pytest.mark.parametrize("cumulative", [False, True])
def test_a_decode_of_several_tokens(decode, cumulative):
    case = decode.case(lengths=[3, 0, 11, 2], has_state=[True, True, True, False])
    case = with_records(case, 24, counts=[4, 2, 12, 0], starts=[19, 0, 5, 1], cumulative=cumulative)
    assert decode.changed_slots(case) == {1}


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=short_id)
@pytest.mark.parametrize("layer", [{}, ROLLING | {"accepted": [1, 4, 2, 3]}], ids=["plain", "rolling"])
def test_a_verify_over_replay_pages(verify, layer, dtype):
    flush = [False, False, True, True]
    case = verify.case(lengths=[4, 3, 2, 1], heads=(1, 2), state_dtype=dtype, flush=flush, **layer)
    cursors = {"counts": [4, 6, 3, 0], "starts": [7, 11, 0, 12]}
    assert verify.changed_slots(with_records(case, 13, capacity=8, dtype=dtype, cumulative=True, **cursors)) == {3, 2}


@pytest.mark.emulated
@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_sixteen_bit_records_beside_an_fp32_state(backend, phase):
    kernel = Kernel(backend, phase)
    case = kernel.case("kda", shape=(2, 1))
    kernel.check(with_records(case, 12, capacity=8, counts=[7, 3], starts=[9, 0], dtype=torch.float16))


@pytest.mark.emulated
@pytest.mark.parametrize("parents", [None, [[-1, 0, 0, 1]] * 3], ids=["chain", "tree"])
@pytest.mark.parametrize("rule", RULES)
def test_without_counts_drafts_are_recorded_and_the_pool_is_only_read(verify, rule, parents):
    case = verify.case(rule, lengths=[4, 4, 2], heads=(1, 2), slots=[1, 1, -1], parents=parents, norm="silu")
    assert not verify.changed_slots(with_records(case, 4, rows=[2, 0, 2], shares_keys=False))


@pytest.mark.emulated
@pytest.mark.parametrize("parents", [None, [[-1, 0, 0, 1, 1, 4, 2, 6, 6, 0, 9]] * 4], ids=["chain", "tree"])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "apart"])
def test_a_history_gets_the_window_after_each_draft(verify, parents, fused):
    routing = {"slots": [1, 1, -1, 2], "has_state": [True, False, True, True], "fusions": fd.Fusions(conv=fused)}
    case = verify.case(lengths=[11, 2, 3, 1], heads=(1, 2), parents=parents, **routing, **LAYER)
    case = with_records(case, 12, rows=[2, 0, 1, 3], shares_keys=False)
    blank = case["records"].history.clone()
    assert not verify.changed_slots(case)
    assert (case["records"].history != blank).any((2, 3)).sum(1).tolist() == [2, 0, 11, 1, 0]


@pytest.mark.emulated
@pytest.mark.parametrize("parents", [None, [[-1, 0, 0, 2, 1]] * 2], ids=["chain", "tree"])
@pytest.mark.parametrize("dims", [(128, 128), (96, 192)], ids=short_id)
def test_a_history_may_have_its_entries_innermost_and_a_chains_windows_may_overlap(verify, parents, dims):
    case = verify.case(lengths=[5, 2], heads=(1, 2), dims=dims, parents=parents, channels_last=False, **LAYER)
    case = with_records(case, 5, rows=[1, 0])
    if parents is None:
        rings, places, channels, window = (history := case["records"].history).shape
        inputs = history.new_full((rings, channels, places + window - 1), 7.0)
        case["records"] = dataclasses.replace(case["records"], history=inputs.unfold(2, window, 1).transpose(1, 2))
    verify.check(case)


@pytest.mark.emulated
def test_a_history_is_optional_and_its_rings_follow_the_slots_by_default(verify):
    case = with_records(verify.case(lengths=[3, 2], **LAYER), 3)
    verify.check(case)
    verify.check(case | {"records": dataclasses.replace(case["records"], history=None)})


@pytest.mark.emulated
def test_a_record_holds_a_unit_key_and_the_log_decay(verify):
    case = with_records(verify.case(shape=(1, 2), heads=(1, 2)), 2, rows=[0], shares_keys=False)
    verify.check(case)
    keys = torch.nn.functional.normalize(case["k"][0].double(), dim=-1).expand(-1, 2, -1)
    assert_close(case["records"].keys[0].transpose(0, 1), keys, DECODE_TOLERANCE)
    assert_close(case["records"].decays[0].T, case["g"][0], DECODE_TOLERANCE)


@pytest.mark.emulated
def test_records_may_lie_by_token_and_then_by_head(verify):
    case = with_records(verify.case("kda", lengths=[3, 2], heads=(2, 2)), 9, capacity=6, counts=[5, 2], starts=[7, 1])
    records = case["records"]
    rings = {name: getattr(records, name) for name in ("updates", "keys", "decays")}
    by_token = {name: ring.transpose(1, 2).contiguous().transpose(1, 2) for name, ring in rings.items()}
    verify.check(with_wide_indices(case | {"records": dataclasses.replace(records, **by_token)}))


@pytest.mark.emulated
def test_an_engine_that_moves_its_own_cursor_follows_the_reference(verify):
    capacity, width, places, draw = 6, 3, 10, random.Random(0)
    accepted = [draw.randint(1, width) for _ in range(verify.size(40, interpreted=8))]
    stream = verify.case(shape=(1, sum(accepted) + width), heads=(1, 2), conv=4, rolling=True, entries=2 + width)
    expected, _ = fd.reference(**stream)
    stream = with_records(stream, places, capacity=capacity, counts=[0], starts=[0], cumulative=True)
    records, done, previous = stream["records"], 0, 1
    for count in accepted:
        step = take_tokens(stream, slice(None), slice(done, done + width))
        out = verify.run(step, accepted=indices(stream, [previous])).out
        assert_close(out[0], expected[0, done : done + width], DECODE_TOLERANCE)
        if records.counts + width > capacity:
            records.starts.add_(records.counts).remainder_(places)
            records.counts.zero_()
        records.counts.add_(count)
        done, previous = done + count, count


@pytest.mark.emulated
@pytest.mark.parametrize("field", ["rows", "starts", "counts"])
@pytest.mark.parametrize("value", [-1, 10, 2**31 - 1])
@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_a_cursor_out_of_range_makes_its_row_null(backend, phase, field, value):
    kernel = Kernel(backend, phase)
    case = kernel.case(lengths=[1, 2], accepted=[1, 2], **ROLLING)
    case = with_records(case, 10, capacity=6, counts=[2, 5], starts=[9, 1], rows=[1, 0])
    getattr(case["records"], field)[0] = value
    assert not kernel.check(case).out[0].any()


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("phase", ["decode", "verify"])
def test_hostile_indices_harm_no_other_row(backend, phase):
    kernel = Kernel(backend, phase)
    case = kernel.case(lengths=[2, 1, 3], accepted=[1, 2, 4], **ROLLING)
    case = with_records(case, 10, capacity=6, counts=[2, 5, 0], starts=[9, 1, 4], rows=[1, 0, 2])
    check_hostile(kernel, with_wide_indices(case))


@pytest.mark.slow
def test_hostile_indices_harm_no_other_rows_history(verify):
    check_hostile(verify, with_wide_indices(with_records(verify.case(lengths=[2, 1, 3], **LAYER), 3, rows=[1, 0, 2])))


@pytest.mark.emulated
@pytest.mark.parametrize("routing", [{"rows": [1, 0, 1]}, {}], ids=["rows", "slots"])
def test_rows_that_share_a_ring_are_reported(verify, routing):
    case = with_records(verify.case(lengths=[1, 1, 2], slots=[1, 2, 1]), 2, **routing)
    if verify.refuses_at_once:
        with pytest.raises(ValueError, match="rows 0 and 2 both write slot 1"):
            verify.run(case)
    else:
        verify.run(case)
        assert verify.reported().fault == fd.Fault.SHARED_SLOT


@pytest.mark.parametrize("phase", ["decode", "verify"])
@pytest.mark.parametrize("how", ["bound", pytest.param("compiled", marks=pytest.mark.slow)])
def test_bound_and_compiled_calls_take_records(phase, how):
    case = with_records(make_case(lengths=[2, 1], flush=[False, True]), 9, capacity=6, counts=[2, 3], starts=[8, 1])
    twin, call = fork(case), getattr(fd, phase)
    expected = call(**twin)
    if how == "bound":
        result = fd.bind(call, state=case["state"])(**{name: case[name] for name in case.keys() - {"state"}})
    else:
        result = torch.compile(lambda: call(**case), fullgraph=True, backend="aot_eager")()
    assert same_bits(*((result, expected) if phase == "verify" else (result.out, expected.out)))
    assert_same_buffers(case, twin)


def changed(**fields):
    def change(case):
        made = {name: value(case["records"]) if callable(value) else value for name, value in fields.items()}
        return {"records": dataclasses.replace(case["records"], **made)}

    return change


BAD_CALLS = {
    "type": (lambda case: {"records": ()}, TypeError, "records must be a flashdelta.Records"),
    "not_a_tensor": (changed(keys=None), TypeError, "keys must be a torch.Tensor"),
    "axes": (changed(keys=lambda r: r.keys[0]), ValueError, "records.keys must have shape"),
    "heads": (changed(keys=lambda r: r.keys.repeat(1, 3, 1, 1)), ValueError, "records.keys must have q's 1 heads"),
    "places": (changed(updates=lambda r: r.updates[:, :, 1:]), ValueError, "records.updates must have shape"),
    "rule": (changed(decays=lambda r: r.decays[..., None]), ValueError, "records.decays must have shape"),
    "dtypes": (changed(updates=lambda r: r.updates.half()), TypeError, "records.updates must have the dtype"),
    "decay_dtype": (changed(decays=lambda r: r.decays.half()), TypeError, "records.decays must have dtype"),
    "expanded": (changed(decays=lambda r: r.decays[:1].expand_as(r.decays)), ValueError, "records.decays must not be"),
    "transposed": (changed(keys=lambda r: r.keys.mT.contiguous().mT), ValueError, "records.keys must be contiguous"),
    "unaligned": (
        changed(keys=lambda r: torch.nn.functional.pad(r.keys, (1, 3))[..., 1:-3]),
        ValueError,
        "records.keys must start each record at a multiple of 16",
    ),
    "few_rings": (
        changed(keys=lambda r: r.keys[:2], updates=lambda r: r.updates[:2], decays=lambda r: r.decays[:2]),
        ValueError,
        "records.rows must be given",
    ),
    "counts": (changed(counts=lambda r: r.counts[:1]), ValueError, "records.counts must have shape"),
    "no_counts": (changed(counts=None), ValueError, "starts and capacity need counts"),
    "capacity": (changed(capacity=10), ValueError, "records.capacity must be at most 9"),
    "no_capacity": (changed(capacity=0), ValueError, "capacity must be from 1 to 64"),
    "no_room": (changed(capacity=8), ValueError, "q has 2 tokens a row, but the records have room"),
    "tree": (lambda case: {"parents": indices(case, [[-1, 0]] * 2)}, ValueError, "parents cannot be combined"),
    "table": (lambda case: {"slots": case["slots"][:, None]}, ValueError, "slots must be one per sequence"),
    "accepted": (lambda case: {"accepted": case["slots"]}, ValueError, "accepted cannot be combined with records"),
    "journal": (lambda case: {"state": fd.Journal(case["state"], rule="gdn")}, ValueError, "records need a StatePool"),
    "snapshots": (lambda case: {"snapshots": fd.Snapshots(case["state"].tensor)}, ValueError, "snapshots cannot be"),
    "flush_shape": (lambda case: {"flush": torch.ones(3, dtype=torch.bool)}, ValueError, "flush must have shape"),
    "flush_dtype": (lambda case: {"flush": case["slots"]}, TypeError, "flush must have dtype"),
    "flush_alone": (lambda case: {"records": None, "flush": case["slots"] > 0}, ValueError, "flush needs a Journal"),
}


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_verify_names_the_argument(change, error, message):
    case = with_records(make_case(shape=(2, 2)), 9, capacity=6, counts=[2, 3], starts=[8, 1])
    with pytest.raises(error, match=f"^{message}"):
        fd.verify(**case | change(case))


def test_what_records_cannot_serve_is_refused():
    with pytest.raises(ValueError, match=r"^records\.counts must be given to decode"):
        fd.decode(**with_records(make_case(shape=(1,)), 4))
    with pytest.raises(ValueError, match=r"^write_slots cannot be combined with records"):
        fd.decode(**with_records(make_case(shape=(1,), write_slots=[0]), 4, counts=[0]))
    with pytest.raises(ValueError, match=r"^records\.cumulative is for GDN"):
        fd.decode(**with_records(make_case("kda", shape=(1,)), 4, counts=[0], cumulative=True))
    with pytest.raises(ValueError, match=r"^records\.capacity must leave some of a ring's 4 places"):
        fd.verify(**with_records(make_case(lengths=[1]), 4, counts=[0]))
    with pytest.raises(ValueError, match=r"^conv needs slots and a rolling history"):
        fd.verify(**with_records(make_case(lengths=[1], conv=4), 4, counts=[0], capacity=2))
    with pytest.raises(ValueError, match=r"^history cannot be combined with counts"):
        dataclasses.replace(with_records(case := make_case(lengths=[1], conv=4), 4)["records"], counts=case["slots"])
    records = with_records(case, 4)["records"]
    with pytest.raises(ValueError, match=r"^records\.history must have shape"):
        fd.verify(**case, records=dataclasses.replace(records, history=records.history[:, 1:]))
    with pytest.raises(ValueError, match=r"^records\.history cannot be combined with a rolling history"):
        fd.verify(**make_case(lengths=[1], conv=4, rolling=True, entries=6), records=records)
    case = with_records(make_case(shape=(1, 1)), 4, counts=[0])
    with pytest.raises(TypeError, match=r"^records is not an argument of prefill"):
        fd.bind(fd.prefill, state=case.pop("state"))(**case)
    case = with_records(make_case(shape=(1,), journal=4), 4, counts=[0])
    with pytest.raises(ValueError, match=r"^records cannot be combined with a pool that a journal wraps"):
        fd.decode(**case | {"state": case["state"].pool})
