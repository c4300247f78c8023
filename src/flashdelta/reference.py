"""The definition of every call, as a float64 loop over tokens. No compute path imports it or shares its code."""

import itertools

import torch
from torch import Tensor

from .spec.fusions import GatedNorm, ShortConv
from .spec.gates import ACTIVATED, Gates
from .spec.pool import Layout, StatePool


@torch.no_grad()
def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor | None = None,
    *,
    gates: Gates | None = None,
    state: StatePool | Tensor | None = None,
    layout: Layout | None = None,
    slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the float64 output and states that `prefill` or `decode` should give for these arguments.

    Nothing is modified: with a pool, the second result is a float64 copy of the whole pool after the call.
    A `conv` starts from the pool's history, or from zeros without a pool.
    """
    token_shape = q.shape[:-2]
    if not isinstance(state, StatePool | Tensor | None):
        raise TypeError(f"state must be a StatePool or a tensor, got {type(state).__name__}")
    if norm is not None and norm.gate is None:
        raise TypeError("norm.gate must be a torch.Tensor, got None")
    q, k, v, g, beta = (t.flatten(0, len(token_shape) - 1).double() for t in (q, k, v, g, beta))
    heads, value_dim = v.shape[1:]
    key_dim = q.shape[-1]
    scale = key_dim**-0.5 if scale is None else scale
    decay = _log_decay(g, gates or ACTIVATED).exp()
    erase, write = _strengths(beta, None if w is None else w.reshape(v.shape).double(), gates or ACTIVATED)

    spans = row_spans(token_shape, cu_seqlens)
    pool = state if isinstance(state, StatePool) else None
    initial = state.tensor if isinstance(state, StatePool) else state
    value_major = (pool.layout if pool is not None else layout or "vk") == "vk"
    if initial is None:
        initial = q.new_zeros(len(spans), heads, *((value_dim, key_dim) if value_major else (key_dim, value_dim)))
    reads = list(range(len(spans))) if slots is None else slots.tolist()
    writes = reads if write_slots is None else write_slots.tolist()
    resumes = [True] * len(spans) if has_state is None else has_state.tolist()
    first_live = int(pool is not None and pool.null_zero)

    out, final = torch.zeros_like(v), initial.to(torch.float64, copy=True)
    for span, read, destination, resume in zip(spans, reads, writes, resumes, strict=True):
        if pool is not None and (span is None or not first_live <= read < len(pool) or destination >= len(pool)):
            continue
        s = initial[read].double() if resume else torch.zeros_like(final[read])
        s = s.mT if value_major else s
        if span:
            tokens = slice(span.start, span.stop)
            inputs = [t[tokens] for t in (q, k, v)]
            if conv is not None:
                inputs = _convolve(inputs, conv, _history(pool)[read] if pool is not None and resume else None)
            queries, keys = (_per_value_head(t, heads, l2norm) for t in inputs[:2])
            values = inputs[2]
            for i, t in enumerate(span):
                s = decay[t, :, :, None] * s
                update = write[t] * values[i] - ((erase[t] * keys[i])[:, None] @ s)[:, 0]
                s = s + keys[i, :, :, None] * update[:, None]
                out[t] = scale * (queries[i, :, None] @ s)[:, 0]
            if norm is not None and norm.gate is not None:
                out[tokens] = _normalize(out[tokens], norm.gate.reshape(v.shape)[tokens].double(), norm)
        if destination >= first_live:
            final[destination] = s.mT if value_major else s
    return out.reshape(*token_shape, heads, value_dim), final


def _history(pool: StatePool) -> Tensor:
    if pool.history is None:
        raise ValueError("state.history must be given for conv")
    return pool.history


def _convolve(inputs: list[Tensor], conv: ShortConv, history: Tensor | None) -> list[Tensor]:
    """One row's q, k and v after the convolution."""
    weight, columns = conv.weight.double().flatten(1), [t.flatten(1) for t in inputs]
    channels, width = weight.shape
    window = weight.new_zeros(channels, width - 1) if history is None else history[:, : width - 1].double()
    taps = torch.cat([window.T, torch.cat(columns, dim=1)]).unfold(0, width, 1)
    sums = (taps * weight).sum(-1) + (0 if conv.bias is None else conv.bias.double())
    parts = (sums * sums.sigmoid()).split([t.size(1) for t in columns], dim=1)
    return [part.reshape(t.shape) for part, t in zip(parts, inputs, strict=True)]


def _per_value_head(vectors: Tensor, heads: int, l2norm: bool) -> Tensor:
    if l2norm:
        vectors = vectors / (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()
    return vectors.repeat_interleave(heads // vectors.size(1), dim=1)


def _normalize(out: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    activated = gate.sigmoid() * (gate if norm.activation == "silu" else 1)
    return out / (out.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight.double() * activated


def _log_decay(g: Tensor, gates: Gates) -> Tensor:
    g = g if g.ndim == 3 else g[..., None]
    if gates.dt_bias is not None:
        g = g + gates.dt_bias.double().reshape(g.shape[1:])
    rate = 1.0 if gates.A_log is None else gates.A_log.double().reshape(-1, 1).exp()
    if gates.lower_bound is not None:
        return gates.lower_bound * (rate * g).sigmoid()
    return g if gates.A_log is None else -torch.nn.functional.softplus(g) * rate


def _strengths(beta: Tensor, w: Tensor | None, gates: Gates) -> tuple[Tensor, Tensor]:
    if gates.raw_beta:
        beta = beta.sigmoid() * (2 if gates.allow_neg_eigval else 1)
        w = None if w is None else w.sigmoid()
    return (beta[..., None], beta[..., None]) if w is None else (beta, w)


def row_spans(token_shape: torch.Size, cu_seqlens: Tensor | None) -> list[range | None]:
    """Each row's tokens, or None where its offsets are out of range or reach back into an earlier row."""
    if cu_seqlens is None:
        length = token_shape[1:].numel()
        return [range(row * length, (row + 1) * length) for row in range(token_shape[0])]
    offsets, claimed = cu_seqlens.tolist(), 0
    spans: list[range | None] = []
    for start, end in itertools.pairwise(offsets):
        in_range = 0 <= start <= end <= token_shape.numel()
        spans.append(range(start, end) if in_range and start >= claimed else None)
        claimed = max(claimed, end) if in_range else claimed
    return spans
