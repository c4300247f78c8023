"""The package's checked calls, sized for each back end, and skipped where one has a known limit."""

import contextlib

import pytest
import torch
from cases import make_case, pool_of

import flashdelta as fd
from flashdelta.spec.problem import MAX_DRAFTS
from flashdelta.tools.checking.compare import (  # noqa: F401
    DECODE_TOLERANCE,
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    REPEATED_KEY_TOLERANCE,
    assert_close,
    same_bits,
    same_storage,
)
from flashdelta.tools.checking.kernel import Backend  # noqa: F401
from flashdelta.tools.checking.kernel import Kernel as CheckedKernel
from flashdelta.tools.checking.oracle import buffers

TF32_TOLERANCE = 3e-3


class Kernel(CheckedKernel):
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
        """`make_case` on this back end's device. Skips the test if such a call is beyond the back end."""
        name, device = self.backend
        dims = dims or (
            (128, 128) if self.on_card or self.backend.is_cuda else self.size((32, 64), interpreted=(32, 8))
        )
        options.setdefault("heads", self.size((1, 2), interpreted=(1, 1)))
        shape = {"dtype": dtype, "key_dim": dims[0], "value_dim": dims[1]}
        with self._skipping_known_limits(lambda: _is_beyond_cuda(name, self.phase, **shape)):
            fd.select_backend(self.phase, device=device, backend=name, **shape)
        return make_case(rule, dims=dims, dtype=dtype, device=device, **options)

    def complete(self, case):
        """The arguments of the call that stands for a case."""
        return case

    def invoke(self, function, arguments):
        with self._skipping_known_limits(lambda: _is_call_beyond_cuda(self.backend.name, function.__name__, arguments)):
            return super().invoke(function, arguments)

    @contextlib.contextmanager
    def _skipping_known_limits(self, is_beyond_cuda):
        """Any other refusal fails the test, so that one which grows by mistake cannot quietly cost us tests."""
        try:
            yield
        except fd.BackendError as refusal:
            if self.backend.is_cuda and is_beyond_cuda():
                pytest.skip(str(refusal))
            raise

    def changed_slots(self, case):
        """`check`, and say which states of the pool it changed."""
        after = pool_of(case["state"]).tensor
        before = after.clone()
        self.check(case)
        return {slot for slot in range(len(before)) if not same_bits(before[slot], after[slot])}


class VerifyInPlace(Kernel):
    """A verify that does the work of a decode, so that the two can share tests.

    Its table is null except in the column of each row's last token, and the row resumes from that column too.
    """

    def case(self, rule="gdn", **options):
        if options.get("state", "pool") != "pool" or options.get("write_slots") is not None:
            pytest.skip("a verify needs a pool, and has no write slots")
        return super().case(rule, **options)

    def call(self, case, **options):
        return super().call(self.complete(case), **options)

    def check(self, case, **options):
        return Kernel(self.backend, self.phase).check(self.complete(case), **options)

    def complete(self, case):
        slots, offsets = case["slots"], case.get("cu_seqlens")
        lengths = torch.full_like(slots, case["q"].size(1)) if offsets is None else offsets.diff()
        accepted = lengths.clamp(1, MAX_DRAFTS)
        is_interpreted = self.backend.name == "triton" and not self.on_card  # where each column costs time
        columns = max(accepted.tolist(), default=1) if is_interpreted else MAX_DRAFTS
        is_last = torch.arange(1, columns + 1, device=slots.device) == accepted[:, None]
        return case | {"slots": torch.where(is_last, slots[:, None], -1), "accepted": accepted}


def _is_beyond_cuda(name, phase, *, dtype, key_dim, value_dim):
    """The limits that the docs give for the CUDA kernels, stated apart from the code that enforces them."""
    is_beyond_prefill = name == "sm90" and phase == "prefill" and (dtype == torch.float32 or key_dim > 128)
    return is_beyond_prefill or not {key_dim, value_dim} <= {64, 96, 128, 192, 256}


def _is_call_beyond_cuda(name, phase, arguments):
    if phase == "commit":
        return False
    q, v = arguments["q"], arguments["v"]
    return _is_beyond_cuda(name, phase, dtype=q.dtype, key_dim=q.size(-1), value_dim=v.size(-1))


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_same_bits(first, second):
    assert same_bits(first.out, second.out), "the outputs differ"
    assert first.state is second.state is None or same_bits(first.state, second.state), "the states differ"


def assert_same_buffers(first, second):
    """Two cases' pools, histories and side buffers."""
    for (name, ours), theirs in zip(buffers(first).items(), buffers(second).values(), strict=True):
        assert same_storage(ours, theirs), f"{name} differs"
