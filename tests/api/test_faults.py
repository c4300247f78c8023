"""Bad values raise: in the call on a CPU, and in the next one on a device. Padding never does.

`Kernel.check` asks the same of every case that has a null row. These are the kinds that it does not model.
"""

import math
import pickle
import re
from pathlib import Path

import pytest
import torch
from cases import LAYER, RULES, fork, indices, make_case, slot_table, with_checkpoints, with_side_buffer
from harness import Kernel, assert_same_bits, assert_same_buffers, same_bits

import flashdelta as fd
from flashdelta import Fault

pytestmark = pytest.mark.emulated


def assert_reports(kernel, case, fault, rows):
    if kernel.refuses_at_once:
        before = fork(case)
        with pytest.raises(ValueError, match="|".join(rf"\b{row}\b" for row in rows)):
            kernel.run(case)
        assert_same_buffers(case, before)
        kernel.run(case, tolerate=fault)
    else:
        kernel.run(fork(case), tolerate=fault)
        assert kernel.reported() is None
        kernel.run(case)
        error = kernel.reported()
        assert error.fault == fault and error.row in rows


def test_the_cuda_kernels_number_faults_alike():
    header = (Path(fd.__file__).parent / "backends/cuda/csrc/faults.cuh").read_text()
    numbers = {name.lower(): int(value) for name, value in re.findall(r"k(\w+) = (\d+),", header)}
    assert numbers == {fault.name.replace("_", "").lower(): fault.value for fault in Fault}


def test_the_next_call_raises_before_it_changes_anything_and_the_one_after_runs(kernel):
    bad, good = kernel.case(lengths=[2, 3], slots=[1, 9]), kernel.case(lengths=[2, 3])
    if kernel.refuses_at_once:
        pytest.skip("it raises in the call itself")
    kernel.run(bad)
    kernel.wait()
    before = fork(good)
    with pytest.raises(fd.FaultError, match=r"^in an earlier call, slots .* in row 1$") as raised:
        kernel.run(good)
    assert_same_buffers(good, before)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)  # engines pass errors between processes
    kernel.check(good)


SHARED = {
    "slots": ({"slots": [1, 2, 1]}, {0, 2}),
    "write_slots": ({"write_slots": [0, 4, 4]}, {1, 2}),
    "read_and_written": ({"slots": [1, 2, 3], "write_slots": [0, 3, 4]}, {1, 2}),
    "filled_by_an_empty_row": ({"lengths": [2, 1, 0], "slots": [1, 2, 3], "write_slots": [1, 2, 1]}, {0, 2}),
}


@pytest.mark.parametrize("name", SHARED)
def test_a_slot_that_rows_share(kernel, name):
    routing, rows = SHARED[name]
    assert_reports(kernel, kernel.case(**{"lengths": [2, 1, 3]} | routing), Fault.SHARED_SLOT, rows)


@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_a_shared_slot_is_found_across_tiles(decode, packed):
    slots = [-1] * 20
    slots[3] = slots[18] = 1  # their writes are uses 23 and 38
    geometry = {"lengths": [1] * 20} if packed else {"shape": (20,)}
    assert_reports(decode, decode.case(slots=slots, pool_slots=2, heads=(1, 1), **geometry), Fault.SHARED_SLOT, {3, 18})


@pytest.mark.parametrize(
    ("table", "accepted", "rows"),
    [
        ([[1, 2, 1], [4, 5, 6]], [2, 1], {0}),
        ([[1, 2, 3], [4, 3, 6]], [1, 1], {0, 1}),
        ([[1, 2, 3], [4, 5, 2]], [1, 3], {0, 1}),
    ],
    ids=["in_a_row", "across_rows", "a_source"],
)
def test_a_slot_that_a_table_repeats(verify, table, accepted, rows):
    case = verify.case(lengths=[3, 2], slots=table, accepted=accepted, pool_slots=7)
    assert_reports(verify, case, Fault.SHARED_SLOT, rows)


def test_a_buffer_row_or_a_journal_slot_named_twice(verify):
    assert_reports(verify, with_side_buffer(verify.case(lengths=[2, 1]), 2, 2, rows=[1, 1]), Fault.SHARED_SLOT, {0, 1})
    assert_reports(
        verify, verify.case(lengths=[2, 1], slots=[1, 1], journal=2, accepted=[0, 0]), Fault.SHARED_SLOT, {0, 1}
    )


@pytest.mark.parametrize("parent", [-(2**40), 2**40])
@pytest.mark.quick
def test_a_parent_that_32_bits_cannot_hold(verify, parent):
    case = verify.case(lengths=[2, 2], slots=slot_table(2, 2), pool_slots=5, heads=(1, 1))
    case["parents"] = torch.tensor([[-1, 0], [-1, parent]], device=case["q"].device)
    assert_reports(verify, case, Fault.PARENTS, {1})


@pytest.mark.parametrize(
    ("saved", "rows"),
    [([[3], [3]], {0, 1}), ([[2], [3]], {0}), ([[3], [2]], {0, 1})],
    ids=["twice", "its_own_source", "another_source"],
)
def test_a_checkpoint_in_a_slot_that_is_in_use(prefill, saved, rows):
    case = prefill.case(lengths=[16, 17], write_slots=[4, 5], pool_slots=6)
    assert_reports(prefill, with_checkpoints(case, saved), Fault.SHARED_SLOT, rows)
    if saved[0] != saved[1]:
        prefill.check(with_checkpoints(prefill.case(lengths=[16, 17]), saved, pool_slots=4))


@pytest.mark.sampled
@pytest.mark.parametrize("token", [0, 17])
@pytest.mark.parametrize("rule", RULES)
def test_a_positive_log_decay(kernel, rule, token):
    token = kernel.length(token)
    case = kernel.case(rule, shape=(40 + token,), cu_seqlens=[33, 34, 34, 35 + token])
    case["g"][:33], case["g"][35 + token :] = 1, 1
    kernel.check(fork(case))
    case["g"][34 + token].view(-1)[-1] = 1e-3
    assert_reports(kernel, case, Fault.POSITIVE_DECAY, {2})


def test_a_tolerated_positive_decay_is_applied(decode):
    case = decode.case(lengths=[3])
    case["g"].neg_()
    decode.check(case, tolerate=Fault.POSITIVE_DECAY)


def test_padding_may_hold_anything(kernel):
    # Two null rows, then empty ones: with a real row's slot, with one past the end, and twice with a spare one.
    routing = {"slots": [3, -1, 0, 3, 99, 1, 1], "has_state": [True] * 5 + [False] * 2, "null_zero": True}
    padded = kernel.case(shape=(9,), cu_seqlens=[0, 2, 99, 4, 4, 4, 4, 4], pool_slots=4, **routing)
    padded["g"][2:] = 1
    alone = fork(padded) | {"slots": indices(padded, [3, -1, -1, -1, -1, 1, -1])}
    assert_same_bits(kernel.run(padded), kernel.check(alone))
    assert kernel.reported() is None


def test_an_empty_row_clears_no_slot_that_a_real_row_names(kernel):
    kernel.check(kernel.case(lengths=[0, 2, 0], slots=[1, 1, 2], has_state=[False, True, False]))


@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_empty_rows_settle_a_journal_s_slot_once_and_only_if_it_is_theirs(backend, phase):
    drafts = Kernel(backend, "verify").case(lengths=[2, 2], slots=[1, 0], journal=4)
    Kernel(backend, "verify").check(drafts)
    kernel = Kernel(backend, phase)
    case = kernel.case(lengths=[0, 2, 0, 0, 0], slots=[1, 1, 1, 0, 0], accepted=[0, 2, 1, 1, 2], journal=4, seed=1)
    kernel.check(case | {"state": drafts["state"]})


@pytest.mark.gpu
def test_a_journal_s_slot_that_many_rows_name_hangs_nothing(verify):
    case = verify.case(shape=(256, 4), heads=(16, 32), slots=[1] * 256, pool_slots=2, journal=16, **LAYER)
    for _ in range(200):
        case["state"].reset()
        verify.call(case)
        assert verify.reported().fault in (Fault.SHARED_SLOT, Fault.PENDING_DRAFTS)
    verify.check(verify.case(lengths=[2]))


@pytest.mark.gpu
def test_a_replay_reports_without_a_call(decode):
    case, graph = decode.case(shape=(2,), **LAYER), torch.cuda.CUDAGraph()
    decode.call(case)
    with torch.cuda.graph(graph):
        decode.call(case)
    for slots, fault in (([1, 2], None), ([1, 99], Fault.SLOT), ([2, 2], Fault.SHARED_SLOT), ([2, 1], None)):
        case["slots"].copy_(indices(case, slots))
        graph.replay()
        assert getattr(decode.reported(), "fault", None) == fault


def test_a_compiled_call_tolerates_and_refuses_as_an_eager_one():
    case = make_case(lengths=[2, 1], slots=slot_table(2, 2), accepted=[1, 0], pool_slots=5)
    step = torch.compile(lambda tolerate: fd.verify(**case, tolerate=tolerate), fullgraph=True, backend="aot_eager")
    assert not step(Fault.ACCEPTED)[2:].any()
    with pytest.raises(ValueError, match=r"^accepted\[1\] is 0"):
        step(None)


def test_tolerate_is_a_fault():
    with pytest.raises(TypeError, match=r"^tolerate must be a flashdelta\.Fault"):
        fd.decode(**make_case(shape=(1,)), tolerate=True)


@pytest.mark.parametrize("shift", [-1, 1, 2], ids=["a_token_before", "a_token_after", "at_the_last_token"])
def test_out_may_not_overlap_an_input_at_any_offset(phase, shift):
    case = make_case(lengths=[3])
    tokens = case["v"].repeat(4, 1, 1)
    case["v"] = tokens[3:6]
    getattr(fd, phase)(**case, out=tokens[6:9])
    with pytest.raises(ValueError, match=r"^out must not share memory with v$"):
        getattr(fd, phase)(**case, out=tokens[3 + shift : 6 + shift])


def test_out_may_not_lie_in_the_pool():
    case = make_case(shape=(1,), dtype=torch.float32)
    with pytest.raises(ValueError, match=r"^out must not share memory with state$"):
        fd.decode(**case, out=case["state"].tensor[:1, :, :2].flatten(2))


def test_out_may_take_other_columns_of_an_input_s_buffer(kernel):
    case = kernel.case(lengths=[3])
    columns = torch.stack([case["v"], torch.full_like(case["v"], math.nan)], dim=1)
    expected = kernel.run(fork(case)).out
    assert same_bits(kernel.run(case | {"v": columns[:, 0]}, out=columns[:, 1]).out, expected)
    with pytest.raises(ValueError, match=r"^out must not share memory with v$"):
        kernel.run(
            case | {"v": columns[:, 0]}, out=columns.flatten(1)[:, 1:][:, : expected[0].numel()].view_as(expected)
        )
