"""`return_intermediate_states` gives the state that enters each chunk, in FLA's order, shape and dtype."""

import itertools

import pytest
import torch
from cases import make_case, offsets, token_inputs
from harness import FP32_TOLERANCE, HALF_TOLERANCE, assert_close, same_bits

import flashdelta as fd
from flashdelta.adapters import fla

CALLS = {"gdn": fla.chunk_gdn, "kda": fla.chunk_kda, "gdn2": fla.chunk_gdn2}
# An empty row, one of exactly a chunk, one that is a token longer, one of a single token, and padding.
LENGTHS = [0, 64, 65, 1, 150, 0]
CHUNKS = 7


def packed(rule="gdn", device="cpu", **options):
    shape = 1, sum(LENGTHS)
    return make_case(rule, shape=shape, lengths=LENGTHS, state="tensor", device=device, **options)


def run(rule, case, **options):
    options = {"output_final_state": True, "return_intermediate_states": True} | options
    return CALLS[rule](
        *token_inputs(case).values(),
        initial_state=case["state"],
        state_v_first=case["layout"] == "vk",
        cu_seqlens=case.get("cu_seqlens"),
        use_qk_l2norm_in_kernel=True,
        **options,
    )


def entering_states(case, size):
    """By the reference, a chunk at a time."""
    batch, tokens = case["q"].shape[:2]
    bounds = case["cu_seqlens"].tolist() if "cu_seqlens" in case else offsets([tokens] * batch)
    inputs = [t.flatten(0, 1)[None] for t in token_inputs(case).values()]
    initial = torch.zeros_like(fd.reference(**case)[1]) if case["state"] is None else case["state"]
    states = []
    for state, (start, end) in zip(initial.double()[:, None], itertools.pairwise(bounds), strict=True):
        for first in range(start, end, size):
            states.append(state)
            chunk = (t[:, first : min(first + size, end)] for t in inputs)
            state = fd.reference(*chunk, state=state, layout=case["layout"])[1]
    return torch.cat(states).unflatten(0, (batch, -1))


def check(rule, case, size=64, **options):
    out, final, states = run(rule, case, chunk_size=size, **options)
    (expected_out, expected_final), expected = fd.reference(**case), entering_states(case, size)
    tolerance = FP32_TOLERANCE if out.dtype == torch.float32 else HALF_TOLERANCE
    assert (states.shape, states.dtype, final.dtype) == (expected.shape, case["k"].dtype, torch.float32)
    assert states.is_contiguous()
    assert_close(out.flatten(0, 1), expected_out.flatten(0, 1), tolerance, "out")
    assert_close(final, expected_final, tolerance, "final state")
    assert_close(states.flatten(0, 1), expected.flatten(0, 1), tolerance, "intermediate states")


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """An entry that nothing writes then shows."""
    allocate = torch.Tensor.new_empty

    def poisoned(*arguments, **options):
        tensor = allocate(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.mark.emulated
@pytest.mark.sampled
@pytest.mark.parametrize(("rule", "size"), [("gdn", 16), ("gdn", 64), ("kda", 32), ("gdn2", 64)])
@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_packed_rows_on_each_back_end(prefill, rule, size, layout, monkeypatch):
    monkeypatch.setenv("FLASHDELTA_BACKEND", prefill.backend.name)
    lengths = [0, size, size + 1, 1, 2 * size + 5, 0]
    check(rule, prefill.case(rule, shape=(1, sum(lengths)), lengths=lengths, state="tensor", layout=layout), size)


@pytest.mark.parametrize("rule", CALLS)
@pytest.mark.parametrize("tokens", [1, 64, 128, 130])
@pytest.mark.parametrize("state", ["tensor", None])
def test_a_batch_has_an_axis_of_its_own(rule, tokens, state):
    check(rule, make_case(rule, shape=(2, tokens), state=state, layout="kv", dtype=torch.float32))


def test_tokens_outside_every_row_have_no_chunk():
    check("gdn", make_case(shape=(1, 200), cu_seqlens=[3, 70, 100], state=None, dtype=torch.float16))


@pytest.mark.parametrize("shape", [(2, 0), (0, 70)])
def test_a_call_without_tokens_has_no_chunk(shape):
    states = run("gdn", make_case(shape=shape, state="tensor"))[2]
    assert states.shape == (shape[0], 2 if shape[1] else 0, 2, 64, 32)


def test_they_do_not_need_the_final_state():
    case = packed()
    _, final, states = run("gdn", case, output_final_state=False)
    assert final is None
    assert same_bits(states, run("gdn", case)[2])


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_a_graph_gets_room_for_any_offsets(rule):
    case = packed(rule)
    states = run(rule, case, use_graph=True, max_num_seqs=len(LENGTHS))[2]
    assert states.size(1) == 5 + len(LENGTHS) - 1
    assert same_bits(states[:, :CHUNKS], run(rule, case)[2])
    assert not states[:, CHUNKS:].any()


def counting_hints(device):
    rows_and_chunks = [[row, chunk] for row, length in enumerate(LENGTHS) for chunk in range(-(-length // 64))]
    return {
        "cu_seqlens_cpu": torch.tensor(offsets(LENGTHS)),
        "chunk_indices": torch.tensor(rows_and_chunks, device=device),
        "use_graph": True,
    }


@pytest.mark.parametrize("hint", ["cu_seqlens_cpu", "chunk_indices"])
def test_a_hint_gives_the_same_count(hint):
    check("gdn", packed(), **{hint: counting_hints("cpu")[hint]})


@pytest.mark.slow
@pytest.mark.parametrize("hint", [None, "chunk_indices", "use_graph"])
def test_a_call_with_a_static_count_traces_whole(hint, monkeypatch):
    monkeypatch.undo()  # the poison cannot be traced
    case = packed() if hint else make_case(shape=(2, 130), state="tensor")
    options = {"initial_state": case["state"], "cu_seqlens": case.get("cu_seqlens"), "state_v_first": True}
    options |= {"output_final_state": True, "return_intermediate_states": True, "use_qk_l2norm_in_kernel": True}
    options |= {hint: counting_hints("cpu")[hint]} if hint else {}
    compiled = torch.compile(fla.chunk_gdn, backend="aot_eager", fullgraph=True)
    inputs = token_inputs(case)
    assert all(map(same_bits, compiled(**inputs, **options), fla.chunk_gdn(**inputs, **options)))


@pytest.mark.gpu
@pytest.mark.parametrize("hint", ["cu_seqlens_cpu", "chunk_indices", "use_graph"])
def test_a_hint_spares_the_sync(hint):
    case, option = packed(device="cuda", dims=(128, 128)), {hint: counting_hints("cuda")[hint]}
    expected = run("gdn", case)[2]
    torch.cuda.set_sync_debug_mode("error")
    try:
        states = run("gdn", case, **option)[2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert same_bits(states[:, :CHUNKS], expected)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cu_seqlens", lambda case: case["cu_seqlens"][None]),
        ("v", lambda case: case["v"][0]),
        ("state", lambda case: case["state"][1:]),
    ],
)
def test_bad_input_is_named(name, change):
    case = packed()
    with pytest.raises(ValueError, match=f"^{name} must have shape"):
        run("gdn", case | {name: change(case)})
