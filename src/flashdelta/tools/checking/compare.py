"""The limits on error, and comparisons that raise `Mismatch` past them."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# Relative L2 errors against float64, before the rounding of the dtype that stores the result.
DECODE_TOLERANCE = 1e-5
FP32_TOLERANCE = 1e-4
HALF_TOLERANCE = 6e-3
REPEATED_KEY_TOLERANCE = 1.5e-2  # also for any beta up to 2

# One token or state may err by this many tolerances, so that a long, correct run cannot hide a local fault.
_OUTLIER_FACTOR = 10
# Results that have decayed below this count as zero.
_NEGLIGIBLE = 1e-15


class Error(NamedTuple):
    """A relative L2 error, and the most that it may be."""

    value: float
    limit: float


class Mismatch(AssertionError):
    """A call gave or wrote something that it should not have."""

    def __init__(self, message: str, error: Error | None = None) -> None:
        super().__init__(message)
        self.error = error


def require(condition: object, message: str, error: Error | None = None) -> None:
    """An `assert` that `python -O` keeps."""
    if not condition:
        raise Mismatch(message, error)


def assert_close(actual: Tensor, expected: Tensor | float, tolerance: float, name: str = "result") -> Error:
    """Compare overall, and for each item of the first axis. Returns the overall error."""
    if not isinstance(expected, Tensor):
        expected = torch.full(actual.shape, expected, dtype=torch.float64, device=actual.device)
    require(actual.shape == expected.shape, f"{name} has shape {list(actual.shape)}, not {list(expected.shape)}")
    limit = tolerance + torch.finfo(actual.dtype).eps / 2
    if actual.numel() == 0:
        return Error(0.0, limit)
    require(actual.isfinite().all(), f"{name} is not finite")
    expected = expected.double().reshape(len(expected), -1)
    errors = (actual.double().reshape(expected.shape) - expected).norm(dim=1)
    sizes = expected.norm(dim=1) + _NEGLIGIBLE / limit
    overall = Error((errors.norm() / sizes.norm()).item(), limit)
    require(overall.value <= limit, f"{name} errs by {overall.value:.2e}, above {limit:.2e}", overall)
    worst, index = (errors / sizes.maximum(sizes.square().mean().sqrt())).max(0)
    local = Error(worst.item(), _OUTLIER_FACTOR * limit)
    require(local.value <= local.limit, f"{name}[{index.item()}] errs by {local.value:.2e}", local)
    return overall


def worst_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The largest relative L2 error of any pair, or NaN if one has it."""
    errors = [(got - want).norm() / want.norm() for got, want in zip(actual, expected, strict=True)]
    return torch.stack(errors).max().item()


def require_repeatable(first: Mapping[str, Tensor], rerun: Callable[[], Mapping[str, Tensor]], runs: int) -> None:
    """Every later run must give the bits of the first, which counts as one of the `runs`."""
    for run in range(2, runs + 1):
        for name, tensor in rerun().items():
            require(same_bits(tensor, first[name]), f"run {run} left another {name} than run 1")


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whatever their dtypes. NaN equals NaN."""
    return torch.allclose(first.double(), second.double(), rtol=0, atol=0, equal_nan=True)


def same_bits(first: Tensor, second: Tensor) -> bool:
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(integer), second.view(integer))


def same_storage(first: Tensor, second: Tensor) -> bool:
    """The bits of the buffers that hold two views, padding included."""
    return torch.equal(bytes_behind(first), bytes_behind(second))


def bytes_behind(view: Tensor) -> Tensor:
    return view.new_empty(0, dtype=torch.uint8).set_(view.untyped_storage())
