"""Per-token records that stand in for writes of whole states."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..support.extents import Extent, share_bytes
from .fusions import MAX_CONV_WIDTH
from .pool import StatePool
from .problem import MAX_DRAFTS, Rule, check_rule


class Journal:
    """A pool, and for each slot a short list of tokens that its state does not include yet.

    Pass it as `state` in place of its pool. `decode` then writes a state back only every `capacity` tokens, and
    `verify` records up to `capacity` drafts without a snapshot of any. Call `commit` before you read the pool's tensor.

    Attributes:
        records: `[slots, HV, capacity, K + V + D]` in fp32: a token's unit key, its update and its log2 decay. D is K
            for per-channel decay, and otherwise 4, of which the first is used.
        marks: `[slots, HV, 1 + capacity]` in int64. The first is the number of pending tokens, negated if they are
            drafts. Then each draft has a bit set for itself and each of its ancestors.
        inputs: `[slots, capacity, C]`: what each token gave the convolution, if the pool has a history.
    """

    def __init__(self, pool: StatePool, *, rule: Rule, capacity: int = 8) -> None:
        if not isinstance(pool, StatePool):
            raise TypeError(f"pool must be a flashdelta.StatePool, got {type(pool).__name__}")
        if pool.rolling:
            raise ValueError("pool must not have a rolling history: a journal keeps the drafts' inputs itself")
        if pool.history is not None:
            _check_history(pool, pool.history)
        check_rule(rule)
        if not isinstance(capacity, int) or not 1 <= capacity <= MAX_DRAFTS:
            raise ValueError(f"capacity must be from 1 to {MAX_DRAFTS}, got {capacity!r}")
        slots, heads = pool.tensor.shape[:2]
        record = pool.key_dim + pool.value_dim + decay_width(rule, pool.key_dim)
        self.pool, self.rule = pool, rule
        self.records = pool.tensor.new_zeros(slots, heads, capacity, record, dtype=torch.float32)
        self.marks = pool.tensor.new_zeros(slots, heads, 1 + capacity, dtype=torch.int64)
        self.inputs = None if pool.history is None else pool.history.new_zeros(slots, capacity, pool.history.size(1))
        if not torch.compiler.is_compiling():
            self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        storage = self.pool.tensor.untyped_storage()
        for earlier in filter(None, (known() for known in _journals.get(storage, ()))):
            if earlier.marks is not self.marks and _is_whole_pool(earlier, self.pool.tensor):
                _to_replace.setdefault(self.marks, []).append(weakref.ref(earlier.marks))
        _journals[storage] = [*(known for known in _journals.get(storage, ()) if known()), weakref.ref(self)]

    @property
    def capacity(self) -> int:
        return self.records.size(2)

    @property
    def nbytes(self) -> int:
        """The memory that the journal adds to its pool's."""
        return sum(tensor.nbytes for tensor in (self.records, self.marks, self.inputs) if tensor is not None)

    def reset(self, slots: Tensor | None = None) -> None:
        """Forget what is pending for these slots, or for all, after writing to the pool's tensors directly.

        Slots outside the pool are ignored. A row with `has_state` false needs no reset.
        """
        counts, size = self.marks[:, :, 0], self.marks.size(0)
        if slots is None:
            counts.zero_()
            return
        named = torch.where((slots >= 0) & (slots < size), slots, size).long().flatten()
        chosen = counts.new_zeros(size + 1, dtype=torch.bool).index_fill_(0, named, True)
        counts.masked_fill_(chosen[:size, None], 0)


# A call on a bare pool has to find the journal that wraps it, or later calls would replay stale records.
_journals: weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Journal]]] = weakref.WeakKeyDictionary()
# A journal knows nothing of what another writes to its pool, so its first use replaces the earlier ones. A bound or
# compiled call has only their marks to know them by.
_to_replace, _replaced = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def use_journal(name: str, marks: Tensor) -> None:
    """This syncs if it replaces a journal."""
    if _replaced and marks in _replaced:
        raise ValueError(f"{name} is a journal whose pool a later Journal has taken over: pass that one")
    if _to_replace and marks in _to_replace:
        earlier = _marks_in_use_before(marks)
        if any(each[:, :, 0].any() for each in earlier):
            raise ValueError(
                f"{name} is a journal whose pool has tokens pending in an earlier one: commit or reset that"
            )
        for each in earlier:
            _replaced[each] = True
        del _to_replace[marks]


def _marks_in_use_before(marks: Tensor) -> list[Tensor]:
    earlier = (known() for known in _to_replace.get(marks, ()))
    return [each for each in earlier if each is not None and each not in _replaced]


def _distance(journal: Journal, states: Tensor) -> int:
    own = journal.pool.tensor
    return int(states.storage_offset() * states.itemsize - own.storage_offset() * own.itemsize)


def _is_whole_pool(journal: Journal, states: Tensor) -> bool:
    own = journal.pool.tensor
    has_its_shape = (states.ndim, states.shape[:2], states.stride()[:2]) == (4, own.shape[:2], own.stride()[:2])
    return has_its_shape and _distance(journal, states) == 0


def journal_of(name: str, states: Tensor | None) -> Journal | None:
    """The journal in use over these states. Any other view of its memory is refused."""
    if not (_journals and isinstance(states, Tensor)):
        return None
    for known in reversed(_journals.get(states.untyped_storage(), ())):
        if (journal := known()) is None or journal.marks in _replaced or _marks_in_use_before(journal.marks):
            continue
        if _is_whole_pool(journal, states):
            return journal
        own, distance = journal.pool.tensor, _distance(journal, states)
        if states.numel() and own.numel() and share_bytes(Extent.of(own), Extent.of(states), distance):
            raise ValueError(f"{name} is part of a pool that a journal wraps: pass that journal or its whole pool")
    return None


def journal_over(pool: StatePool, rule: Rule, records: Tensor, marks: Tensor, inputs: Tensor | None) -> Journal:
    """Put a journal together again, after a graph has passed its tensors one by one."""
    journal = Journal.__new__(Journal)
    journal.pool, journal.rule, journal.records, journal.marks, journal.inputs = pool, rule, records, marks, inputs
    return journal


def pool_of(state: object) -> StatePool | None:
    """The pool behind a call's `state`."""
    return state.pool if isinstance(state, Journal) else state if isinstance(state, StatePool) else None


def decay_width(rule: Rule, key_dim: int) -> int:
    return 4 if rule == "gdn" else key_dim  # 4 keeps records 16-byte aligned


def _check_history(pool: StatePool, history: Tensor) -> None:
    """A commit has no convolution of its own, and works its shape out from this."""
    heads, (channels, entries) = pool.tensor.size(1), history.shape[1:]
    key_heads, spare = divmod(channels - heads * pool.value_dim, 2 * pool.key_dim)
    if spare or key_heads < 1 or heads % key_heads or not 1 <= entries < MAX_CONV_WIDTH:
        raise ValueError(
            f"pool.history must have shape [slots, 2 H K + HV V, W - 1] for a journal, with W from 2 to "
            f"{MAX_CONV_WIDTH}; got {list(history.shape)}"
        )
