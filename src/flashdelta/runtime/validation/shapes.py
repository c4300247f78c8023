"""Checks of one tensor's shape."""

from collections.abc import Sequence

from torch import Tensor


def expect_shape(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)} ({meaning}), got {list(tensor.shape)}")


def check_axes(name: str, tensor: Tensor, axes: tuple[str, ...]) -> None:
    """The native calls infer the rule and the form of a call from shapes, so a wrong rank could select another."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(tensor.shape)}")
