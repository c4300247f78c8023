"""The SGLang recipe, on tensors laid out as SGLang's are, against the float64 reference."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cases import LAYER, blank_like, indices, make_case, offsets, take_tokens, token_inputs
from harness import DECODE_TOLERANCE, FP32_TOLERANCE, HALF_TOLERANCE, assert_close, same_bits

import flashdelta as fd

recipe = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sglang_recipe.py")))
SLOTS = 6
pytestmark = [
    pytest.mark.parametrize("rule", ["gdn", "kda"]),
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
]


class Batch:
    """Requests over a page-strided pool. `before` is the pool as they found it."""

    def __init__(self, rule, device, lengths, slots):
        shape = {"dims": (128, 128)} if device == "cuda" else {"dims": (16, 8), "dtype": torch.float32}
        layout = {"pool_slots": SLOTS, "channels_last": rule == "kda", "shape": (1, sum(lengths))}
        case = self.case = make_case(rule, lengths=lengths, slots=slots, device=device, **layout, **shape, **LAYER)
        self.slots, self.starts = slots, offsets(lengths)
        self.pool, self.before = case["state"], copy.deepcopy(case["state"])
        self.prefill_tolerance = HALF_TOLERANCE if device == "cuda" else FP32_TOLERANCE

    def call(self, function, **arguments):
        layer = {name: self.case[name] for name in ("gates", "conv", "norm")}
        rows = {"cache_indices": self.case["slots"], "query_start_loc": self.case["cu_seqlens"]}
        return function(*token_inputs(self.case).values(), pool=self.pool, **rows, **layer, **arguments)

    def after(self, row, steps):
        """The outputs, state and window that these of a request's tokens lead to."""
        slot, tokens = self.slots[row], [self.starts[row] + step for step in steps]
        case = take_tokens(self.case, slice(None), tokens)
        out, states = fd.reference(**case | {"state": self.before, "slots": indices(case, [slot]), "cu_seqlens": None})
        inputs = torch.cat([case[name][0].flatten(1) for name in "qkv"], dim=1).T
        return out[0], states[slot], torch.cat([self.before.history[slot], inputs], dim=1)[:, len(tokens) :]

    def check_state(self, state, window, row, steps, tolerance):
        _, expected_state, expected_window = self.after(row, steps)
        assert_close(state, expected_state, tolerance)
        assert torch.equal(window, expected_window)

    def check_advanced(self, out, tolerance, also_written=()):
        for row, slot in enumerate(self.slots):
            own = out[0, self.starts[row] : self.starts[row + 1]]
            if slot < 0:
                assert not own.any()
                continue
            assert_close(own, self.after(row, range(len(own)))[0], tolerance)
            self.check_state(self.pool.tensor[slot], self.pool.history[slot], row, range(len(own)), tolerance)
        self.check_untouched(set(range(SLOTS)) - {*self.slots, *also_written})

    def check_untouched(self, slots):
        for slot in slots:
            assert same_bits(self.pool.tensor[slot], self.before.tensor[slot])
            assert same_bits(self.pool.history[slot], self.before.history[slot])


def test_decode_serves_slot_zero_and_skips_padding(rule, device):
    batch = Batch(rule, device, [1, 1, 1, 1], [3, -1, 0, -1])
    batch.check_advanced(batch.call(recipe.decode), DECODE_TOLERANCE)


@pytest.mark.parametrize("lengths", [[130, 0, 64, 5, 65], [3, 0, 1, 0, 7]], ids=str)
def test_extend_returns_the_state_at_the_start_of_every_chunk(rule, device, lengths):
    batch = Batch(rule, device, lengths, [0, 1, 4, -1, 2])
    out, starts = batch.call(recipe.extend, seq_lens_cpu=lengths)
    batch.check_advanced(out, batch.prefill_tolerance)
    chunks = [(row, start) for row, length in enumerate(lengths) for start in range(0, length, 64)]
    for (row, start), state, window in zip(chunks, starts.tensor, starts.history, strict=True):
        if batch.slots[row] >= 0:
            batch.check_state(state, window, row, range(start), batch.prefill_tolerance)


def test_a_tracked_state_goes_straight_to_its_slot(rule, device):
    batch = Batch(rule, device, [130, 70, 20], [1, 2, 3])
    tracks = {"track_indices": indices(batch.case, [0, -1, 4]), "track_lens": indices(batch.case, [129, 70, 20])}
    out = batch.call(recipe.extend_and_track, **tracks)
    batch.check_advanced(out, batch.prefill_tolerance, also_written=[0])
    batch.check_state(batch.pool.tensor[0], batch.pool.history[0], 0, range(128), batch.prefill_tolerance)


@pytest.mark.parametrize(
    ("parents", "paths"),
    [(None, [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]), ([0, 0, 0, 1], [[0], [0, 1], [0, 2], [0, 1, 3]])],
    ids=["chain", "tree"],
)
def test_verify_fills_the_side_buffer_and_leaves_the_pool(rule, device, parents, paths):
    batch, rows = Batch(rule, device, [4, 4, 4], [2, -1, 0]), [1, 3, 0]
    states, windows = blank_like(batch.case, 4, 5)
    junk = states.clone()
    out = batch.call(
        recipe.target_verify,
        intermediate_states_buffer=states,
        intermediate_state_indices=indices(batch.case, rows),
        intermediate_conv_window=windows,
        retrieve_parent_token=indices(batch.case, parents and [parents] * 3),
    )
    for row in (0, 2):
        for step, path in enumerate(paths):
            assert_close(out[0, 4 * row + step], batch.after(row, path)[0][-1], DECODE_TOLERANCE)
            batch.check_state(states[rows[row], step], windows[rows[row], step], row, path, DECODE_TOLERANCE)
    assert not out[0, 4:8].any()
    assert same_bits(states[2:], junk[2:]) and same_bits(states[:, 4], junk[:, 4])
    batch.check_untouched(range(SLOTS))
