"""The work of vLLM's profiling pass, which comes before there is a cache."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...runtime.warmup import warmup
from ..engine import Tokens


def warm_up(
    run: Callable[[Tokens, Any], None], x: Tokens, *, max_rows: int, num_spec: int, saves_checkpoints: bool
) -> None:
    """Compile each kernel that serving can need, and reach its peak of memory, so that vLLM leaves room for it.

    Shapes alone choose kernels and size their scratch memory. So every row here is null, and one slot is pool enough.
    """
    batches = list(_null_batches(x, max_rows, num_spec, saves_checkpoints))

    def one_of_each() -> None:
        for tokens, batch in batches:
            run(tokens, batch)

    warmup(one_of_each)
    one_of_each()


def _null_batches(x: Tokens, max_rows: int, num_spec: int, saves_checkpoints: bool) -> Iterator[tuple[Tokens, Any]]:
    tokens, device = len(x.out), x.out.device
    rows = min(max_rows, tokens)

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def batch(*, decodes: int = 0, prefills: int = 0, specs: int = 0, saves: bool = False) -> Any:
        plains = decodes + prefills
        return SimpleNamespace(
            num_decodes=decodes,
            num_decode_tokens=decodes,
            num_prefills=prefills,
            num_spec_decodes=specs,
            non_spec_state_indices_tensor=zeros(plains),
            non_spec_query_start_loc=zeros(plains + 1),
            has_initial_state=zeros(plains, dtype=torch.bool),
            checkpoint=SimpleNamespace(state_indices=zeros(plains), checkpoint_offsets=zeros(plains))
            if saves
            else None,
            write_pos_d=zeros(decodes),
            is_flush_d=zeros(decodes, dtype=torch.int8),
            spec_state_indices_tensor=zeros(specs, num_spec + 1),
            spec_query_start_loc=zeros(specs + 1),
            num_accepted_tokens=zeros(specs) + 1,
            # The last token is a draft, since batches in which spec rows do not lead take the most memory.
            spec_sequence_masks_cpu=torch.zeros(specs, dtype=torch.bool, device="cpu"),
            non_spec_token_indx=torch.arange(tokens - 1, device=device),
            spec_token_indx=torch.arange(tokens - 1, tokens, device=device),
        )

    yield x.between(0, rows), batch(decodes=rows)
    if num_spec:
        yield x.between(0, rows * (num_spec + 1)), batch(specs=rows)
    for saves in (False, True) if saves_checkpoints else (False,):
        yield x, batch(prefills=rows, saves=saves)
        if num_spec and rows > 1:
            yield x, batch(prefills=rows - 1, specs=1, saves=saves)
