"""The work of vLLM's profiling pass, which comes before there is a cache."""

from typing import Any

import torch

from ...api import decode, prefill, verify
from ...runtime.warmup import warmup
from ...spec.snapshots import Checkpoints
from .core import Core, Tokens


def warm_up(core: Core, x: Tokens, *, max_rows: int, num_spec: int, saves_checkpoints: bool) -> None:
    """Compile each kernel that serving can need, and reach its peak of memory, so that vLLM leaves room for it.

    Shapes alone choose kernels and size their scratch memory. So every row here is null, and one slot is pool enough.
    """
    tokens, device = len(x.out), x.out.device
    x = x.gathered(torch.arange(tokens, device=device))  # as a batch that interleaves spec rows with others is

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    def one_of_each() -> None:
        rows = min(max_rows, tokens)
        core.run(decode, x.between(0, rows), slots=zeros(rows))
        if num_spec:
            drafts, table = x.between(0, rows * (num_spec + 1)), zeros(rows, num_spec + 1)
            core.run(verify, drafts, slots=table, accepted=zeros(rows) + 1, cu_seqlens=zeros(rows + 1))
        prompts: dict[str, Any] = {"slots": zeros(rows), "cu_seqlens": zeros(rows + 1), "has_state": zeros(rows).bool()}
        core.run(prefill, x, **prompts)
        if saves_checkpoints:
            core.run(prefill, x, **prompts, checkpoints=Checkpoints(zeros(rows, 1), positions=zeros(rows, 1)))

    warmup(one_of_each)
    one_of_each()
