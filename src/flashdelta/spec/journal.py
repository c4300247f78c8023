"""Per-token records that stand in for writes of whole states."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..support.extents import Extent, share_bytes
from .fusions import MAX_CONV_WIDTH
from .operands import INDEX_DTYPES
from .pool import StatePool
from .problem import MAX_DRAFTS, Rule, check_rule

# The columns of `Journal.marks`. `csrc/step/cursor.cuh` has the same numbers.
START, KEPT, GROUP, DRAFTS, LINEAGES = range(5)


class Journal:
    """A pool, and for each slot a ring of the tokens that its state does not include yet.

    Pass it as `state` in place of its pool. `decode` and `verify` then record their tokens, and write a state only
    about once in `capacity` tokens. Call `commit` before you read the pool's tensor.

    Args:
        capacity: The most tokens that a slot holds, drafts included: from 1 to 64.
        max_drafts: The longest row of a `verify`; by default `capacity`. A smaller one saves memory.

    A ring has R = `capacity + max_drafts` places, so a call never writes a record that another program still reads.

    Attributes:
        keys: `[slots, H, R, K]` in fp32, after the norm. Only a history tells H. Without one there is room for HV
            heads, and calls use the first H.
        updates: `[slots, HV, R, V]` in fp32.
        decays: Base-2 logarithms in fp32: `[slots, HV, R]` for GDN, and otherwise `[slots, HV, R, K]`.
        marks: `[slots, HV, LINEAGES + max_drafts]` in int64, the same for every head. `START` is the place of the
            oldest record. `KEPT` has a bit for each place from there on that holds a token of the sequence; the gaps
            are a tree's rejected drafts. `GROUP` is the number of value heads that share a key. `DRAFTS` counts the
            drafts after the last kept token, and each then has a bit set for itself and each of its ancestors.
        inputs: `[slots, max_drafts, C]`: what each draft gave the convolution, if the pool has a history. That history
            lacks only the drafts.
    """

    def __init__(self, pool: StatePool, *, rule: Rule, capacity: int = 8, max_drafts: int | None = None) -> None:
        if not isinstance(pool, StatePool):
            raise TypeError(f"pool must be a flashdelta.StatePool, got {type(pool).__name__}")
        if pool.rolling:
            raise ValueError("pool must not have a rolling history: a journal keeps the drafts' inputs itself")
        slots, heads = pool.tensor.shape[:2]
        history = pool.history
        key_heads = heads if history is None else _key_heads(pool, history)
        check_rule(rule)
        if not isinstance(capacity, int) or not 1 <= capacity <= MAX_DRAFTS:
            raise ValueError(f"capacity must be from 1 to {MAX_DRAFTS}, got {capacity!r}")
        drafts = capacity if max_drafts is None else max_drafts
        if not isinstance(drafts, int) or not 1 <= drafts <= capacity:
            raise ValueError(f"max_drafts must be from 1 to the capacity, {capacity}; got {max_drafts!r}")
        zeros, places = functools.partial(pool.tensor.new_zeros, dtype=torch.float32), capacity + drafts
        self.pool, self.rule = pool, rule
        self.keys = zeros((slots, key_heads, places, pool.key_dim))
        self.updates = zeros((slots, heads, places, pool.value_dim))
        self.decays = zeros((slots, heads, places, *(() if rule == "gdn" else (pool.key_dim,))))
        self.marks = zeros((slots, heads, LINEAGES + drafts), dtype=torch.int64)
        self.inputs = None if history is None else history.new_zeros(slots, drafts, history.size(1))
        if not torch.compiler.is_compiling():
            self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        storage = self.pool.tensor.untyped_storage()
        _Wrapping.count_in(self)
        for earlier in filter(None, (known() for known in _journals.get(storage, ()))):
            if earlier.marks is not self.marks and _is_whole_pool(earlier, self.pool.tensor):
                _to_replace.setdefault(self.marks, []).append(earlier)
        _journals[storage] = [*(known for known in _journals.get(storage, ()) if known()), weakref.ref(self)]

    @property
    def capacity(self) -> int:
        return self.keys.size(2) - self.max_drafts

    @property
    def max_drafts(self) -> int:
        return self.marks.size(2) - LINEAGES

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        """In the order of `JOURNAL` in `operands.py`."""
        return self.keys, self.updates, self.decays, self.marks, self.inputs

    @property
    def nbytes(self) -> int:
        """The memory that the journal adds to its pool's."""
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def reset(self, slots: Tensor | None = None) -> None:
        """Forget what is pending for these slots, or for all, after writing to the pool's tensors directly.

        Slots outside the pool are ignored. A row with `has_state` false needs no reset. A reset of all also replaces
        any earlier journal of the pool, whatever that has pending.
        """
        cursors, size = self.marks[:, :, :LINEAGES], self.marks.size(0)
        if slots is None:
            cursors.zero_()
            if not torch.compiler.is_compiling():
                _replace_earlier(self.marks)
            return
        if not isinstance(slots, Tensor) or slots.dtype not in INDEX_DTYPES:
            raise TypeError(f"slots must be a tensor of int32 or int64, got {getattr(slots, 'dtype', type(slots))}")
        named = torch.where((slots >= 0) & (slots < size), slots, size).long().flatten()
        chosen = cursors.new_zeros(size + 1, dtype=torch.bool).index_fill_(0, named, True)
        cursors.masked_fill_(chosen[:size, None, None], 0)


# A call on a bare pool has to find the journal that wraps it, or later calls would replay stale records.
_journals: weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Journal]]] = weakref.WeakKeyDictionary()
# A journal knows nothing of what another writes to its pool, so its first use replaces the earlier ones. A bound or
# compiled call has only their marks to know them by. Until then it keeps them alive, lest their tokens go unnoticed.
_to_replace, _replaced = WeakIdKeyDictionary(), WeakIdKeyDictionary()


class _Wrapping:
    """An attribute of a pool's tensor that counts its live journals. A trace can see that, but not a storage."""

    journals = 0

    @classmethod
    def count_in(cls, journal: Journal) -> None:
        own = vars(journal.pool.tensor).get("_flashdelta") or cls()
        vars(journal.pool.tensor)["_flashdelta"] = own
        own.journals += 1
        weakref.finalize(journal, lambda: setattr(own, "journals", own.journals - 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()  # a copy of the tensor has no journal, and `torch.load` accepts an empty set


def use_journal(name: str, marks: Tensor) -> None:
    """This syncs if it replaces a journal."""
    if _replaced and marks in _replaced:
        raise ValueError(f"{name} is a journal whose pool a later Journal has taken over: pass that one")
    if _to_replace and marks in _to_replace:
        if any(each[:, :, [KEPT, DRAFTS]].any() for each in _marks_in_use_before(marks)):
            raise ValueError(
                f"{name} is a journal whose pool has tokens pending in an earlier one: commit that, or drop them with "
                "either's reset()"
            )
        _replace_earlier(marks)


def is_wrapped(states: Any) -> bool:
    """`journal_of` for a trace, which knows only the very tensor that a journal was given."""
    return hasattr(states, "_flashdelta") and getattr(states._flashdelta, "journals", 0) > 0


def _replace_earlier(marks: Tensor) -> None:
    for earlier in _to_replace.pop(marks, ()):
        _replaced[earlier.marks] = True


def _marks_in_use_before(marks: Tensor) -> list[Tensor]:
    return [earlier.marks for earlier in _to_replace.get(marks, ()) if earlier.marks not in _replaced]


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


def journal_over(pool: StatePool, rule: Rule, *tensors: Any) -> Journal:
    """Put a journal together again, after a graph has passed its tensors one by one."""
    journal = Journal.__new__(Journal)
    journal.pool, journal.rule = pool, rule
    journal.keys, journal.updates, journal.decays, journal.marks, journal.inputs = tensors
    return journal


def pool_of(state: object) -> StatePool | None:
    """The pool behind a call's `state`."""
    return state.pool if isinstance(state, Journal) else state if isinstance(state, StatePool) else None


def _key_heads(pool: StatePool, history: Tensor) -> int:
    """A commit has no convolution of its own, and works its shape out from this."""
    heads, (channels, entries) = pool.tensor.size(1), history.shape[1:]
    key_heads, spare = divmod(channels - heads * pool.value_dim, 2 * pool.key_dim)
    if spare or key_heads < 1 or heads % key_heads or not 1 <= entries < MAX_CONV_WIDTH:
        raise ValueError(
            f"pool.history must have shape [slots, 2 H K + HV V, W - 1] for a journal, with W from 2 to "
            f"{MAX_CONV_WIDTH}; got {list(history.shape)}"
        )
    return key_heads
