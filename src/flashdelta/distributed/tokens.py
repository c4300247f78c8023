"""A rank's per-token inputs, and the calls that run some of them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..api import prefill
from ..spec.fusions import GatedNorm, ShortConv
from ..spec.pool import StatePool


@dataclass(frozen=True, slots=True)
class Tokens:
    """`q`, `k`, `v`, `g`, `beta` and any `w`, with one token axis, and the keywords that every call on them takes."""

    inputs: tuple[Tensor, ...]
    conv: ShortConv | None
    norm: GatedNorm | None
    options: dict[str, Any]

    @classmethod
    def checked(
        cls, inputs: dict[str, Any], conv: ShortConv | None, norm: GatedNorm | None, options: dict[str, Any]
    ) -> Self:
        """Checks what slicing would hide or garble. `prefill` checks the rest."""
        for name, value, kind in (("conv", conv, ShortConv), ("norm", norm, GatedNorm)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{name} must be a flashdelta.{kind.__name__}, got {type(value).__name__}")
        per_token: dict[str, Any] = inputs | ({} if norm is None else {"norm.gate": norm.gate})
        for name, tensor in (per_token | ({} if conv is None else {"conv.weight": conv.weight})).items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
        q, axes = inputs["q"], inputs["q"].ndim - 2
        if q.ndim != 3 and (q.ndim != 4 or len(q) != 1):
            raise ValueError(f"q must have shape [T, H, K] or [1, T, H, K], got {list(q.shape)}")
        for name, tensor in per_token.items():
            if tensor.shape[:axes] != q.shape[:axes] or (name in ("k", "v") and tensor.ndim != q.ndim):
                raise ValueError(
                    f"{name} must have the token axes of q, {list(q.shape[:axes])}; got {list(tensor.shape)}"
                )
        norm = norm and replace(norm, gate=per_token["norm.gate"].flatten(0, axes - 1))
        return cls(tuple(tensor.flatten(0, axes - 1) for tensor in inputs.values()), conv, norm, options)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        q, _, v = self.inputs[:3]
        return v.size(1), v.size(2), q.size(2)

    @property
    def window_shape(self) -> tuple[int, int]:
        channels = sum(tensor.size(1) * tensor.size(2) for tensor in self.inputs[:3])
        return channels, 0 if self.conv is None else self.conv.weight.size(-1) - 1

    def latest(self, start: int, window: Tensor) -> Tensor:
        """The convolution's window after the tokens from `start` on, given the one before them."""
        start = max(start, len(self.inputs[0]) - window.size(1))
        return slide(window, torch.cat([tensor[start:].flatten(1) for tensor in self.inputs[:3]], dim=1).mT)

    def run(self, offsets: list[int], states: Tensor, windows: Tensor, out: Tensor | None = None) -> None:
        """Advance `states` and `windows` over the sequences at these offsets."""
        if len(offsets) < 2:
            return
        span, norm = slice(offsets[0], offsets[-1]), None if out is None else self.norm
        prefill(
            *(tensor[span] for tensor in self.inputs),
            state=StatePool(states, history=windows),
            cu_seqlens=torch.tensor([at - span.start for at in offsets], dtype=torch.int32, device=states.device),
            out=None if out is None else out[span],
            conv=self.conv,
            norm=None if norm is None or norm.gate is None else replace(norm, gate=norm.gate[span]),
            **self.options,
        )

    def summary(self, window: Tensor) -> Tensor:
        """N above M, `[HV, V + K, K]`, such that all the tokens take a `[V, K]` state S to `S M + N`.

        N is where they take zeros. M is where they take the identity, if they write no values.
        """
        (heads, _, key_dim), (q, k, _, g, beta, *w), conv = self.state_shape, self.inputs, self.conv
        offsets, local = [0, len(q)], window.new_zeros(1, *self.state_shape)
        self.run(offsets, local, window[None].clone())

        def without_values(channels: Tensor) -> Tensor:
            zeros = channels.new_zeros(heads * key_dim, *channels.shape[1:])
            return torch.cat([channels[: 2 * q.size(1) * key_dim], zeros])

        conv = conv and ShortConv(without_values(conv.weight), None if conv.bias is None else without_values(conv.bias))
        values = q.new_zeros(len(q), heads, key_dim)
        transition = torch.eye(key_dim, dtype=torch.float32, device=q.device).repeat(1, heads, 1, 1)
        # Any write gate will do for zero values, and GDN-2's erase gate has the right shape.
        silent = replace(self, inputs=(q, k, values, g, beta, *(beta for _ in w)), conv=conv)
        silent.run(offsets, transition, without_values(window)[None])
        return torch.cat([local[0], transition[0]], dim=1)


def slide(window: Tensor, inputs: Tensor) -> Tensor:
    """A window, `[C, W - 1]`, after more inputs, `[C, tokens]`."""
    return torch.cat([window, inputs.to(window)], dim=1)[:, inputs.size(1) :]
