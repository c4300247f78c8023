"""What a call must output and write, worked out from `flashdelta.reference` one row, or one token, at a time."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference import reference, row_spans
from ...spec.journal import Journal
from ...spec.pool import StatePool
from ...spec.problem import MAX_DRAFTS
from .cases import (
    Case,
    ModelledJournal,
    Pending,
    due_checkpoints,
    map_tokens,
    pool_of,
    rolled_drafts,
    take_tokens,
    token_inputs,
)
from .records import Cursor, capacity_of, room_of

_ARITHMETIC = ("gates", "scale", "l2norm", "conv", "norm")
_RECORDS = ("keys", "updates", "decays")
_JOURNAL = ("journal.keys", "journal.updates", "journal.decays", "journal.marks", "journal.inputs")


def buffers(case: Case) -> dict[str, Tensor]:
    """Every tensor that some call may write, by the name that `Expectation.writes` knows it by."""
    state, snapshots, checkpoints = (case.get(name) for name in ("state", "snapshots", "checkpoints"))
    found: dict[str, Any] = {}
    for name, pool in {"pool": pool_of(state), "checkpoints": checkpoints and checkpoints.pool}.items():
        if pool is not None:
            found |= {name: pool.tensor, f"{name}.history": pool.history}
    if snapshots is not None:
        found |= {"snapshots": snapshots.states, "snapshots.history": snapshots.history}
    if (records := case.get("records")) is not None:  # by ring and then by place
        found |= {f"records.{name}": getattr(records, name).transpose(1, 2) for name in _RECORDS}
        found["records.history"] = records.history
    if isinstance(state, Journal):
        found |= dict(zip(_JOURNAL, state.tensors, strict=True))
    if found.get("pool.history") is not None:
        found["pool.history"] = _in_storage_of(found["pool"], found["pool.history"])
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _in_storage_of(owner: Tensor, tensor: Tensor) -> Tensor:
    """A pool gives a history that shares its pages a storage of its own. Undo that, so that copies share them too."""
    storage = owner.untyped_storage()
    offset = tensor.data_ptr() - storage.data_ptr()
    if not 0 <= offset < storage.nbytes():
        return tensor
    return tensor.new_empty(0).set_(storage, offset // tensor.itemsize, tensor.shape, tensor.stride())


class Memory(NamedTuple):
    """All that a sequence carries from token to token."""

    state: Tensor
    window: Any  # None without a convolution


class Recorded(NamedTuple):
    """A token that goes to the caller's records, whose record must take one state to the other."""

    cursor: Cursor
    offset: int
    is_first: bool  # after the stored state
    before: Tensor
    after: Tensor


class Float64Pool(StatePool):
    def __post_init__(self) -> None:
        """No call serves float64, but the reference does."""


def packed_inputs(tokens: Case) -> Tensor:
    """`[C, T]`: what one batch row gives the convolution."""
    return torch.cat([tokens[name][0].flatten(1) for name in "qkv"], dim=1).T.double()


class Expectation:
    """The results of one call. Working them out also moves a journal's model on.

    Attributes:
        out: In float64.
        states: Each row's final state, if the call has no pool.
        writes: For each of `buffers`, the value that each index must get. Nothing else may change, except at an
            index whose value is None, which may hold anything.
        recorded: The tokens that must go to the caller's records.
    """

    def __init__(self, phase: str, case: Case) -> None:
        self.case, self.pool = case, pool_of(case.get("state"))
        self.journal: Any = case["state"] if isinstance(case.get("state"), ModelledJournal) else None
        self.layout = case.get("layout", "vk") if self.pool is None else self.pool.layout
        self.writes: dict[str, dict[Any, Any]] = collections.defaultdict(dict)
        self.stored: dict[int, Memory] = {}  # what a prefill's journal has flushed
        self.records: Any = case.get("records")
        self.recorded: list[Recorded] = []
        if phase == "commit":
            self.window = 0 if self.pool.history is None else self.pool.history.size(-1)
            slots = self._listed("slots", range(len(self.pool)))
            for slot, accepted in zip(slots, self._listed("accepted", [None] * len(slots)), strict=True):
                self._commit(slot, accepted)
            return

        token_shape = case["q"].shape[:-2]
        self.window = case["conv"].weight.size(-1) - 1 if "conv" in case else 0
        self.tokens = map_tokens(
            token_inputs(case) | {name: case[name] for name in _ARITHMETIC if name in case},
            lambda tensor: tensor.flatten(0, len(token_shape) - 1)[None].clone(),
        )
        spans = row_spans(token_shape, case.get("cu_seqlens"))
        self.out: Tensor = torch.zeros_like(self.tokens["v"][0], dtype=torch.float64)
        self.slots = self._listed("slots", range(len(spans)))
        self.offsets = self._listed("cu_seqlens", ())
        self.has_table = "slots" in case and case["slots"].ndim == 2
        if drafts := rolled_drafts(case):
            self.slots, self.has_table = [[slot] * drafts for slot in self.slots], True
        self.is_rolled = self.has_table and self.window > 0 and self.pool.rolling
        self.write_slots = self._listed("write_slots", [row[0] for row in self.slots] if self.has_table else self.slots)
        self.resumes = self._listed("has_state", [True] * len(spans))
        self.flushes = self._listed("flush", [False] * len(spans))
        self.accepted = self._listed("accepted", [1 if self.has_table else None] * len(spans))
        if self.pool is None:
            self.states: Tensor = self._zeros().state.repeat(len(spans), 1, 1, 1)
            if case.get("state") is not None:
                self.states.copy_(case["state"])
        if self.pool is not None and "cu_seqlens" in case:
            spans = [None if self._gives_way(row) else span for row, span in enumerate(spans)]
        for row, is_draft in enumerate(self._listed("is_draft", ())):
            if (span := spans[row]) and (is_draft or self._is_deferred(row, span)):
                (self._verify if is_draft else self._run)(row, span)
                spans[row] = None
        if self.journal is not None and phase == "prefill":
            spans = self._settle(spans)
            self.journal = None
        for row, span in enumerate(spans):
            if span is not None:
                (self._verify if phase == "verify" else self._run)(row, span)
        self.out = self.out.view(case["v"].shape)

    def write_pool(self) -> None:
        """Change the pool as the call would, so that the next expectation continues from this one."""
        for slot, state in self.writes["pool"].items():
            self.pool.tensor[slot] = state
        for slot, window in self.writes["pool.history"].items():
            self.pool.history[slot, :, : window.size(1)] = window

    def _is_deferred(self, row: int, span: range) -> bool:
        """Whether a row of a mixed batch runs as a decode over the journal."""
        if self.journal is None or len(span) != 1 or self.case.get("batch_invariant"):
            return False
        if (saved := self.case.get("checkpoints")) is None:
            return True
        return 1 not in ([saved.every] if saved.positions is None else saved.positions[row].tolist())

    def _gives_way(self, row: int) -> bool:
        """Whether an empty row leaves its slot to a real row, or an earlier empty one, that names it too."""

        def named(row: int) -> tuple[int, int, bool]:
            source, target, (start, end) = self.slots[row], self.write_slots[row], self.offsets[row : row + 2]
            if self.has_table:
                source = source[self.accepted[row] - 1 if 1 <= self.accepted[row] <= len(source) else 0]
            return source, target, start == end and source == target

        slot, _, stays = named(row)
        return stays and any(
            source >= self.pool.null_zero and slot in (source, target) and (other < row or not is_empty)
            for other, (source, target, is_empty) in enumerate(map(named, range(len(self.slots))))
        )

    def _settle(self, spans: list[range | None]) -> list[range | None]:
        """Commit the slots that a prefill resumes from and empty those that it writes. Return its live rows."""
        counts: dict[int, int | None] = {}  # by slot: that of the first row to resume from it, empty rows last
        live = {
            row: span
            for row, span in sorted(enumerate(spans), key=lambda item: not item[1])
            if span is not None and _is_live(self.pool, self.slots[row]) and self.write_slots[row] < len(self.pool)
        }
        resuming = [row for row in live if self.resumes[row]]
        continued = {self.slots[row] for row in resuming if live[row] or not self.offsets}

        def is_stuck(slot: int, accepted: int | None) -> bool:
            return self._settled(slot, accepted) is None and (accepted is not None or slot in continued)

        for row in resuming:
            slot, accepted = self.slots[row], self.accepted[row]
            disagrees = counts.setdefault(slot, accepted) != accepted and self.journal.pending[slot].drafts
            if disagrees or is_stuck(slot, accepted):
                del live[row]
        for slot, accepted in counts.items():
            if not is_stuck(slot, accepted):
                self._commit(slot, accepted)
        for row, span in live.items():
            saved = [slot for name, slot in self._checkpoints(row, len(span)).values() if name == "pool"]
            stays = bool(self.offsets) and not span and self.resumes[row] and self.write_slots[row] == self.slots[row]
            for slot in saved if stays else (self.write_slots[row], *saved):
                if _is_live(self.pool, slot):
                    self._record(slot, Pending())
        return [live.get(row) for row in range(len(spans))]

    def _listed(self, name: str, default: Iterable[Any]) -> list[Any]:
        return list(default) if self.case.get(name) is None else self.case[name].tolist()

    def _tokens(self, start: int, stop: int) -> Case:
        return take_tokens(self.tokens, slice(None), slice(start, stop))

    def _advance(self, memory: Memory, tokens: Case) -> tuple[Tensor, Memory]:
        history = memory.window[None] if self.window else None
        out, states = reference(**tokens, state=Float64Pool(memory.state[None], layout=self.layout, history=history))
        window = torch.cat([memory.window, packed_inputs(tokens)], dim=1)[:, -self.window :] if self.window else None
        return out[0], Memory(states[0], window)

    def _zeros(self) -> Memory:
        q, v = self.tokens["q"][0], self.tokens["v"][0]
        sizes = {"k": q.size(-1), "v": v.size(-1)}
        state = self.out.new_zeros(v.size(1), *(sizes[axis] for axis in self.layout))
        return Memory(state, self.out.new_zeros(len(self.case["conv"].weight), self.window) if self.window else None)

    def _load(self, slot: int, history_slot: int | None = None, offset: int = 0) -> Memory:
        if slot in self.stored:
            return self.stored[slot]
        owner = slot if history_slot is None else history_slot
        window = self.pool.history[owner, :, offset : offset + self.window].double() if self.window else None
        return Memory(self.pool.tensor[slot].double(), window)

    def _save(self, name: str, index: int | tuple[int, int], memory: Memory) -> None:
        self.writes[name][index] = memory.state
        if memory.window is not None:
            self.writes[f"{name}.history"][index] = memory.window

    def _settled(self, slot: int, accepted: int | None, resumes: bool = True) -> Any:
        """What a journal holds for a slot once its drafts are accepted, or None if the row is null."""
        if not _is_live(self.pool, slot):
            return None
        return self.journal.pending[slot].settled(accepted) if resumes else Pending()

    def _replay(self, memory: Memory, pending: Pending) -> Memory:
        """A journal's history is ahead of its state."""
        if pending.window is not None:
            memory = memory._replace(window=pending.window)
        for token in pending.kept:
            _, memory = self._advance(memory, token)
        return memory

    def _resume(self, row: int) -> Memory | None:
        """What the row starts from, or None if it is null."""
        slot, accepted, resumes = self.slots[row], self.accepted[row], self.resumes[row]
        if self.pool is None:
            return self._zeros()._replace(state=self.states[row]) if resumes else self._zeros()
        history_slot, offset = None, 0
        if self.has_table:
            if not 1 <= accepted <= len(slot) or (self.is_rolled and not _is_live(self.pool, slot[0])):
                return None
            if self.is_rolled:
                history_slot, offset = slot[0], accepted - 1
            slot = slot[accepted - 1]
        pending = Pending() if self.journal is None else self._settled(slot, accepted, resumes)
        if pending is None or not _is_live(self.pool, slot):
            return None
        memory = self._replay(self._load(slot, history_slot, offset), pending) if resumes else self._zeros()
        if self.records is None:
            return memory
        if (cursor := self._cursor(row)) is None:
            return None
        return memory._replace(state=cursor.folded(memory.state, self.layout)) if resumes else memory

    def _cursor(self, row: int) -> Any:
        return Cursor.of(self.records, row, self.write_slots[row])

    def _note_records(self, row: int, befores: list[Memory], afters: list[Memory], *, follows_state: bool) -> None:
        cursor = self._cursor(row)
        for token, (before, after) in enumerate(zip(befores, afters, strict=True)):
            is_first = token == 0 and (follows_state or not cursor.pending)
            self.recorded.append(Recorded(cursor, cursor.pending + token, is_first, before.state, after.state))
            for name in _RECORDS:
                self.writes[f"records.{name}"][cursor.place(cursor.pending + token)] = None
            if after.window is not None:
                self.writes["records.history"][cursor.place(token)] = after.window

    def _decode_to_records(self, row: int, span: range, base: Memory) -> bool:
        """Whether a decode's tokens only go to the caller's records."""
        if (
            self.flushes[row]
            or not self.resumes[row]
            or self._cursor(row).pending + len(span) >= capacity_of(self.records)
        ):
            return False
        memories = [base]
        for token in span:
            memories.append(self._advance(memories[-1], self._tokens(token, token + 1))[1])
        self._note_records(row, memories[:-1], memories[1:], follows_state=False)
        return True

    def _verify_to_records(self, row: int, base: Memory, parents: list[int], memories: list[Memory]) -> None:
        capacity = capacity_of(self.records)
        is_due = self.flushes[row] or not self.resumes[row] or self._cursor(row).pending + len(parents) > capacity
        if flushes := bool(capacity and is_due):
            self.writes["pool"][self.write_slots[row]] = base.state
        self._note_records(row, [[base, *memories][parent + 1] for parent in parents], memories, follows_state=flushes)

    def _run(self, row: int, span: range) -> None:
        """A row of a prefill or a decode."""
        base, destination = self._resume(row), self.write_slots[row]
        if base is None or (self.pool is not None and destination >= len(self.pool)):
            return
        memory, done = base, span.start
        for position, (name, slot) in sorted(self._checkpoints(row, len(span)).items()):
            self.out[done : span.start + position], memory = self._advance(
                memory, self._tokens(done, span.start + position)
            )
            self._save(name, slot, memory)
            done = span.start + position
        self.out[done : span.stop], memory = self._advance(memory, self._tokens(done, span.stop))
        if self.pool is None:
            self.states[row] = memory.state
        elif _is_live(self.pool, destination):
            self._save("pool", destination, memory)
            is_deferred = self.records is not None and self._decode_to_records(row, span, base)
            if is_deferred or (self.journal is not None and self._defer(row, span)):
                del self.writes["pool"][destination]

    def _checkpoints(self, row: int, length: int) -> dict[int, tuple[str, int]]:
        checkpoints = self.case.get("checkpoints")
        if checkpoints is None:
            return {}
        name, pool = ("pool", self.pool) if checkpoints.pool is None else ("checkpoints", checkpoints.pool)
        saves = dict(due_checkpoints(checkpoints, row, length))
        return {position: (name, slot) for position, slot in saves.items() if _is_live(pool, slot)}

    def _extended(self, row: int) -> tuple[Pending, bool]:
        """What a row's tokens follow in its ring, and whether it must flush that, whatever their number."""
        slot, group = self.slots[row], self.case["v"].size(-2) // self.case["q"].size(-2)
        pending = self._settled(slot, self.accepted[row], self.resumes[row])
        is_due = self.flushes[row] or not self.resumes[row] or (pending.kept and pending.group != group)
        if pending.window is None and self.resumes[row]:
            pending = pending._replace(window=self._load(slot).window)
        return pending._replace(group=group), bool(is_due)

    def _defer(self, row: int, span: range) -> bool:
        """Whether a decode's tokens only go to the journal."""
        pending, is_due = self._extended(row)
        used = pending.places.bit_length()
        if is_due or used + len(span) >= self.journal.capacity:
            self._record(self.slots[row], pending.flushed(self.journal.keys.size(2)))
            return False
        kept = [*pending.kept, *(self._tokens(token, token + 1) for token in span)]
        self._record(self.slots[row], pending._replace(kept=kept, places=pending.places | 2 ** len(span) - 1 << used))
        return True

    def _add_drafts(self, row: int, base: Memory, paths: list[list[Case]], lineages: list[int]) -> None:
        slot, (pending, is_due) = self.slots[row], self._extended(row)
        self._save("pool", slot, base)
        if is_due or pending.places.bit_length() + len(paths) > self.journal.capacity:
            pending = pending.flushed(self.journal.keys.size(2))
        else:
            del self.writes["pool"][slot]
        self._record(slot, pending._replace(drafts=paths, lineages=lineages))

    def _record(self, slot: int, pending: Pending) -> None:
        self.journal.pending[slot] = pending if pending.kept else pending._replace(window=None)
        for name in _JOURNAL:
            self.writes[name][slot] = None
        self.writes["journal.marks"][slot] = torch.tensor(pending.marks()).to(self.journal.marks.device)

    def _commit(self, slot: int, accepted: int | None) -> None:
        if not _is_live(self.pool, slot):
            return
        pending = self.journal.pending[slot] if accepted is None else self._settled(slot, accepted)
        if pending is None:
            return
        if pending.kept:
            memory = self._replay(self._load(slot), pending)
            self._save("pool", slot, memory)
            self.stored[slot] = memory
        self._record(slot, pending.flushed(self.journal.keys.size(2)))

    def _verify(self, row: int, span: range) -> None:
        snapshots, slot = self.case.get("snapshots"), self.slots[row]
        parents = self.case["parents"][row].tolist() if "parents" in self.case else list(range(-1, MAX_DRAFTS - 1))
        room = [len(parents)]
        room += [len(slot)] if self.has_table else []
        room += [self.journal.max_drafts] if self.journal is not None else []
        room += [snapshots.states.size(1)] if snapshots is not None and not snapshots.newest_first else []
        room += [room_of(self.records)] if self.records is not None else []
        parents = [-1, *parents[1:]][: len(span)]
        base = self._resume(row)
        if base is None or len(span) > min(room) or any(not -1 <= parent < t for t, parent in enumerate(parents)):
            return

        memories: list[Memory] = []
        paths: list[list[Case]] = []
        ancestors: list[int] = []
        for t, parent in enumerate(parents):
            token = self._tokens(span[t], span[t] + 1)
            memory, path, bits = (base, [], 0) if parent < 0 else (memories[parent], paths[parent], ancestors[parent])
            self.out[span[t] : span[t] + 1], memory = self._advance(memory, token)
            memories.append(memory)
            paths.append([*path, token])
            ancestors.append(bits | 1 << t)

        if self.journal is not None:
            self._add_drafts(row, base, paths, ancestors)
        elif self.records is not None:
            self._verify_to_records(row, base, parents, memories)
        elif snapshots is not None:
            number = row if snapshots.rows is None else snapshots.rows[row].item()
            kept = (memories[::-1] if snapshots.newest_first else memories)[: snapshots.states.size(1)]
            for column, memory in enumerate(kept if 0 <= number < len(snapshots.states) else ()):
                self._save("snapshots", (number, column), memory)
        elif self.has_table:
            for destination, memory in zip(slot, memories, strict=False):
                if _is_live(self.pool, destination):
                    self._save("pool", destination, memory._replace(window=None) if self.is_rolled else memory)
        if self.is_rolled and span:
            inputs = packed_inputs(self._tokens(span.start, span.stop))
            self.writes["pool.history"][slot[0]] = torch.cat([base.window[:, 1:], inputs], dim=1)


def _is_live(pool: StatePool, slot: int) -> bool:
    return pool.null_zero <= slot < len(pool)
