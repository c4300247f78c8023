"""Runs a case on one back end and compares everything it touched with the float64 reference."""

import contextlib
import copy
import math
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from cases import ModelledJournal, make_case, pool_of
from oracle import Expectation, buffers
from torch.overrides import TorchFunctionMode

import flashdelta as fd
from flashdelta.call import MAX_DRAFTS

# Relative L2 errors against float64, before the rounding of the dtype that stores the result.
DECODE_TOLERANCE = 1e-5
FP32_TOLERANCE = 1e-4
TF32_TOLERANCE = 3e-3
HALF_TOLERANCE = 6e-3
REPEATED_KEY_TOLERANCE = {"gdn": 1.5e-2, "kda": 4e-2, "gdn2": 4e-2}

# One token or state may err by this many tolerances, so that a long, correct run cannot hide a local fault.
_OUTLIER_FACTOR = 10
# Results that have decayed below this count as zero.
_NEGLIGIBLE = 1e-15


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self):
        return self.name != "torch" and self.device == "cpu"


@dataclass(frozen=True)
class Kernel:
    """One call on one back end."""

    backend: Backend
    phase: str

    @property
    def on_card(self):
        return self.backend.device == "cuda"

    def switch(self, phase):
        return Kernel(self.backend, phase)

    def size(self, full, *, interpreted):
        return interpreted if self.backend.interpreted else full

    def length(self, tokens):
        """Only prefill has chunks. In the interpreter, where every token is slow, a few reach all of a step's code."""
        if self.backend.interpreted and self.phase != "prefill":
            return min(tokens, 4)
        return min(tokens, MAX_DRAFTS) if self.phase == "verify" else tokens

    def case(self, rule="gdn", *, dims=None, dtype=torch.bfloat16, **options):
        """`make_case` on this back end's device. Skips the test if the back end refuses such a call."""
        name, device = self.backend
        dims = dims or ((128, 128) if self.on_card or name == "sm90" else self.size((32, 64), interpreted=(32, 8)))
        key_heads, value_heads = options.setdefault("heads", self.size((1, 2), interpreted=(1, 1)))
        shape = {"key_dim": dims[0], "value_dim": dims[1], "group": value_heads // key_heads}
        shape |= {"layout": options.get("layout", "vk"), "tree": options.get("parents") is not None}
        with _skipping_refusals():
            fd.select_backend(self.phase, device=device, dtype=dtype, backend=name, **shape)
        return make_case(rule, dims=dims, dtype=dtype, device=device, **options)

    def tolerance(self, case, *, half=HALF_TOLERANCE):
        if self.phase != "prefill":
            return DECODE_TOLERANCE
        return FP32_TOLERANCE if case["q"].dtype == torch.float32 or self.backend.name == "torch" else half

    def complete(self, case):
        """The arguments of the call that stands for a case."""
        return case

    def call(self, case, **options):
        with _skipping_refusals():
            result = getattr(fd, self.phase)(**self.complete(case), **options, backend=self.backend.name)
        return fd.Result(result, pool_of(case["state"]).tensor) if self.phase == "verify" else result

    def run(self, case, **options):
        """`call`, with NaN in every output and scratch buffer that it allocates."""
        with _PoisonedAllocations():
            return self.call(case, **options)

    def check(self, case, *, tolerance=None, **options):
        """`run`, then compare with the reference, and see that no byte changed that should not have."""
        tolerance = tolerance or self.tolerance(case)
        read_only, out, pool = _read_only(case), options.get("out"), pool_of(case["state"])
        read_only_before, out_before = {name: t.clone() for name, t in read_only.items()}, copy.deepcopy(out)
        expected = Expectation(self.phase, self.complete(case))

        with _writing_only(expected, case, tolerance):
            result = self.run(case, **options)
            assert_close(result.out.flatten(0, -3), expected.out.flatten(0, -3), tolerance, "out")

        for name, tensor in read_only.items():
            assert same_bits(tensor, read_only_before[name]), f"{name} was modified"
        if out is None:
            assert result.out.dtype == case["v"].dtype
        else:
            assert result.out is out
            assert _same_storage(out_before.copy_(out), out), "bytes around out were modified"
        assert result.out.shape == expected.out.shape
        assert not result.out[(expected.out == 0).flatten(-2).all(-1)].any(), "null tokens must output zeros"
        if pool is None:
            assert result.state.dtype == torch.float32
            assert_close(result.state, expected.states, tolerance, "state")
        else:
            assert result.state is pool.tensor
        return result

    def changed_slots(self, case):
        """`check`, and say which states of the pool it changed."""
        before = case["state"].tensor.clone()
        after = self.check(case).state
        return {slot for slot in range(len(before)) if not same_bits(before[slot], after[slot])}

    def check_commit(self, journal, *, tolerance=DECODE_TOLERANCE, **lists):
        """`commit`, checked likewise. `slots` and `accepted` are lists."""
        arguments = {name: journal.marks.new_tensor(values, dtype=torch.int32) for name, values in lists.items()}
        case = {"state": journal, **arguments}
        with _writing_only(Expectation("commit", case), case, tolerance), _PoisonedAllocations():
            fd.commit(journal, **arguments, backend=self.backend.name)


class VerifyInPlace(Kernel):
    """A verify that does the work of a decode, so that the two can share tests.

    Its table is null except in the column of each row's last token, and the row resumes from that column too.
    """

    def case(self, rule="gdn", **options):
        if options.get("state", "pool") != "pool" or options.get("write_slots") is not None:
            pytest.skip("a verify needs a pool, and has no write slots")
        return super().case(rule, **options)

    def complete(self, case):
        slots, offsets = case["slots"], case.get("cu_seqlens")
        lengths = torch.full_like(slots, case["q"].size(1)) if offsets is None else offsets.diff()
        accepted = lengths.clamp(1, MAX_DRAFTS)
        is_last = torch.arange(1, MAX_DRAFTS + 1, device=slots.device) == accepted[:, None]
        return case | {"slots": torch.where(is_last, slots[:, None], -1), "accepted": accepted}


@contextlib.contextmanager
def _skipping_refusals():
    try:
        yield
    except fd.BackendError as refusal:
        pytest.skip(str(refusal))


def _read_only(case):
    tensors = {name: value for name, value in case.items() if isinstance(value, torch.Tensor)}
    return {
        name: t.detach() for name, t in (tensors | ({"norm.gate": case["norm"].gate} if "norm" in case else {})).items()
    }


@contextlib.contextmanager
def _writing_only(expected, case, tolerance):
    """The body must make the expected writes, and keep every other byte of the buffers and around them."""
    actual = buffers(case)
    before = copy.deepcopy(actual)
    yield
    for name, tensor in actual.items():
        writes = expected.writes[name]
        if name in ("pool", "snapshots", "checkpoints"):
            writes = {index: state for index, state in writes.items() if not _equal(before[name][index], state)}
            if writes:
                states = torch.stack([tensor[index] for index in writes])
                assert_close(states, torch.stack(list(writes.values())), tolerance, f"{name}{list(writes)[:20]}")
        elif name.endswith("history"):
            for index, window in writes.items():
                before[name][index][:, : window.size(1)] = window
                assert _equal(before[name][index], tensor[index]), f"{name}[{index}] is wrong"
        elif name == "journal.marks":
            for slot, marks in writes.items():
                assert (tensor[slot, :, : len(marks)] == marks).all(), f"{name}[{slot}] is {tensor[slot].tolist()}"
        for index in writes:
            before[name][index] = tensor[index]
    for name, tensor in actual.items():
        assert _same_storage(before[name], tensor), f"an idle part of {name}, or its padding, was modified"
    if isinstance(case["state"], ModelledJournal):
        case["state"].poison_spare_records()


def _equal(first, second):
    return torch.allclose(first.double(), second.double(), rtol=0, atol=0, equal_nan=True)


def assert_close(actual, expected, tolerance, name="result"):
    """Relative L2 error, overall and for each item of the first axis. `expected` may be a number."""
    if not isinstance(expected, torch.Tensor):
        expected = torch.full(actual.shape, expected, dtype=torch.float64, device=actual.device)
    assert actual.shape == expected.shape
    if actual.numel() == 0:
        return
    assert actual.isfinite().all(), f"{name} is not finite"
    allowed = tolerance + torch.finfo(actual.dtype).eps / 2
    expected = expected.double().reshape(len(expected), -1)
    errors = (actual.double().reshape(expected.shape) - expected).norm(dim=1)
    sizes = expected.norm(dim=1) + _NEGLIGIBLE / allowed
    error = (errors.norm() / sizes.norm()).item()
    assert error <= allowed, f"{name} errs by {error:.2e}, above {allowed:.2e}"
    worst, index = (errors / sizes.maximum(sizes.square().mean().sqrt())).max(0)
    assert worst.item() <= _OUTLIER_FACTOR * allowed, f"{name}[{index.item()}] errs by {worst.item():.2e}"


def same_bits(first, second):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(integer), second.view(integer))


def assert_same_bits(first, second):
    assert same_bits(first.out, second.out), "the outputs differ"
    assert same_bits(first.state, second.state), "the states differ"


def assert_same_buffers(first, second):
    """Two cases' pools, histories and side buffers."""
    for (name, ours), theirs in zip(buffers(first).items(), buffers(second).values(), strict=True):
        assert _same_storage(ours, theirs), f"{name} differs"


def _same_storage(first, second):
    return torch.equal(*(t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in (first, second)))


class _PoisonedAllocations(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            if result.is_floating_point():
                result.fill_(math.nan)
            elif result.dtype == torch.uint8:
                result.fill_(0xFF)  # NaN as any float, and -1 as any integer
        return result
