"""Prefill: everything that does not depend on the state is computed for many chunks at once, then one scan.

With e = erase * k, and d(j, i) the decay after token j through token i, a chunk that starts from S gives

    U = (I + strictly_lower(e_i . d(j, i) k_j))^-1 (write * v - (e d(start, i)) S)
    out = (q d(start, i)) S + lower(q_i . d(j, i) k_j) U
    S' = d(start, end) S + (k d(j, end))^T U

No decay is ever formed as a ratio or a difference, so none overflows or cancels.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .decay import decay_, factor, floored, flush_, split_factor
from .tokens import Tokens

CHUNK = 32
# From this many heads on, a CPU saves more on the pairs of half chunks than it spends on twice the steps.
_MANY_HEADS = 8


def advance(tokens: Tokens, state: Tensor) -> Tensor:
    """Update `state`, `[rows * HV, K, V]`, in place, and return the unscaled output, `[rows * HV, T, V]`."""
    heads, length, _ = tokens.q.shape
    size = min(CHUNK // 2 if state.is_cpu and heads >= _MANY_HEADS else CHUNK, 1 << (length - 1).bit_length())
    q, k, v, log2_decay, erase, write = (_in_chunks(term, size) for term in tokens)
    log2_decay = floored(log2_decay)
    readers = torch.stack((q, erase * k), dim=2)
    decay_tiles = _decay_per_head if log2_decay.shape[-1] == 1 else _decay_per_channel
    pairs, readers, keys = decay_tiles(readers, k, log2_decay)
    inverse = _unit_lower_inverse(pairs[:, :, 1])
    whole, rest = split_factor(log2_decay.sum(2)[..., None])

    terms = (readers.flatten(2, 3), keys, write * v, pairs[:, :, 0], inverse, whole, rest)
    outputs = []
    for reader, key, written, attention, solve, *decay in zip(*(term.unbind(1) for term in terms), strict=True):
        recalled, erased = torch.bmm(reader, state).chunk(2, dim=1)
        update = torch.bmm(solve, written - erased)
        outputs.append(torch.baddbmm(recalled, attention, update))
        decay_(state, *decay)
        state.baddbmm_(key.mT, update)
    return torch.cat(outputs, dim=1)[:, :length]


def _in_chunks(term: Tensor, size: int) -> Tensor:
    """`[rows * HV, T, channels]` as `[rows * HV, chunks, size, channels]`, padded with tokens that do nothing."""
    if padding := -term.shape[1] % size:
        term = functional.pad(term, (0, 0, 0, padding))
    return term.view(term.size(0), -1, size, term.size(2))


def _decay_per_head(readers: Tensor, k: Tensor, log2_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the decayed lower triangles of `readers @ k^T`, `readers` decayed from the start, and `k` to the end."""
    size = k.shape[2]
    lower = k.new_ones(size, size).tril_()
    between = factor((log2_decay * lower.tril(-1)).cumsum_(2)).mul_(lower)
    pairs = (readers.flatten(2, 3) @ k.mT).unflatten(2, (2, size)).mul_(between[:, :, None])
    readers.mul_(factor(log2_decay.cumsum(2))[:, :, None])
    return flush_(pairs), readers, k * between[:, :, -1, :, None]


def _decay_per_channel(readers: Tensor, k: Tensor, log2_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `_decay_per_head`, by merging neighbouring blocks of 1, 2, 4, ... tokens.

    Readers are kept decayed from the start of their block and keys to its end. The decay between a key in one block
    and a reader in the next is then already in the two operands, and their pairs are a plain matrix product.
    """
    size = k.shape[2]
    pairs = torch.diag_embed(torch.linalg.vecdot(readers, k[:, :, None]))
    readers.mul_(factor(log2_decay)[:, :, None])
    keys = k.clone()
    for half in _block_sizes(size):
        late_readers = readers.unflatten(3, (-1, 2, half))[..., 1, :, :]
        early_keys = keys.unflatten(2, (-1, 2, half))[..., 0, :, :]
        products = late_readers.flatten(2, 4) @ early_keys.flatten(2, 3).mT
        _corners(pairs, half).copy_(_diagonal_blocks(products.unflatten(2, (2, -1)), half))

        early, late = log2_decay.unflatten(2, (-1, 2)).split(1, dim=3)
        flush_(late_readers.mul_(factor(early)[:, :, None]))
        flush_(early_keys.mul_(factor(late)))
        log2_decay = (early + late).squeeze(3)
    return flush_(pairs), readers, keys


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """`(I + strictly_lower(lower))^-1` by substitution. A power series would cancel badly on repeated keys."""
    if lower.is_cpu:  # nothing can flush the solver's products, which in fp32 would be subnormal under fast decay
        lower = lower.double()
    identity = torch.eye(lower.size(-1), dtype=lower.dtype, device=lower.device)
    return flush_(torch.linalg.solve_triangular(lower, identity, upper=False, left=False, unitriangular=True)).float()


def _block_sizes(size: int) -> Iterator[int]:
    return (1 << level for level in range(size.bit_length() - 1))


def _diagonal_blocks(matrices: Tensor, size: int) -> Tensor:
    """A view of `[..., n, n]` as its `[..., n / size, size, size]` diagonal blocks."""
    return matrices.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def _corners(matrices: Tensor, half: int) -> Tensor:
    """A view of the lower left quarter of each diagonal block of `2 * half` rows."""
    return _diagonal_blocks(matrices, 2 * half)[..., half:, :half]
