"""Bad convolutions, norms, drafts, snapshots, journals and checkpoints are named before anything changes."""

import dataclasses
import math

import pytest
import torch
from cases import LAYER, fork, make_case, with_checkpoints, with_side_buffer
from harness import assert_same_buffers

import flashdelta as fd

T, H, HV, K, V = 6, 2, 4, 8, 16
C = 2 * H * K + HV * V
GEOMETRY = {"heads": (H, HV), "dims": (K, V), "pool_slots": 10, **LAYER}
TABLE = [[1, 2, 3, 4], [5, 6, 7, 8]]
zeros, tensor = torch.zeros, torch.tensor


def layer(**options):
    return make_case(**{"lengths": [4, 2]} | GEOMETRY | options)


def prompts(slots=((5, 6), (7, 8)), **options):
    return with_checkpoints(layer(lengths=[40, 32]), slots, **options)


def pool(states=(10, HV, V, K), history=(10, C, 3), **options):
    return fd.StatePool(zeros(states), history=history and zeros(history), **options)


def side_buffer(states=(2, 4, HV, V, K), history=(2, 4, C, 3), **options):
    states = zeros(states) if isinstance(states, tuple) else states
    return {"snapshots": fd.Snapshots(states, history=history and zeros(history), **options)}


def conv(*weight, bias=None):
    return {"conv": fd.ShortConv(zeros(weight), bias)}


def norm(weight=(V,), gate=(T, HV, V)):
    return {"norm": fd.GatedNorm(*(zeros(t) if isinstance(t, tuple) else t for t in (weight, gate)))}


def checkpoints(slots=((5,), (6,)), **options):
    return {"checkpoints": fd.Checkpoints(tensor(slots), **options)}


def assert_refused(phase, case, error, message, **options):
    before = fork(case)
    with pytest.raises(error, match=message):
        getattr(fd, phase)(**case, **options)
    assert_same_buffers(case, before)


def assert_change_refused(phase, case, changes, error, message):
    getattr(fd, phase)(**case)  # the good call's plan must not let the bad one through
    before = fork(case)
    with pytest.raises(error, match=message):
        getattr(fd, phase)(**case | changes)
    assert_same_buffers(case, before)


def table(changes):
    return pytest.mark.parametrize(("changes", "error", "message"), changes.values(), ids=changes)


BAD_LAYERS = {
    "conv_tensor": ({"conv": zeros(C, 4)}, TypeError, "^conv must be a flashdelta.ShortConv"),
    "conv_no_weight": ({"conv": fd.ShortConv(None)}, TypeError, "^conv.weight must be a torch.Tensor"),
    "conv_width_1": (conv(C, 1), ValueError, "^conv.weight must have shape"),
    "conv_width_5": (conv(C, 5), ValueError, "^conv.weight must have shape"),
    "conv_flat": (conv(C), ValueError, "^conv.weight must have shape"),
    "conv_not_depthwise": (conv(C, 2, 4), ValueError, "^conv.weight must have shape"),
    "conv_channels": (conv(C - 1, 4), ValueError, "^conv.weight must have shape"),
    "conv_float64": ({"conv": fd.ShortConv(zeros(C, 4).double())}, TypeError, "^conv.weight must have dtype"),
    "conv_gradients": ({"conv": fd.ShortConv(zeros(C, 4).requires_grad_())}, RuntimeError, "^conv.weight requires"),
    "bias_channels": (conv(C, 4, bias=zeros(K)), ValueError, "^conv.bias must have shape"),
    "bias_flag": (conv(C, 4, bias=True), TypeError, "^conv.bias must be a torch.Tensor"),
    "bias_device": (conv(C, 4, bias=zeros(C, device="meta")), ValueError, "^conv.bias is on device meta"),
    "history_missing": ({"state": pool(history=None)}, ValueError, "^state.history must have shape"),
    "history_short": ({"state": pool(history=(10, C, 2))}, ValueError, "^state.history must have shape"),
    "history_transposed": ({"state": pool(history=(10, 3, C))}, ValueError, "^state.history must have shape"),
    "history_expanded": (
        {"state": dataclasses.replace(pool(), history=zeros(1, C, 3).expand(10, C, 3))},
        ValueError,
        "^state.history must not be an expanded view",
    ),
    "history_integer": (
        {"state": dataclasses.replace(pool(), history=zeros(10, C, 3).int())},
        TypeError,
        "^state.history must have dtype",
    ),
    "norm_tuple": ({"norm": (zeros(V), zeros(T, HV, V))}, TypeError, "^norm must be a flashdelta.GatedNorm"),
    "norm_weight_per_head": (norm(weight=(HV, V)), ValueError, "^norm.weight must have shape"),
    "norm_no_weight": (norm(weight=None), TypeError, "^norm.weight must be a torch.Tensor"),
    "norm_gate_flat": (norm(gate=(T, HV * V)), ValueError, "^norm.gate must have shape"),
    "norm_no_gate": (norm(gate=None), TypeError, "^norm.gate must be a torch.Tensor"),
    "norm_gate_integer": (norm(gate=zeros(T, HV, V).int()), TypeError, "^norm.gate must have dtype"),
}


@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
@table(BAD_LAYERS)
def test_a_bad_convolution_or_norm_is_named(phase, changes, error, message):
    assert_change_refused(phase, layer(), changes, error, message)


def test_plain_initial_states_have_no_history(phase):
    assert_refused(phase, layer(state="tensor"), ValueError, "^state.history must have shape")


BAD_TABLES = {
    "accepted_without_a_table": ({"slots": tensor([1, 2])}, ValueError, "^accepted needs a slot table"),
    "accepted_count": ({"accepted": tensor([1])}, ValueError, "^accepted must have shape"),
    "accepted_float": ({"accepted": zeros(2)}, TypeError, "^accepted must have dtype"),
    "accepted_number": ({"accepted": 1}, TypeError, "^accepted must be a torch.Tensor"),
    "table_rows": ({"slots": tensor(TABLE[:1])}, ValueError, "^slots must have shape"),
    "table_of_65": ({"slots": zeros(2, 65).int()}, ValueError, "^slots has 65 columns"),
    "table_of_0": ({"slots": zeros(2, 0).int()}, ValueError, "^slots has 0 columns"),
    "rolling_history_short": (
        {"state": pool(history=(10, C, 5), rolling=True)},
        ValueError,
        rf"^state.history must have shape \[10, {C}, 6\]",
    ),
    "fusions_dict": ({"fusions": {"conv": False}}, TypeError, "^fusions must be a flashdelta.Fusions"),
}


@pytest.mark.parametrize("phase", ["decode", "verify"])
@table(BAD_TABLES)
def test_a_bad_table_is_named(phase, changes, error, message):
    assert_change_refused(phase, layer(slots=TABLE, accepted=[1, 2]), changes, error, message)


CHAINS = tensor([[-1, 0, 1, 2]] * 2)
BAD_DRAFTS = {
    "no_pool": ({"state": None}, TypeError, "^state must be a flashdelta.StatePool or Journal"),
    "parents_flat": ({"parents": CHAINS[0]}, ValueError, "^parents must have shape"),
    "parents_rows": ({"parents": CHAINS[:1]}, ValueError, "^parents must have shape"),
    "parents_of_65": ({"parents": zeros(2, 65).int()}, ValueError, "^parents must have shape"),
    "parents_float": ({"parents": CHAINS.float()}, TypeError, "^parents must have dtype"),
    "rolling_tree": (
        {"parents": CHAINS, "state": pool(rolling=True), "slots": tensor(TABLE)},
        ValueError,
        "^parents cannot be combined",
    ),
    "newest_first_tree": ({"parents": CHAINS} | side_buffer(newest_first=True), ValueError, "^parents cannot be"),
    "snapshots_tensor": ({"snapshots": zeros(2, 4, HV, V, K)}, TypeError, "^snapshots must be a flashdelta.Snapshots"),
    "snapshots_and_a_table": (side_buffer() | {"slots": tensor(TABLE)}, ValueError, "^snapshots cannot be combined"),
    "snapshots_and_a_journal": (
        side_buffer() | {"state": fd.Journal(pool(), rule="gdn")},
        ValueError,
        "^snapshots cannot be combined",
    ),
    "snapshots_axes": (side_buffer((8, HV, V, K)), ValueError, "^snapshots.states must have shape"),
    "snapshots_no_columns": (side_buffer((2, 0, HV, V, K)), ValueError, "^snapshots.states must have shape"),
    "snapshots_layout": (side_buffer((2, 4, HV, K, V)), ValueError, "^snapshots.states must have shape"),
    "snapshots_transposed": (side_buffer(zeros(2, 4, HV, K, V).mT), ValueError, "^snapshots.states must order"),
    "snapshots_expanded": (
        side_buffer(zeros(2, 1, HV, V, K).expand(2, 4, HV, V, K)),
        ValueError,
        "^snapshots.states must hold each head's matrix densely",
    ),
    "snapshots_float64": (
        side_buffer(zeros(2, 4, HV, V, K).double()),
        TypeError,
        "states of snapshots.* must have dtype",
    ),
    "snapshots_too_few_rows": (side_buffer((1, 4, HV, V, K)), ValueError, "^snapshots.states has 1 rows"),
    "snapshots_rows_count": (side_buffer(rows=tensor([0])), ValueError, "^snapshots.rows must have shape"),
    "snapshots_no_history": (side_buffer(history=None), ValueError, "^snapshots.history must have shape"),
    "snapshots_history_short": (side_buffer(history=(2, 4, C, 2)), ValueError, "^snapshots.history must have shape"),
}


@table(BAD_DRAFTS)
def test_bad_drafts_or_snapshots_are_named(changes, error, message):
    assert_change_refused("verify", layer(), changes, error, message)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (make_case(shape=(1, 65)), "65 tokens a row, but a verify takes at most 64"),
        (
            make_case(shape=(2, 5), slots=TABLE, pool_slots=9),
            "5 tokens a row, but the snapshots have room for at most 4",
        ),
        (with_side_buffer(make_case(shape=(1, 3)), 1, 2), "3 tokens a row, but the snapshots have room for at most 2"),
        (make_case(shape=(1, 5), journal=4), "5 tokens a row, but the journal has room for at most 4"),
        (make_case(shape=(1, 3), parents=[[-1, 0]]), "3 tokens a row, but parents covers at most 2"),
    ],
    ids=["widest", "table", "side_buffer", "journal", "parents"],
)
def test_a_batch_that_is_too_wide_is_refused(case, message):
    assert_refused("verify", case, ValueError, f"^q has {message}")


BAD_JOURNAL_CALLS = {
    "another_rule": ({"g": zeros(T, HV, K), "gates": None}, ValueError, "^state is a journal for another rule"),
    "a_table": ({"slots": tensor(TABLE)}, ValueError, "^slots must be one per sequence"),
    "no_conv": ({"conv": None}, ValueError, "^conv must be given exactly when"),
    "a_narrower_conv": (conv(C, 3), ValueError, "^state.history must have shape"),
    "no_history": ({"state": fd.Journal(pool(history=None), rule="gdn")}, ValueError, "^conv must be given exactly"),
}


@pytest.mark.parametrize("phase", ["decode", "verify"])
@table(BAD_JOURNAL_CALLS)
def test_a_call_that_does_not_suit_its_journal_is_named(phase, changes, error, message):
    assert_change_refused(phase, layer(journal=8), changes, error, message)


def test_a_journal_takes_no_write_slots():
    assert_refused(
        "decode", layer(journal=8, write_slots=[3, 4]), ValueError, "^write_slots cannot be combined with a journal"
    )


def test_a_refused_prefill_does_not_flush_its_journal():
    case = layer(journal=8)
    fd.decode(**case)
    assert_refused("prefill", case | conv(C, 5), ValueError, "^conv.weight must have shape")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"journal": pool()}, TypeError, "^journal must be a flashdelta.Journal"),
        ({"slots": tensor(TABLE)}, ValueError, "^slots must be a tensor with one slot per sequence"),
        ({"slots": [2, 1]}, ValueError, "^slots must be a tensor"),
        ({"slots": zeros(2)}, TypeError, "^slots must have dtype"),
        ({"accepted": tensor([1, 1])}, ValueError, r"^accepted must have shape \[10\]"),
        ({"slots": tensor([2, 2]), "check": True}, ValueError, "^slots has a duplicate"),
        ({"slots": tensor([2, 10]), "check": True}, ValueError, r"^slots\[1\] is 10"),
        ({"slots": tensor([2, 1]), "accepted": tensor([4, 3]), "check": True}, ValueError, r"^accepted\[1\] is 3"),
    ],
)
def test_a_bad_commit_is_named(changes, error, message):
    case = layer(journal=8)
    fd.verify(**case)
    before = fork(case)
    with pytest.raises(error, match=message):
        fd.commit(**{"journal": case["state"]} | changes)
    assert_same_buffers(case, before)


BAD_CHECKPOINTS = {
    "tensor": ({"checkpoints": tensor([[5], [6]])}, TypeError, "^checkpoints must be a flashdelta.Checkpoints"),
    "slots_list": ({"checkpoints": fd.Checkpoints([[5], [6]])}, TypeError, "^checkpoints.slots must be a torch.Tensor"),
    "slots_flat": (checkpoints([5, 6]), ValueError, "^checkpoints.slots must have shape"),
    "slots_rows": (checkpoints([[5]]), ValueError, "^checkpoints.slots must have shape"),
    "slots_float": (checkpoints([[5.0], [6.0]]), TypeError, "checkpoints.slots must have dtype"),
    "positions_shape": (checkpoints(positions=tensor([16, 16])), ValueError, "^checkpoints.positions must have shape"),
    "positions_float": (checkpoints(positions=zeros(2, 1)), TypeError, "^checkpoints.positions must have dtype"),
    "no_pool": (checkpoints() | {"state": None, "slots": None}, ValueError, "^checkpoints need a pool"),
    "pool_layout": (checkpoints(pool=pool((10, HV, K, V), layout="kv")), ValueError, "^checkpoints.pool has layout"),
    "pool_heads": (checkpoints(pool=pool((10, H, V, K))), ValueError, "^checkpoints.pool must have shape"),
    "pool_history": (checkpoints(pool=pool(history=None)), ValueError, "^checkpoints.pool.history must have shape"),
    "slot_table": ({"slots": tensor(TABLE)}, ValueError, "^slots must have shape"),
}


@table(BAD_CHECKPOINTS)
def test_bad_checkpoints_are_named(changes, error, message):
    assert_change_refused("prefill", layer(), changes, error, message)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fd.GatedNorm(zeros(V), zeros(V), activation="gelu"), ValueError, "^activation must be"),
        (lambda: fd.GatedNorm(zeros(V), zeros(V), eps=-1e-6), ValueError, "^eps must be"),
        (lambda: fd.GatedNorm(zeros(V), zeros(V), eps=math.nan), ValueError, "^eps must be"),
        (lambda: checkpoints(every=2**31), ValueError, "^every must be a positive 32-bit integer"),
        (lambda: checkpoints(every=0), ValueError, "^every must be"),
        (lambda: checkpoints(every=16.0), ValueError, "^every must be"),
        (lambda: checkpoints(pool=zeros(10, HV, V, K)), TypeError, "^pool must be a flashdelta.StatePool"),
        (lambda: pool(history=(9, C, 3)), ValueError, "^history must be"),
        (lambda: pool(history=(10, C)), ValueError, "^history must be"),
        (lambda: fd.Journal(zeros(10, HV, V, K), rule="gdn"), TypeError, "^pool must be a flashdelta.StatePool"),
        (lambda: fd.Journal(pool(rolling=True), rule="gdn"), ValueError, "^pool must not have a rolling history"),
        *(
            (lambda shape=shape: fd.Journal(pool(history=shape), rule="gdn"), ValueError, "^pool.history must have")
            for shape in ((10, 8, 3), (10, C + 1, 3), (10, C + 2 * K, 3), (10, C, 4), (10, C, 0))
        ),
        (lambda: fd.Journal(pool(), rule="mamba"), ValueError, "^rule must be"),
        (lambda: fd.Journal(pool(), rule="gdn", capacity=0), ValueError, "^capacity must be from 1 to 64"),
        (lambda: fd.Journal(pool(), rule="gdn", capacity=65), ValueError, "^capacity must be from 1 to 64"),
    ],
)
def test_a_bad_field_is_named_when_its_object_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_the_pool_itself_is_no_side_buffer():
    case = layer()
    snapshots = fd.Snapshots(case["state"].tensor)
    assert_refused("verify", case, ValueError, "^snapshots.states must have shape", snapshots=snapshots)


@pytest.mark.parametrize("part", ["CONV", "NORM", "SNAPSHOTS"])
def test_a_bad_fusion_variable_is_named(part, monkeypatch):
    monkeypatch.setenv(f"FLASHDELTA_FUSE_{part}", "off")
    assert_refused("verify", layer(slots=TABLE), ValueError, f"^FLASHDELTA_FUSE_{part} must be 0 or 1, got 'off'")


ROLLING = {"rolling": True, "entries": 6}
BAD_VALUES = {
    "accepted_0": ("verify", layer(slots=TABLE, accepted=[1, 0]), r"^accepted\[1\] is 0"),
    "accepted_past_the_table": ("decode", layer(slots=TABLE, accepted=[5, 1]), r"^accepted\[0\] is 5"),
    "row_past_the_table": ("verify", layer(slots=TABLE, lengths=[1, 5]), "^cu_seqlens gives row 1 5 tokens"),
    "row_past_64": ("verify", layer(lengths=[65]), "^cu_seqlens gives row 0 65 tokens, but there is room for 64"),
    "row_past_the_journal": ("verify", layer(journal=3), "^cu_seqlens gives row 0 4 tokens"),
    "own_parent": ("verify", layer(parents=[[-1, 0, 2, 0]] * 2), r"^parents\[0, 2\] is 2"),
    "parent_below_the_root": ("verify", layer(parents=[[-1, 0, 0, 0], [-1, -2, 0, 0]]), r"^parents\[1, 1\] is -2"),
    "source_outside": ("verify", layer(slots=[TABLE[0], [5, 6, 7, 10]], accepted=[1, 4]), r"^slots\[1, 3\] is 10"),
    "destination_outside": ("verify", layer(slots=[[1, 2, 10, 4], TABLE[1]]), r"^slots\[0, 2\] is 10"),
    "duplicate_in_a_row": ("verify", layer(slots=[[1, 2, 1, 4], TABLE[1]]), r"slots\[0, 0\] and slots\[0, 2\] both"),
    "duplicate_across_rows": ("verify", layer(slots=[TABLE[0], [5, 4, 7, 8]]), r"slots\[0, 3\] and slots\[1, 1\] both"),
    "source_that_is_written": (
        "verify",
        layer(slots=[TABLE[0], [5, 6, 2, 8]], accepted=[1, 3]),
        r"^slots\[1, 2\] reads slot 2, which row 0 writes",
    ),
    "duplicate_first_column": (
        "decode",
        layer(slots=[TABLE[0], [1, 6, 7, 8]], accepted=[2, 2]),
        "^slots has a duplicate",
    ),
    "rolling_history_null": (
        "verify",
        layer(slots=[[-1, 2, 3, 4], TABLE[1]], accepted=[2, 1], **ROLLING),
        r"^slots\[0, 0\] is null",
    ),
    "rolling_history_that_is_written": (
        "decode",
        layer(slots=TABLE, accepted=[2, 2], write_slots=[5, 9], **ROLLING),
        r"^slots\[1, 0\] reads slot 5, which row 0 writes",
    ),
    "duplicate_journal_slots": ("verify", layer(journal=4, slots=[3, 3]), "^slots has a duplicate"),
    "duplicate_buffer_rows": (
        "verify",
        with_side_buffer(layer(), 2, 4, rows=[1, 1]),
        "^snapshots.rows has a duplicate",
    ),
    "buffer_row_outside": ("verify", with_side_buffer(layer(), 2, 4, rows=[0, 2]), r"^snapshots.rows\[1\] is 2"),
    "checkpoint_outside": ("prefill", prompts([[5, 10], [7, 8]]), r"^checkpoints.slots\[0, 1\] is 10"),
    "checkpoint_outside_its_own_pool": ("prefill", prompts(pool_slots=8), r"^checkpoints.slots\[1, 1\] is 8"),
    "duplicate_checkpoints": ("prefill", prompts([[5, 6], [7, 5]]), "^checkpoints.slots has a duplicate"),
    "checkpoint_in_a_row_s_slot": ("prefill", prompts([[5, 2], [7, 8]]), r"is 2, which slots\[0\] names too"),
    "checkpoint_in_a_write_slot": ("prefill", prompts() | {"write_slots": tensor([3, 5])}, r"write_slots\[1\] names"),
    "position_negative": ("prefill", prompts(positions=[[0, 0], [-16, 0]]), r"^checkpoints.positions\[1, 0\] is -16"),
    "position_past_the_row": ("prefill", prompts(positions=[[48, 0], [0, 0]]), "is 48, past the row's 40 tokens"),
    "position_repeated": ("prefill", prompts(positions=[[16, 16], [0, 0]]), "is 16, which a later column repeats"),
}


@pytest.mark.parametrize(("phase", "case", "message"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_check_mode_names_a_bad_value(phase, case, message):
    assert_refused(phase, case, ValueError, message, check=True)


@pytest.mark.parametrize("phase", ["decode", "verify"])
@pytest.mark.parametrize("count", [-1, 3])
def test_check_mode_compares_a_count_with_the_pending_drafts(phase, count):
    case = layer(journal=4)
    fd.verify(**case)
    assert_refused(
        phase, case | {"accepted": tensor([4, count])}, ValueError, rf"^accepted\[1\] is {count}", check=True
    )


PADDING = {"lengths": [2, 70], "null_zero": True}
GOOD_VALUES = {
    "padding_row": (
        "verify",
        layer(slots=[TABLE[0], [0] * 4], accepted=[4, 0], parents=[[9, 0, 9], [9] * 3], **PADDING),
    ),
    "unused_columns": ("verify", layer(slots=[[1, -1, 3, 4], [5, 6, 1, 99]])),
    "shared_source": ("verify", layer(slots=[[1, 2, 9], [5, 6, 9]], accepted=[3, 3], lengths=[2, 2])),
    "shared_slot_and_a_side_buffer": ("verify", with_side_buffer(layer(slots=[1, 1]), 2, 4, rows=[-1, 1])),
    "nothing_pending": ("verify", layer(journal=4, accepted=[7, -1])),
    "row_shorter_than_its_checkpoints": ("prefill", prompts([[5, 5], [7, 99]], every=32)),
    "skipped_checkpoints": ("prefill", prompts([[5, -1], [5, 8]], positions=[[16, 7], [0, 32]])),
    "same_numbers_in_another_pool": ("prefill", prompts([[2, 1], [0, 3]], pool_slots=4)),
    "checkpoints_without_a_state": ("prefill", with_checkpoints(layer(lengths=[16], state=None), [[0]], pool_slots=1)),
}


@pytest.mark.parametrize(("phase", "case"), GOOD_VALUES.values(), ids=GOOD_VALUES)
def test_check_mode_accepts_padding_and_deliberate_skips(phase, case):
    checked, unchecked = fork(case), fork(case)
    getattr(fd, phase)(**checked, check=True)
    getattr(fd, phase)(**unchecked)
    assert_same_buffers(checked, unchecked)
