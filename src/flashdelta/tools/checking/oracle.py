"""What a call must output and write, worked out from `flashdelta.reference` one row, or one token, at a time."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...reference import reference, row_spans
from ...spec.journal import Journal
from ...spec.pool import StatePool
from ...spec.problem import MAX_DRAFTS
from .cases import Case, ModelledJournal, due_checkpoints, map_tokens, pool_of, take_tokens, token_inputs

_ARITHMETIC = ("gates", "scale", "l2norm", "conv", "norm")


def buffers(case: Case) -> dict[str, Tensor]:
    """Every tensor that some call may write, by the name that `Expectation.writes` knows it by."""
    state, snapshots, checkpoints = (case.get(name) for name in ("state", "snapshots", "checkpoints"))
    found: dict[str, Any] = {}
    for name, pool in {"pool": pool_of(state), "checkpoints": checkpoints and checkpoints.pool}.items():
        if pool is not None:
            found |= {name: pool.tensor, f"{name}.history": pool.history}
    if snapshots is not None:
        found |= {"snapshots": snapshots.states, "snapshots.history": snapshots.history}
    if isinstance(state, Journal):
        found |= {"journal.records": state.records, "journal.marks": state.marks, "journal.inputs": state.inputs}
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
    """

    def __init__(self, phase: str, case: Case) -> None:
        self.case, self.pool = case, pool_of(case.get("state"))
        self.journal: Any = case["state"] if isinstance(case.get("state"), ModelledJournal) else None
        self.layout = case.get("layout", "vk") if self.pool is None else self.pool.layout
        self.writes: dict[str, dict[Any, Any]] = collections.defaultdict(dict)
        self.stored: dict[int, Memory] = {}  # what a prefill's journal has flushed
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
        self.is_rolled = self.has_table and self.window > 0 and self.pool.rolling
        self.write_slots = self._listed("write_slots", [row[0] for row in self.slots] if self.has_table else self.slots)
        self.resumes = self._listed("has_state", [True] * len(spans))
        self.accepted = self._listed("accepted", [1 if self.has_table else None] * len(spans))
        if self.pool is None:
            self.states: Tensor = self._zeros().state.repeat(len(spans), 1, 1, 1)
            if case.get("state") is not None:
                self.states.copy_(case["state"])
        if self.pool is not None and "cu_seqlens" in case:
            spans = [None if self._gives_way(row) else span for row, span in enumerate(spans)]
        for row, is_draft in enumerate(self._listed("is_draft", ())):
            if is_draft and (span := spans[row]):
                self._verify(row, span)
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
        for row in [row for row in live if self.resumes[row]]:
            slot, accepted = self.slots[row], self.accepted[row]
            disagrees = counts.setdefault(slot, accepted) != accepted and self.journal.drafts.get(slot)
            if disagrees or self._path(slot, accepted) is None:
                del live[row]
        for slot, accepted in counts.items():
            self._commit(slot, accepted)
        for row, span in live.items():
            saved = [slot for name, slot in self._checkpoints(row, len(span)).values() if name == "pool"]
            for slot in (self.write_slots[row], *saved):
                if _is_live(self.pool, slot):
                    self._record(slot)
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

    def _path(self, slot: int, accepted: int | None, resumes: bool = True) -> list[Case] | None:
        """The tokens that a journal holds for a slot, or None if the row is null."""
        if not _is_live(self.pool, slot):
            return None
        return self.journal.accepted_tokens(slot, accepted) if resumes else []

    def _replay(self, memory: Memory, path: list[Case]) -> Memory:
        for token in path:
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
        path = [] if self.journal is None else self._path(slot, accepted, resumes)
        if path is None or not _is_live(self.pool, slot):
            return None
        return self._replay(self._load(slot, history_slot, offset), path) if resumes else self._zeros()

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
        elif _is_live(self.pool, destination) and not (self.journal is not None and self._defer(row, span)):
            self._save("pool", destination, memory)

    def _checkpoints(self, row: int, length: int) -> dict[int, tuple[str, int]]:
        checkpoints = self.case.get("checkpoints")
        if checkpoints is None:
            return {}
        name, pool = ("pool", self.pool) if checkpoints.pool is None else ("checkpoints", checkpoints.pool)
        saves = dict(due_checkpoints(checkpoints, row, length))
        return {position: (name, slot) for position, slot in saves.items() if _is_live(pool, slot)}

    def _defer(self, row: int, span: range) -> bool:
        """Whether a decode's tokens only go to the journal."""
        journal, slot = self.journal, self.slots[row]
        tokens = journal.deferred.get(slot, []) + [self._tokens(token, token + 1) for token in span]
        defers = self.resumes[row] and not journal.drafts.get(slot) and len(tokens) < journal.capacity
        self._record(slot, deferred=tokens if defers else [])
        return defers

    def _record(
        self,
        slot: int,
        *,
        deferred: Sequence[Case] = (),
        drafts: Sequence[list[Case]] = (),
        ancestors: Sequence[int] = (),
    ) -> None:
        self.journal.deferred[slot], self.journal.drafts[slot] = list(deferred), list(drafts)
        marks = [len(deferred) - len(drafts), *(bits - (bits >> 63 << 64) for bits in ancestors)]
        self.writes["journal.marks"][slot] = torch.tensor(marks).to(self.journal.marks.device)
        self.writes["journal.records"][slot] = self.writes["journal.inputs"][slot] = None

    def _commit(self, slot: int, accepted: int | None) -> None:
        path = self._path(slot, accepted)
        if path:
            memory = self._replay(self._load(slot), path)
            self._save("pool", slot, memory)
            self.stored[slot] = memory
        if path is not None:
            self._record(slot)

    def _verify(self, row: int, span: range) -> None:
        snapshots, slot = self.case.get("snapshots"), self.slots[row]
        parents = self.case["parents"][row].tolist() if "parents" in self.case else list(range(-1, MAX_DRAFTS - 1))
        room = [len(parents)]
        room += [len(slot)] if self.has_table else []
        room += [self.journal.capacity] if self.journal is not None else []
        room += [snapshots.states.size(1)] if snapshots is not None and not snapshots.newest_first else []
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
            if self._path(slot, self.accepted[row], self.resumes[row]) or not self.resumes[row]:
                self._save("pool", slot, base)
            self._record(slot, drafts=paths, ancestors=ancestors)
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
