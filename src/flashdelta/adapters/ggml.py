"""llama.cpp's `ggml_gated_delta_net` on torch tensors. Shapes are row-major: the reverse of ggml's `ne`."""

from typing import Any

import torch
from torch import Tensor

from ..api import decode, verify
from ..runtime.validation.shapes import check_axes, expect_shape
from ..spec.faults import Fault
from ..spec.pool import StatePool, check_matrices, is_stored_by_rows
from ..spec.problem import MAX_DRAFTS
from ..spec.snapshots import Snapshots

__all__ = ["gated_delta_net"]

_OPTIONS: dict[str, Any] = {"l2norm": False, "tolerate": Fault.POSITIVE_DECAY}  # llama.cpp applies any decay


def gated_delta_net(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, n_snap: int, cache: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output, shaped like `v`, and the states after the last `n_snap` tokens, newest first.

    Args:
        q: `[N, T, H, K]`, already normalised. Value head `j` uses key head `j % H`.
        k: Like `q`.
        v: `[N, T, HV, V]`.
        g: The log decay: `[N, T, HV, 1]` for GDN, `[N, T, HV, K]` for KDA.
        beta: `[N, T, HV, 1]`, already activated.
        state: `[N, HV, V, K]` in fp32. It is only read.
        n_snap: Snapshot s is the state s tokens before the last. Those from T on are zeros, or left alone in `cache`.
        cache: `[n_snap, N, HV, V, K]` in fp32, with any slot stride. It receives the snapshots and is returned.
    """
    _check_inputs(q, k, v, g, beta)
    _check_states(state, n_snap, cache, [len(v), *v.shape[2:], q.size(3)])
    length, group = q.size(1), v.size(2) // q.size(2)
    if group > 1 and q.size(2) > 1:
        q, k = q.repeat(1, 1, group, 1), k.repeat(1, 1, group, 1)
    inputs, out = (q, k, v, g.squeeze(3), beta.squeeze(3)), v.new_empty(v.shape)
    snapshots = state.new_empty(n_snap, *state.shape) if cache is None else cache
    if cache is None and n_snap > length:
        snapshots[length:] = 0

    # What one verify cannot take, and no snapshot needs, goes to decode: a chunked prefill is less exact.
    first = max(0, length - n_snap) if length > MAX_DRAFTS else 0
    if first:
        state = decode(*(t[:, :first] for t in inputs), state=state, out=out[:, :first], **_OPTIONS).state
    for start in range(first, length, MAX_DRAFTS):
        end = min(start + MAX_DRAFTS, length)
        piece = snapshots[length - end : length - start]
        saved = Snapshots(piece.transpose(0, 1), newest_first=True)
        tokens = (t[:, start:end] for t in inputs)
        verify(*tokens, state=StatePool(state), snapshots=saved, out=out[:, start:end], **_OPTIONS)
        state = piece[0]
    return out, snapshots


def _check_inputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    """Slicing or repeating a tensor could hide a wrong shape from the native calls."""
    for name, tensor in (("q", q), ("k", k), ("v", v), ("g", g), ("beta", beta)):
        check_axes(name, tensor, ("N", "T", "heads", "channels"))
    expect_shape("k", k, q.shape, "the shape of q")
    expect_shape("v", v, [*q.shape[:2], *v.shape[2:]], "q's sequences and tokens")
    if not q.size(2) or v.size(2) % q.size(2):
        raise ValueError(f"v has {v.size(2)} heads, which is not a multiple of q's {q.size(2)}")
    decays = 1 if g.size(3) == 1 else q.size(3)
    expect_shape("g", g, [*v.shape[:3], decays], "one per value head, or per value head and key channel")
    expect_shape("beta", beta, [*v.shape[:3], 1], "one per value head")


def _check_states(state: Tensor, n_snap: int, cache: Tensor | None, shape: list[int]) -> None:
    if not isinstance(n_snap, int) or n_snap < 1:
        raise ValueError(f"n_snap must be a positive integer, got {n_snap!r}")
    _check_fp32_states("state", state, ("N", "HV", "V", "K"), shape)
    if cache is not None:
        _check_fp32_states("cache", cache, ("n_snap", "N", "HV", "V", "K"), [n_snap, *shape])


def _check_fp32_states(name: str, states: Tensor, axes: tuple[str, ...], shape: list[int]) -> None:
    check_axes(name, states, axes)
    expect_shape(name, states, shape, ", ".join(axes))
    if states.dtype != torch.float32:
        raise TypeError(f"{name} must have dtype torch.float32, got {states.dtype}")
    check_matrices(name, states)
    if not is_stored_by_rows(states):
        raise ValueError(f"{name} must be dense along its last axis, got strides {list(states.stride())}")
