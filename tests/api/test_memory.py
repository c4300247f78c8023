"""Strided, unaligned and very large views."""

import ctypes
import gc
import math
import mmap
import weakref

import pytest
import torch
from cases import RULES, fork, padded_slots, side_by_side, surrounded, take_tokens, token_inputs, with_pool
from harness import assert_same_bits, same_bits


def interleaved(tensors):
    return torch.stack(tensors, dim=-1).unbind(-1)


def reversed_axes(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


@pytest.mark.also_verify
@pytest.mark.parametrize("pack_gates", [side_by_side, interleaved])
@pytest.mark.parametrize("group", [1, 3])
def test_slices_of_fused_projections_give_the_same_bits(kernel, group, pack_gates):
    key_heads = kernel.size(16, interpreted=1)
    options = {"gates": "softplus", "gate_dtype": torch.bfloat16, "state_dtype": torch.bfloat16}
    case = kernel.case(lengths=[5], heads=(key_heads, key_heads * group), **options)
    compact = kernel.run(with_pool(case, case["state"].tensor.contiguous()))
    case["q"], case["k"], case["v"] = side_by_side([case["q"], case["k"], case["v"]])
    case["g"], case["beta"] = pack_gates([case["g"], case["beta"]])
    assert_same_bits(kernel.check(case), compact)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "view",
    [lambda t: surrounded(t, 16), lambda t: surrounded(t, 1), reversed_axes],
    ids=["padded", "unaligned", "reversed_axes"],
)
@pytest.mark.parametrize("rule", ["gdn", "gdn2"])
def test_any_view_gives_the_same_bits(kernel, rule, view):
    case = kernel.case(rule, shape=(2, kernel.length(37)), heads=(2, 2))
    compact = kernel.run(fork(case))
    case |= {name: view(tensor) for name, tensor in token_inputs(case).items()}
    assert_same_bits(kernel.check(case, out=view(torch.full_like(case["v"], math.nan))), compact)


def test_a_batch_may_be_a_window_of_longer_rows(kernel):
    case = kernel.case("kda", shape=(3, 20))
    out = torch.full_like(case["v"], math.nan)[:, 4:11]
    kernel.check(take_tokens(case, slice(None), slice(4, 11)), out=out)


def test_inputs_may_be_expanded(kernel):
    case = kernel.case("kda", shape=(2, 9), heads=(2, 2))
    case["q"] = case["q"][:1, :, :1].expand_as(case["q"])
    case["g"] = case["g"][..., :1].expand_as(case["g"])
    case["beta"] = case["beta"][:, :1].expand_as(case["beta"])
    kernel.check(case)


def test_indices_may_be_columns_of_a_table(kernel):
    case = kernel.case(lengths=[4, 2, 7], write_slots=[0, 2, -1], has_state=[True, False, True])
    for name in ("cu_seqlens", "slots", "write_slots", "has_state"):
        case[name] = interleaved([torch.zeros_like(case[name]), case[name], torch.ones_like(case[name])])[1]
    kernel.check(case)


@pytest.mark.sweep
@pytest.mark.also_verify
@pytest.mark.parametrize(("key_dim", "layout"), [(60, "vk"), (100, "kv")])
def test_odd_head_sizes_stay_inside_their_rows(kernel, key_dim, layout):
    heads = kernel.size(12, interpreted=1)
    case = kernel.case("kda", lengths=[kernel.length(33)], heads=(heads, heads), dims=(key_dim, key_dim), layout=layout)
    case |= {name: surrounded(tensor, 8) for name, tensor in token_inputs(case).items()}
    kernel.check(case, out=surrounded(torch.full_like(case["v"], math.nan), 8))


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.also_verify
@pytest.mark.parametrize(
    "view",
    [
        lambda pool: padded_slots(pool, 3),
        lambda pool: pool.transpose(0, 1).contiguous().transpose(0, 1),
        lambda pool: torch.stack([pool, pool], dim=2)[:, :, 1],
        lambda pool: pool.mT.contiguous().mT,
    ],
    ids=["unaligned_slots", "heads_outermost", "padded_heads", "transposed_matrices"],
)
def test_a_strided_pool_is_updated_in_place(kernel, view):
    case = kernel.case(lengths=[kernel.length(9), 2], heads=(1, 2))
    kernel.check(with_pool(case, view(case["state"].tensor)))


def test_plain_initial_states_may_be_any_view(kernel):
    case = kernel.case(lengths=[9, 2], state="tensor")
    kernel.check(case | {"state": surrounded(case["state"], 1)})
    kernel.check(case | {"state": case["state"][:1].expand_as(case["state"])})


@pytest.mark.parametrize("rule", RULES)
def test_new_tensors_of_the_same_shapes_are_the_ones_used(kernel, rule):
    for seed, lengths, slots in ((0, [3, 9], [0, 1]), (1, [11, 1], [3, 2])):
        kernel.check(kernel.case(rule, lengths=lengths, slots=slots, seed=seed))


def before_a_forbidden_page(tensor):
    """A copy of a small tensor. A read past its end stops the process."""
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    return pages[mmap.PAGESIZE - tensor.nbytes : mmap.PAGESIZE].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.emulated
def test_a_row_with_too_many_drafts_reads_nothing_past_its_table(verify):
    if verify.on_card:
        pytest.skip("on a card, sanitize.py finds such reads")
    case = verify.case(lengths=[1, 4], slots=[[0, 1], [2, 3]])
    assert verify.changed_slots(case | {"slots": before_a_forbidden_page(case["slots"])}) == {0}


# On a CPU the 4 GiB buffers below cost only the pages that are touched.


@pytest.mark.emulated
@pytest.mark.also_verify
def test_slots_beyond_2_to_the_31_elements(kernel):
    heads = (16, 32) if kernel.on_card else (1, 2)
    case = kernel.case(lengths=[3, 2], heads=heads, state_dtype=torch.bfloat16, pool_slots=2, slots=[0, 1])
    small = case["state"].tensor
    large = small.new_empty(4100, 2**19)[:, : small[0].numel()].view(-1, *small.shape[1:])
    used, bystanders = [1, 4099], [0, 2, 3, 4, 4095, 4096, 4098]
    large[used], large[bystanders] = small, 7.0
    expected = kernel.check(case)
    out, _ = kernel.run(with_pool(case, large) | {"slots": case["slots"].new_tensor(used)})
    assert same_bits(out, expected.out)
    assert same_bits(large[used], expected.state)
    assert (large[bystanders] == 7).all()


@pytest.mark.also_verify
def test_tokens_beyond_2_to_the_31_elements(kernel):
    tokens, stride = (2112, 2**20) if kernel.on_card or kernel.phase == "prefill" else (5, 2**29)
    length = kernel.length(tokens if kernel.on_card else min(tokens, 72))
    case = kernel.case(shape=(tokens,), cu_seqlens=[tokens - length, tokens], heads=(1, 1))
    compact = kernel.run(fork(case))
    rows = case["q"].new_empty((tokens - 1) * stride + 2048).as_strided((tokens, 1, 2048), (stride, stride, 1))
    for column, name in enumerate("qkv"):
        case[name] = rows[..., 256 * column :][..., : case[name].shape[-1]].copy_(case[name])
    out = rows[..., 1024:][..., : case["v"].shape[-1]].fill_(math.nan)
    assert_same_bits(kernel.run(case, out=out), compact)


@pytest.mark.also_verify
def test_a_call_keeps_none_of_its_tensors_alive(kernel):
    # No other test has this pool size, so this is the call that builds the plan.
    case = kernel.case(lengths=[6], pool_slots=13)
    tensors = [kernel.call(case).out, case["state"].tensor, case["slots"], *token_inputs(case).values()]
    references = [weakref.ref(tensor) for tensor in tensors]
    del case, tensors
    gc.collect()
    assert not any(reference() is not None for reference in references)
