"""The two calls: `prefill` for prompts and `decode` for generation."""

from typing import Any, NamedTuple

from torch import Tensor

from .call import Operands, Options, Phase
from .gates import ACTIVATED, Gates
from .plans import execute
from .pool import Layout, StatePool


class Result(NamedTuple):
    """The output, shaped like `v`, and the states after the last token.

    `state` is the pool's own tensor where a pool was given, and otherwise a new fp32 tensor with one state a row.
    """

    out: Tensor
    state: Tensor


def prefill(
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
    out: Tensor | None = None,
    allow_tf32: bool = False,
    batch_invariant: bool = False,
    backend: str = "auto",
    check: bool = False,
) -> Result:
    """Run the gated delta rule over whole sequences, a chunk of tokens at a time.

    For each value head and token, with S the K x V state:

        S = diag(exp(g)) S;  S += k (w * v - S^T (beta * k))^T;  out = scale * S^T q

    The shapes select the rule. `...` is `[B, T]`, or `[T]` or `[1, T]` with `cu_seqlens`.

    Args:
        q: `[..., H, K]` in bf16, fp16 or fp32.
        k: Like `q`.
        v: `[..., HV, V]` in q's dtype. Value head `j` uses key head `j // (HV // H)`.
        g: The log decay: `[..., HV]` for GDN, `[..., HV, K]` for KDA and GDN-2.
        beta: `[..., HV]` for GDN and KDA, where it stands for `w` too; `[..., HV, K]` for GDN-2.
        w: GDN-2's write gate, `[..., HV, V]`.
        gates: The activations of raw `g`, `beta` and `w`. Without it they are already activated.
        state: A pool to update in place, or initial states to leave untouched, or `None` for zeros.
        layout: The layout of plain initial and final states: `"vk"` (the default) or `"kv"`. A pool has its own.
        slots: Each row's pool slot; by default row n uses slot n. A null slot makes the row null: it outputs zeros
            and touches no state.
        write_slots: Where each row's final state goes, if not back to `slots`. A null slot here stores nothing.
        has_state: One bool per row. A row marked false starts from zeros, whatever its slot holds.
        cu_seqlens: The offsets of packed sequences, `[N + 1]`. Tokens outside every sequence output zeros.
        scale: Multiplies the output; `K ** -0.5` by default.
        l2norm: Divide `q` and `k` by `sqrt(sum(x * x) + 1e-6)`.
        out: Receives the output: shaped like `v`, in v's dtype or fp32.
        allow_tf32: Let fp32 activations use tf32 products, which err by about 1e-3.
        batch_invariant: Make a sequence's bits independent of the rest of the batch, on the GPU back ends. Long
            sequences are then never split across the card.
        backend: `"auto"`, or a back end to force. See `select_backend`.
        check: Sync, and raise on offsets and slots that would otherwise make a row null or race.
    """
    tensors = (q, k, v, g, beta, w), (cu_seqlens, slots, write_slots, has_state), out
    x, options = _gather("prefill", *tensors, gates, state, layout, scale, l2norm, allow_tf32, batch_invariant)
    x = execute(x, options, backend, check)
    return Result(x.out, x.target)


def decode(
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
    out: Tensor | None = None,
    backend: str = "auto",
    check: bool = False,
) -> Result:
    """Run the gated delta rule a token at a time, in fp32.

    `q` is `[B, H, K]` for one token a row. The batched and packed forms of `prefill` run several tokens a row.
    Every argument means what it does in `prefill`.
    """
    tensors = (q, k, v, g, beta, w), (cu_seqlens, slots, write_slots, has_state), out
    x, options = _gather("decode", *tensors, gates, state, layout, scale, l2norm, False, False)
    x = execute(x, options, backend, check)
    return Result(x.out, x.target)


def _gather(
    phase: Phase,
    inputs: tuple[Any, ...],
    indices: tuple[Any, ...],
    out: Tensor | None,
    gates: Gates | None,
    state: StatePool | Tensor | None,
    layout: Layout | None,
    scale: float | None,
    l2norm: bool,
    allow_tf32: bool,
    batch_invariant: bool,
) -> tuple[Operands, Options]:
    """Sort a call's arguments into tensors and options."""
    if gates is None:
        gates = ACTIVATED
    elif not isinstance(gates, Gates):
        raise TypeError(f"gates must be a flashdelta.Gates, got {type(gates).__name__}")
    states: tuple[Tensor | None, Tensor | None]
    if isinstance(state, StatePool):
        if layout not in (None, state.layout):
            raise ValueError(f"layout is {layout!r}, but the pool's layout is {state.layout!r}")
        states, storage = (state.tensor, state.tensor), (state.layout, True, state.null_zero)
    else:
        states, storage = (state, None), (layout or "vk", False, False)
    activation = gates.lower_bound, gates.raw_beta, gates.allow_neg_eigval
    return (
        Operands._make((*inputs, gates.A_log, gates.dt_bias, *indices, *states, out)),
        Options(phase, scale, l2norm, *activation, *storage, allow_tf32, batch_invariant),
    )
