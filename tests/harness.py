"""Runs a case on one back end and compares everything it touched with the float64 reference."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from cases import make_case, token_inputs
from torch.overrides import TorchFunctionMode

import flashdelta as fd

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
    """One of the two calls on one back end."""

    backend: Backend
    phase: str

    @property
    def on_card(self):
        return self.backend.device == "cuda"

    def size(self, full, *, interpreted):
        return interpreted if self.backend.interpreted else full

    def length(self, tokens):
        """Decode has no chunks, so in the interpreter, where every token is slow, a few reach all of its code."""
        return min(tokens, 4) if self.backend.interpreted and self.phase == "decode" else tokens

    def case(self, rule="gdn", *, dims=None, dtype=torch.bfloat16, **options):
        """`make_case` on this back end's device. Skips the test if the back end refuses such a call."""
        name, device = self.backend
        key_dim, value_dim = dims = dims or ((128, 128) if self.on_card else self.size((32, 64), interpreted=(32, 8)))
        options.setdefault("heads", self.size((1, 2), interpreted=(1, 1)))
        try:
            fd.select_backend(
                self.phase, device=device, dtype=dtype, key_dim=key_dim, value_dim=value_dim, backend=name
            )
        except fd.BackendError as refusal:
            pytest.skip(str(refusal))
        return make_case(rule, dims=dims, dtype=dtype, device=device, **options)

    def tolerance(self, case, *, half=HALF_TOLERANCE):
        if self.phase == "decode":
            return DECODE_TOLERANCE
        return FP32_TOLERANCE if case["q"].dtype == torch.float32 or self.backend.name == "torch" else half

    def call(self, case, **options):
        return getattr(fd, self.phase)(**case, **options, backend=self.backend.name)

    def run(self, case, **options):
        """`call`, with NaN in every output and scratch buffer that it allocates."""
        with _PoisonedAllocations():
            return self.call(case, **options)

    def check(self, case, *, tolerance=None, **options):
        """`run`, then compare with the reference, and see that no byte changed that should not have."""
        tolerance = tolerance or self.tolerance(case)
        expected_out, expected_state = fd.reference(**case)
        state, out = case["state"], options.get("out")
        pool = state.tensor if isinstance(state, fd.StatePool) else None
        read_only = token_inputs(case) | ({"state": state} if isinstance(state, torch.Tensor) else {})
        read_only_before = {name: tensor.clone() for name, tensor in read_only.items()}
        pool_before, out_before = (None if t is None else _clone_with_storage(t) for t in (pool, out))

        result = self.run(case, **options)

        for name, tensor in read_only.items():
            assert same_bits(tensor, read_only_before[name]), f"{name} was modified"
        if out is None:
            assert result.out.dtype == case["v"].dtype
        else:
            assert result.out is out
            assert _same_storage(out_before.copy_(out), out), "bytes around out were modified"
        assert_close(result.out.flatten(0, -3), expected_out.flatten(0, -3), tolerance, "out")
        assert result.out.shape == expected_out.shape
        assert not result.out[(expected_out == 0).flatten(-2).all(-1)].any(), "null tokens must output zeros"
        if pool is None:
            assert result.state.dtype == torch.float32
            assert_close(result.state, expected_state, tolerance, "state")
        else:
            assert result.state is pool
            kept = torch.isclose(expected_state, pool_before.double(), rtol=0, atol=0, equal_nan=True)
            written = ~kept.flatten(1).all(1)
            assert_close(pool[written], expected_state[written], tolerance, "state")
            pool_before[written] = pool[written]
            assert _same_storage(pool_before, pool), "an idle slot or the pool's padding was modified"
        return result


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
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(integer), second.view(integer))


def assert_same_bits(first, second):
    assert same_bits(first.out, second.out), "the outputs differ"
    assert same_bits(first.state, second.state), "the states differ"


def _clone_with_storage(view):
    return view.new_empty(0).set_(view.untyped_storage().clone(), view.storage_offset(), view.shape, view.stride())


def _same_storage(first, second):
    return torch.equal(*(t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in (first, second)))


class _PoisonedAllocations(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty) and result.is_floating_point():
            result.fill_(math.nan)
        return result
