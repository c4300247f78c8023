"""The four rounds of a context-parallel prefill: slices, convolution tails, state summaries and success."""

import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from ..api import Result
from ..spec.fusions import GatedNorm, ShortConv
from ..spec.gates import Gates
from ..spec.pool import Layout, StatePool
from .exchange import exchange
from .partition import Partition
from .states import States
from .tokens import Tokens, slide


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
    has_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm: bool = True,
    conv: ShortConv | None = None,
    norm: GatedNorm | None = None,
    allow_tf32: bool = False,
    backend: str = "auto",
    group: dist.ProcessGroup | None = None,
) -> Result:
    """`flashdelta.prefill`, with the tokens cut into consecutive slices, one for each rank of `group`.

    Every rank calls it with its own slice, `[T, ...]` or `[1, T, ...]` for any T, and gets that slice's output. It
    waits for the device, so it cannot be captured in a graph.

    Args:
        cu_seqlens: The offsets of the sequences in all the ranks' tokens, from 0 to their total, and the same on every
            rank. By default there is one sequence.
        state: A sequence's state is read on the rank that holds its first token, and written on the rank that holds
            its last. Without a pool, the result has a state for every sequence: zeros if it ends on another rank.
        slots: One for every sequence, in this rank's pool. None may be null.

    Raises:
        RankError: Another rank raised or died. If it raised, no rank's pool has changed, and the group is still usable.
    """
    if not dist.is_initialized() or dist.get_rank(group) < 0:
        raise RuntimeError(
            "group must be a process group that holds this rank: see torch.distributed.init_process_group"
        )
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta} | ({} if w is None else {"w": w})
    options = {"gates": gates, "scale": scale, "l2norm": l2norm, "allow_tf32": allow_tf32, "backend": backend}
    rank: _Rank
    bounds: list[int] | None

    def describe() -> Tensor:
        nonlocal rank, bounds
        tokens, bounds = Tokens.checked(inputs, conv, norm, options), _bounds(cu_seqlens)
        rank = _Rank(tokens, States(state, layout, slots, has_state, len(bounds) - 1 if bounds else 1, tokens))
        form = [t.shape[1:] for t in tokens.inputs], q.dtype, tokens.window_shape
        return torch.tensor([len(tokens.inputs[0]), *(zlib.crc32(repr(part).encode()) for part in (form, bounds))])

    lengths, *digests = exchange(describe, (3,), group, torch.int64).mT.tolist()
    for what, digest in zip(("the heads, sizes and dtype of the inputs and conv", "cu_seqlens"), digests, strict=True):
        if odd := [peer for peer, theirs in enumerate(digest) if theirs != digest[0]]:
            raise ValueError(f"{what} must be the same on every rank, but rank {odd[0]} differs from rank 0")
    out, final = rank.run(Partition.of(dist.get_rank(group), lengths, bounds), group)
    return Result(out.view(v.shape), final)


def _bounds(cu_seqlens: Tensor | None) -> list[int] | None:
    if cu_seqlens is None:
        return None
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64) or cu_seqlens.ndim != 1:
        raise ValueError("cu_seqlens must be an int32 or int64 tensor of shape [sequences + 1]")
    bounds = cu_seqlens.tolist()
    if bounds[:1] != [0] or bounds != sorted(bounds):
        raise ValueError("cu_seqlens must start at 0 and never decrease")
    return bounds


class _Rank:
    """One rank's work. All that can fail happens inside an `exchange`, so that the others hear of it."""

    def __init__(self, tokens: Tokens, caller: States) -> None:
        self.tokens, self.caller = tokens, caller
        self.out = torch.empty_like(tokens.inputs[2], memory_format=torch.contiguous_format)

    def run(self, part: Partition, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
        heads, values, keys = self.tokens.state_shape
        tails = exchange(lambda: self._tail(part), self.tokens.window_shape, group)
        summaries = exchange(lambda: self._summary(part, tails), (heads, values + keys, keys), group)
        exchange(lambda: self._resume(part, summaries), (0,), group)
        done = len(part.finished)
        return self.out, self.caller.write(part.finished, self.states[:done], self.windows[:done])

    def _tail(self, part: Partition) -> Tensor | None:
        """The last inputs of the sequence that goes on. In the middle of one, only this slice's entries count."""
        self.states, self.windows = self.caller.read(part.sequences)
        return self.tokens.latest(part.offsets[-2], self.windows[-1]) if part.goes_on else None

    def _summary(self, part: Partition, tails: Tensor) -> Tensor | None:
        """Run the sequences that begin here, and summarise the one that goes on."""
        for link, (peer, tokens) in enumerate(part.earlier.items()):
            self.windows[0] = slide(self.windows[0], tails[peer, :, -tokens:] if link else tails[peer])
        if part.passes_through:
            return self.tokens.summary(self.windows[0])
        new = part.first_new
        self.tokens.run(part.offsets[new:], self.states[new:], self.windows[new:], self.out)
        # Nothing before a sequence's first rank matters to it: N is its true state, and M is zero.
        return torch.nn.functional.pad(self.states[-1], (0, 0, 0, self.states.size(3))) if part.goes_on else None

    def _resume(self, part: Partition, summaries: Tensor) -> None:
        """Run the sequence that began on an earlier rank."""
        if not part.earlier:
            return
        # Products in float64 are small here, and are safe from the caller's tf32 and autocast settings.
        state = torch.zeros_like(self.states[0], dtype=torch.float64)
        for peer in part.earlier:
            local, transition = summaries[peer].to(state.device).double().split(state.shape[1:], dim=1)
            state = torch.baddbmm(local, state, transition)
        self.states[0] = state
        self.tokens.run(part.offsets[:2], self.states[:1], self.windows[:1], self.out)
