"""The caller's states. Work happens on fp32 copies, so that a failure on any rank leaves these untouched."""

import torch
from torch import Tensor

from ..spec.pool import Layout, StatePool, check_layout, matrix_shape
from .tokens import Tokens


class States:
    def __init__(
        self,
        state: StatePool | Tensor | None,
        layout: Layout | None,
        slots: Tensor | None,
        has_state: Tensor | None,
        sequences: int,
        tokens: Tokens,
    ) -> None:
        if not isinstance(state, StatePool | Tensor | None):
            raise TypeError(f"state must be a flashdelta.StatePool or a torch.Tensor, got {type(state).__name__}")
        pool = state if isinstance(state, StatePool) else None
        if pool is not None and layout not in (None, pool.layout):
            raise ValueError(f"layout is {layout!r}, but the pool's layout is {pool.layout!r}")
        if pool is None and slots is not None:
            raise ValueError("slots needs a StatePool as state")
        self._pool, self._tokens, self._device = pool, tokens, tokens.inputs[0].device
        self._layout = (layout or "vk") if pool is None else pool.layout
        check_layout(self._layout)
        self._initial = state.tensor if isinstance(state, StatePool) else state
        self._history = None if pool is None or tokens.conv is None else pool.history
        self._slots = _listed("slots", slots, list(range(sequences)), (torch.int32, torch.int64))
        self._resumes = _listed("has_state", has_state, [True] * sequences, (torch.bool,))
        heads, values, keys = tokens.state_shape
        self._shape = (sequences if pool is None else len(pool), heads, *matrix_shape(self._layout, keys, values))
        self._check()

    def read(self, sequences: list[int]) -> tuple[Tensor, Tensor]:
        """Copies of these sequences' initial states, `[n, HV, V, K]`, and windows, `[n, C, W - 1]`."""
        states, windows = (
            torch.zeros(len(sequences), *shape, dtype=torch.float32, device=self._device)
            for shape in (self._tokens.state_shape, self._tokens.window_shape)
        )
        rows = [row for row, n in enumerate(sequences) if self._resumes[n]]
        slots = [self._slots[sequences[row]] for row in rows]
        if self._initial is not None:
            states[rows] = self._value_major(self._initial)[slots].float()
        if self._history is not None:
            windows[rows] = self._history[slots, :, : windows.size(2)].float()
        return states, windows

    def write(self, sequences: list[int], states: Tensor, windows: Tensor) -> Tensor:
        """Store these sequences' final states and windows, and return the tensor that holds the states."""
        slots = [self._slots[n] for n in sequences]
        final = states.new_zeros(self._shape) if self._pool is None else self._pool.tensor
        self._value_major(final)[slots] = states.to(final.dtype)
        if self._history is not None:
            self._history[slots, :, : windows.size(2)] = windows.to(self._history.dtype)
        return final

    def _value_major(self, states: Tensor) -> Tensor:
        return states if self._layout == "vk" else states.mT

    def _check(self) -> None:
        initial, history, (channels, entries) = self._initial, self._history, self._tokens.window_shape
        if initial is None:
            return
        if initial.shape != self._shape:
            raise ValueError(f"state must have shape {list(self._shape)}, got {list(initial.shape)}")
        if entries and (history is None or history.size(1) != channels or history.size(2) < entries):
            raise ValueError(f"state must be a pool with a history of shape [slots, {channels}, {entries}] for conv")
        for name, tensor in (("state", initial), ("state.history", history)):
            if tensor is not None and tensor.device != self._device:
                raise ValueError(f"{name} is on device {tensor.device}, but q is on {self._device}")
        live = range(self._pool is not None and self._pool.null_zero, len(initial))
        if len(set(self._slots)) < len(self._slots) or not all(slot in live for slot in self._slots):
            raise ValueError(f"slots must be distinct, and from {live.start} to {live.stop - 1}; got {self._slots}")


def _listed(name: str, tensor: Tensor | None, default: list[int], dtypes: tuple[torch.dtype, ...]) -> list[int]:
    if tensor is None:
        return default
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes or tensor.shape != (len(default),):
        kinds = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} must be a {kinds} tensor of shape [{len(default)}] (one per sequence)")
    return tensor.tolist()
