"""A range of value heads, and the channels of the convolution that go with it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Heads:
    """`values` indexes an axis of value heads. `channels` are the parts of an axis of q, k and v channels."""

    values: slice
    channels: tuple[slice, ...]
    is_all: bool

    @classmethod
    def of(cls, name: str, heads: range | None, states: Tensor, history: Tensor | None) -> Self:
        """The argument `name`, as a choice among `[..., HV, V, K]` states and their `[..., C, entries]` history."""
        total, value_dim, key_dim = states.shape[-3:]
        if heads is not None and not isinstance(heads, range):
            raise TypeError(f"{name} must be a range of value heads, got {type(heads).__name__}")
        if heads is None or heads == range(total):
            return cls(slice(0, total), () if history is None else (slice(0, history.size(-2)),), True)
        if heads.step != 1 or not 0 <= heads.start < heads.stop <= total:
            raise ValueError(f"{name} must be one or more consecutive value heads out of {total}, got {heads}")
        values = slice(heads.start, heads.stop)
        if history is None:
            return cls(values, (), False)

        key_heads, spare = divmod(history.size(-2) - total * value_dim, 2 * key_dim)
        if spare or key_heads < 1 or total % key_heads:
            raise ValueError(f"{name} needs a history of 2 H K + HV V channels, and this one has {history.size(-2)}")
        group = total // key_heads
        first, end = heads.start // group, -(-heads.stop // group)
        if end - first > 1 and len(heads) != (end - first) * group:
            raise ValueError(
                f"{name} must be whole groups of the {group} value heads that share a key head, or lie within one "
                f"group; got {heads}"
            )
        keys = key_heads * key_dim
        q = slice(first * key_dim, end * key_dim)
        k = slice(keys + q.start, keys + q.stop)
        v = slice(2 * keys + heads.start * value_dim, 2 * keys + heads.stop * value_dim)
        return cls(values, (q, k, v), False)

    @property
    def count(self) -> int:
        return self.values.stop - self.values.start

    @property
    def channel_counts(self) -> list[int]:
        return [part.stop - part.start for part in self.channels]

    def channels_in(self, tensor: Tensor, axis: int) -> list[Tensor]:
        """A view of each part."""
        return [tensor.narrow(axis, part.start, part.stop - part.start) for part in self.channels]

    def take_channels(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor if self.is_all else torch.cat(self.channels_in(tensor, axis), axis)
