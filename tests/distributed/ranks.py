"""What each rank of `test_distributed.py` runs: `ranks.py FOLDER DEVICE`. It leaves a file for each check passed."""

import dataclasses
import datetime
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import LAYER, RULES, fork, make_case, take_tokens
from harness import FP32_TOLERANCE, HALF_TOLERANCE, assert_close, assert_same_buffers, same_bits

import flashdelta as fd
from flashdelta import distributed
from flashdelta.distributed import exchange, tokens

PATIENCE = datetime.timedelta(minutes=5)  # beyond the test's own limit, so that no check passes by timing out


def slow_case(rule="gdn", **options):
    """Its states remember thousands of tokens, so that a wrong summary of any slice shows."""
    options = {"dims": (16, 8), "dtype": torch.float32} | options
    case = make_case(rule, **options)
    g, beta = case["g"], case["beta"]
    return case | ({"g": g - 5, "beta": beta - 4} if "gates" in case else {"g": g / 100, "beta": beta / 30})


def own_slice(case, cuts, group=None):
    """`cuts` are the three between four ranks. Two ranks use the middle one."""
    inner = {2: cuts[1:2], 4: cuts}[dist.get_world_size(group)]
    rank, total = dist.get_rank(group), case["q"].size(-3)
    start, stop = [0, *inner, total][rank : rank + 2]
    return take_tokens(fork(case), *[slice(None)] * (case["q"].ndim - 3), slice(start, stop)), range(start, stop)


def compare(case, cuts, tolerance=FP32_TOLERANCE, group=None):
    """This rank's outputs and finished states equal the reference's and one device's, and it writes nothing else."""
    own, span = own_slice(case, cuts, group)
    out, final = distributed.prefill(**own, group=group)
    alone = fork(case)
    bounds = case["cu_seqlens"].tolist() if "cu_seqlens" in case else [0, case["q"].size(-3)]
    is_last = dist.get_rank(group) == dist.get_world_size(group) - 1
    slots = case["slots"].tolist() if "slots" in case else range(len(bounds) - 1)
    finished = [
        slot
        for slot, first, end in zip(slots, bounds, bounds[1:], strict=False)
        if max(first, end - 1) in span or (first == bounds[-1] and is_last)
    ]
    assert out.shape == own["v"].shape and out.dtype == own["v"].dtype
    exact, single = fd.reference(**case), fd.prefill(**alone)
    for (outs, states), allowed in ((exact, tolerance), (single, 2 * tolerance)):
        assert_close(out.flatten(0, -3), outs.flatten(0, -3)[span.start : span.stop], allowed, "out")
        assert_close(final[finished], states[finished], allowed, "state")

    others, pool = [slot for slot in range(len(final)) if slot not in finished], own["state"]
    if not isinstance(pool, fd.StatePool):
        assert not final[others].any()
        return
    assert final is pool.tensor and same_bits(final[others], case["state"].tensor[others])
    if "conv" in case:
        assert same_bits(pool.history[finished], alone["state"].history[finished])
        assert same_bits(pool.history[others], case["state"].history[others])


def one_prompt():
    for rule in RULES:
        compare(slow_case(rule, shape=(1, 200), state=None), [50, 100, 150])
        compare(slow_case(rule, shape=(1, 200), **LAYER), [37, 101, 130])


def packed_sequences_straddle_ranks():
    lengths = [0, 30, 90, 0, 1, 40, 0]
    resumes = [False, True, True, True, False, False, True]
    for cuts in ([20, 60, 140], [30, 120, 121], [31, 32, 119]):
        compare(slow_case("kda", lengths=lengths, has_state=resumes, layout="kv", entries=5, **LAYER), cuts)
    compare(slow_case("gdn2", lengths=lengths, state="tensor", layout="kv", dims=(8, 24), scale=0.5), [20, 60, 140])


def slices_shorter_than_the_window():
    for cuts in ([1, 2, 3], [5, 5, 6], [0, 0, 4], [2, 12, 12]):
        compare(slow_case(lengths=[12], **LAYER), cuts)
        compare(slow_case(lengths=[4, 8], **LAYER), cuts)


def half_precision():
    compare(
        slow_case(lengths=[150, 20], dtype=torch.bfloat16, state_dtype=torch.bfloat16, **LAYER),
        [9, 80, 155],
        HALF_TOLERANCE,
    )


def a_group_of_some_ranks():
    group = dist.new_group([dist.get_world_size() - 2, dist.get_world_size() - 1])
    case = slow_case(lengths=[40], **LAYER)
    if dist.get_rank(group) >= 0:
        compare(case, [10, 20, 30], group=group)
    else:
        with pytest.raises(RuntimeError, match="holds this rank"):
            distributed.prefill(**case, group=group)


def the_collective_that_nccl_uses():
    with mock.patch.object(exchange, "_gather_from_each", exchange._gather_at_once):
        compare(slow_case(lengths=[40], **LAYER), [10, 20, 30])


def bytes_do_not_grow_with_the_prompt():
    heads, keys, values, channels = 2, 16, 8, 48
    for length in (8, 400):
        with mock.patch.object(dist, "isend", wraps=dist.isend) as send:
            distributed.prefill(**own_slice(slow_case(lengths=[length], **LAYER), [2, 4, 6])[0])
        to_each = 4 * heads * keys * (keys + values) + 4 * channels * 3 + 1048
        assert sum(call.args[0].nbytes for call in send.call_args_list) == to_each * (dist.get_world_size() - 1)


def expect_failure(change, own_error, message, others_error=distributed.RankError):
    """The last rank's call is changed. Every rank raises, and keeps its pool."""
    case, is_culprit = slow_case(lengths=[6, 34], **LAYER), dist.get_rank() == dist.get_world_size() - 1
    own = own_slice(case, [10, 20, 30])[0]
    with pytest.raises(own_error if is_culprit else others_error, match=message):
        distributed.prefill(**own | (change(own) if is_culprit else {}))
    assert_same_buffers(own, case)


def bad_input_raises_on_every_rank():
    expect_failure(lambda own: {"q": None}, TypeError, "q must be a torch.Tensor")
    expect_failure(lambda own: {"g": own["g"][1:]}, ValueError, "g must have the token axes")
    expect_failure(lambda own: {"k": own["k"].half()}, TypeError, "k must have dtype")
    expect_failure(lambda own: {"slots": own["slots"] * 0}, ValueError, "slots must be distinct")
    expect_failure(lambda own: {"slots": own["slots"] - 2}, ValueError, "slots must be distinct, and from 0")
    expect_failure(lambda own: {"cu_seqlens": own["cu_seqlens"].flip(0)}, ValueError, "cu_seqlens must start at 0")
    expect_failure(lambda own: {"state": dataclasses.replace(own["state"], history=None)}, ValueError, "history")
    expect_failure(lambda own: {"state": fd.Journal(own["state"], rule="gdn")}, TypeError, "state must be")
    expect_failure(lambda own: {"conv": None}, ValueError, "conv must be the same", ValueError)
    expect_failure(
        lambda own: {"cu_seqlens": torch.tensor([0, 7, 40])}, ValueError, "cu_seqlens must be the same", ValueError
    )
    expect_failure(lambda own: take_tokens(own, slice(1, None)), ValueError, "hold 39 tokens", ValueError)
    compare(slow_case(lengths=[40], **LAYER), [10, 20, 30])


def an_exception_in_the_last_round_raises_on_every_rank():
    is_culprit = dist.get_rank() == dist.get_world_size() - 1
    with mock.patch.object(tokens, "prefill", side_effect=MemoryError("no room") if is_culprit else fd.prefill):
        expect_failure(lambda own: {}, MemoryError, "no room")
    compare(slow_case(lengths=[40], **LAYER), [10, 20, 30])


def tensor_parallel_example():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tensor_parallel.py"))
    assert example["compare"]("cpu") < 1e-5


def a_dead_rank_raises_on_the_others():
    """Rank 0 dies between two rounds. The others stay alive until all of them have noticed."""
    survivors = dist.new_group(list(range(1, dist.get_world_size())), timeout=PATIENCE)
    own = own_slice(slow_case(lengths=[40], **LAYER), [10, 20, 30])[0]
    if dist.get_rank() == 0:
        tokens.prefill = lambda *_, **__: os._exit(0)  # any other status would have torchrun stop the others
    with pytest.raises(distributed.RankError, match="rank 0 cannot be reached"):
        distributed.prefill(**own)
    dist.barrier(survivors)


def on_a_card():
    """With two ranks no slice is the middle of a sequence, so each also checks a summary on its own."""
    for rule in ("gdn", "kda"):
        case = slow_case(rule, lengths=[100, 1500, 60], dims=(128, 128), dtype=torch.bfloat16, device="cuda", **LAYER)
        compare(case, [0, 900, 0], HALF_TOLERANCE)

        middle, pool = take_tokens(case, slice(100, 1000)), case["state"]
        inputs = {name: middle[name] for name in ("q", "k", "v", "g", "beta")}
        summary = tokens.Tokens.checked(inputs, case["conv"], None, {"gates": case["gates"]}).summary(
            pool.history[0].float()
        )
        local, transition = summary.double().split(128, dim=1)
        exact = fd.reference(**middle | {"cu_seqlens": torch.tensor([0, 900]), "slots": torch.tensor([0])})[1][0]
        assert_close(pool.tensor[0].double() @ transition + local, exact, HALF_TOLERANCE)


CHECKS = {
    "cpu": [
        one_prompt,
        packed_sequences_straddle_ranks,
        slices_shorter_than_the_window,
        half_precision,
        a_group_of_some_ranks,
        the_collective_that_nccl_uses,
        bytes_do_not_grow_with_the_prompt,
        bad_input_raises_on_every_rank,
        an_exception_in_the_last_round_raises_on_every_rank,
        tensor_parallel_example,
        a_dead_rank_raises_on_the_others,
    ],
    "cuda": [on_a_card, a_dead_rank_raises_on_the_others],
}

if __name__ == "__main__":
    folder, rank, ranks = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", (folder / "store").as_uri(), PATIENCE, ranks, rank)
    for check in CHECKS[sys.argv[2]]:
        check()
        (folder / f"{check.__name__}.{rank}").touch()
