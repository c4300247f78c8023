"""The calls: `prefill` for prompts, `decode` for generation, `verify` and `commit` for speculation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .runtime.arguments import fix, gather, tolerated_bits
from .runtime.torch_ops import run, run_commit
from .spec.faults import Fault
from .spec.fusions import Fusions, GatedNorm, ShortConv
from .spec.gates import Gates
from .spec.journal import Journal
from .spec.pool import Layout, StatePool
from .spec.records import Records
from .spec.snapshots import Checkpoints, Snapshots


class Result(NamedTuple):
    """The output, shaped like `v`, and the states after the last token.

    `state` is the pool's own tensor where a pool was given, and otherwise a new fp32 tensor with one state a row. Over
    a journal, or a pool that one wraps, it is `None`, because the pool may lack the latest tokens.
    """

    out: Tensor
    state: Tensor | Any  # so that type checkers ask no test of those who pass no journal


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor | None = None,
    *,
    gates: Gates | None = None,
    state: Journal | StatePool | Tensor | None = None,
    layout: Layout | None = None,
    slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    is_draft: Tensor | None = None,
    parents: Tensor | None = None,
    flush: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    out: Tensor | None = None,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
    checkpoints: Checkpoints | None = None,
    fusions: Fusions | None = None,
    allow_tf32: bool = False,
    batch_invariant: bool = False,
    workspace: Tensor | None = None,
    backend: str = "auto",
    check: bool = False,
    tolerate: Fault | None = None,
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
        state: A pool to update in place, or initial states to leave untouched, or `None` for zeros. The slots of
            a journal that prompts resume from are committed first.
        layout: The layout of plain initial and final states: `"vk"` (the default) or `"kv"`. A pool has its own.
        slots: Each row's pool slot; by default row n uses slot n. A null slot makes the row null: it outputs zeros
            and touches no state.
        write_slots: Where each row's final state goes, if not back to `slots`. A null slot here stores nothing.
        has_state: One bool per row. A row marked false starts from zeros, whatever its slot holds.
        accepted: With a journal, how many of each row's pending drafts to keep. See `verify`.
        is_draft: One bool per row, for a mixed batch. A row marked true runs as in `verify`, so the call needs a
            journal or a slot table. The other rows resume from a table and write to it as in `decode`. Over a
            journal, those of one token are recorded as in `decode`.
        parents: The trees of the rows that are drafts. See `verify`.
        flush: With `is_draft` and a journal, the rows that must write their state. See `decode` and `verify`.
        cu_seqlens: The offsets of packed sequences, `[N + 1]`. Tokens outside every sequence output zeros.
        scale: Multiplies the output; `K ** -0.5` by default.
        l2norm: Divide `q` and `k` by `sqrt(sum(x * x) + 1e-6)`.
        out: Receives the output: shaped like `v`, in v's dtype or fp32.
        conv: A convolution of `q`, `k` and `v`. It needs a pool with a history, or no state at all.
        norm: A gated norm of the output.
        checkpoints: States to save from inside the sequences.
        fusions: Switches for running the convolution or the norm as a kernel of its own, where they are fused.
        allow_tf32: Let fp32 activations use tf32 products, which err by about 1e-3.
        batch_invariant: Make a sequence's bits independent of the rest of the batch, on the GPU back ends. Long
            sequences are then never split across the card.
        workspace: Bytes for the GPU back ends to use in place of memory of their own. See `workspace_size`.
        backend: `"auto"`, or a back end to force. See `select_backend`.
        check: Sync, so that a bad value on a GPU raises in this call, as on a CPU, and not in a later one.
        tolerate: Kinds of bad value that are no error. They still make a row null, where they do.
    """
    fixed = fix(
        "prefill",
        state,
        gates=gates,
        layout=layout,
        scale=scale,
        l2norm=l2norm,
        conv=conv,
        norm=norm,
        fusions=fusions,
        allow_tf32=allow_tf32,
        batch_invariant=batch_invariant,
        tolerate=tolerate,
    )
    rows = cu_seqlens, slots, write_slots, has_state, accepted, parents, is_draft
    call = gather(
        fixed, (q, k, v, g, beta, w), norm.gate if norm else None, out, *rows, workspace, checkpoints, flush=flush
    )
    x = run(*call, backend, check)
    return Result(x.out, None if fixed.has_journal else x.target)


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor | None = None,
    *,
    gates: Gates | None = None,
    state: Journal | StatePool | Tensor | None = None,
    layout: Layout | None = None,
    slots: Tensor | None = None,
    write_slots: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    flush: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    records: Records | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    out: Tensor | None = None,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
    fusions: Fusions | None = None,
    workspace: Tensor | None = None,
    backend: str = "auto",
    check: bool = False,
    tolerate: Fault | None = None,
) -> Result:
    """Run the gated delta rule a token at a time, in fp32.

    `q` is `[B, H, K]` for one token a row. The batched and packed forms of `prefill` run several tokens a row.
    Every argument means what it does in `prefill` or `verify`.

    After a `verify`, pass its slot table or journal with `accepted`. A table's final state goes to its first column.
    With a journal or `records`, a row's tokens are only recorded until they would reach the capacity, or `flush` marks
    the row. Then its final state is written.
    """
    fixed = fix(
        "decode",
        state,
        gates=gates,
        layout=layout,
        scale=scale,
        l2norm=l2norm,
        conv=conv,
        norm=norm,
        fusions=fusions,
        tolerate=tolerate,
    )
    rows = cu_seqlens, slots, write_slots, has_state, accepted, None, None
    gate = norm.gate if norm else None
    x = run(
        *gather(fixed, (q, k, v, g, beta, w), gate, out, *rows, workspace, None, None, records, flush), backend, check
    )
    return Result(x.out, None if fixed.has_journal else x.target)


def verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    w: Tensor | None = None,
    *,
    state: Journal | StatePool,
    gates: Gates | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    accepted: Tensor | None = None,
    parents: Tensor | None = None,
    flush: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    snapshots: Snapshots | None = None,
    records: Records | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    out: Tensor | None = None,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
    fusions: Fusions | None = None,
    workspace: Tensor | None = None,
    backend: str = "auto",
    check: bool = False,
    tolerate: Fault | None = None,
) -> Tensor:
    """Run up to 64 draft tokens a row and return their output, keeping what is needed to resume after any of them.

    What is kept depends on the arguments:

    - `slots` is a table `[N, M]`: the state after token t goes to slot `slots[n, t]`, unless that is null.
    - `snapshots` is given: the states go there, and the pool is untouched.
    - `state` is a journal: only small records are kept. The state that a row resumes from is written when its ring
      has no room for them.
    - `records` is given: the same, in the caller's tensors and at the caller's cursors.
    - Otherwise nothing.

    A row must not have more tokens than there is room for. Other arguments mean what they do in `prefill`.

    Args:
        accepted: `[N]`, about the *previous* call: how many drafts were kept, or in a tree, the last kept node's index
            plus one. With a table the row resumes from `slots[n, accepted - 1]`, by default `slots[n, 0]`. With a
            journal it may be 0. It must be given if a row resumes over pending drafts, and is ignored where none are.
        parents: `[N, M]`. Token t follows token `parents[n, t]`, or the resumed state if that is -1. Token 0 always
            follows the resumed state. Any other parent must be an earlier token.
        flush: One bool per row. With a journal or `records`, a row marked true writes its state now.
        fusions: Which parts share the recurrence's launch.
    """
    fixed = fix(
        "verify",
        state,
        gates=gates,
        scale=scale,
        l2norm=l2norm,
        conv=conv,
        norm=norm,
        fusions=fusions,
        tolerate=tolerate,
    )
    rows = cu_seqlens, slots, None, has_state, accepted, parents, None
    gate = norm.gate if norm else None
    call = gather(fixed, (q, k, v, g, beta, w), gate, out, *rows, workspace, None, snapshots, records, flush)
    return run(*call, backend, check).out


def commit(
    journal: Journal,
    *,
    slots: Tensor | None = None,
    accepted: Tensor | None = None,
    backend: str = "auto",
    check: bool = False,
    tolerate: Fault | None = None,
) -> None:
    """Bring the pool up to date, for these slots or for all: fold in every token that has been kept.

    `accepted` is as in `verify`, and the other drafts are dropped. Without it, drafts stay pending.
    """
    if not isinstance(journal, Journal):
        raise TypeError(f"journal must be a flashdelta.Journal, got {type(journal).__name__}")
    if slots is None:
        slots = torch.arange(journal.marks.size(0), device=journal.marks.device)
    elif not isinstance(slots, Tensor) or slots.ndim != 1:
        raise ValueError("slots must be a tensor with one slot per sequence")
    run_commit(journal, slots, accepted, tolerated_bits(tolerate), backend, check)
