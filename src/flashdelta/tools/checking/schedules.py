"""An engine that acts at random, from a seed. Each call is compared with the reference, and so is the whole pool."""

import copy
import math
import random
from dataclasses import dataclass
from typing import Any, Self

import torch

from ...moving import copy_slots, export_slots, import_slots
from ...spec.fusions import Fusions
from ...spec.gates import ACTIVATED
from ...spec.pool import FLOAT_DTYPES
from ...spec.problem import RULES, Phase
from .cases import (
    GATE_FORMS,
    Case,
    make_case,
    map_tokens,
    offsets,
    pool_of,
    surrounded,
    with_checkpoints,
    with_side_buffer,
    with_wide_indices,
)
from .compare import DECODE_TOLERANCE, HALF_TOLERANCE, REPEATED_KEY_TOLERANCE, assert_close
from .kernel import Backend, Kernel, replay_slack
from .oracle import Expectation
from .records import with_records

# Where a verify keeps its drafts, and whether they are trees. Their number shares no factor with that of the rules.
FORMS = (
    ("journal", False),
    ("table", False),
    ("rolling", False),
    ("side_buffer", False),
    ("newest_first", False),
    ("journal", True),
    ("table", True),
    ("side_buffer", True),
)
# On a card, schedules whose seeds differ by a multiple of this share a model, and so their kernels.
CARD_MODELS = 2 * len(FORMS)
_CACHE_SLOTS = 6
_RUN = 32  # tokens
_STEPS: tuple[Phase, ...] = ("decode", "verify")


@dataclass(frozen=True)
class Model:
    """Every choice that can cost a compile. A schedule adds only lengths, slots, counts and values."""

    form: str
    tree: bool
    rows: int
    drafts: int
    packed: bool
    margin: int  # NaNs on both sides of each input's last axis
    wide_indices: bool
    every: int
    fusions: Fusions
    options: dict[str, Any]  # for `make_case`

    @classmethod
    def draw(cls, seed: int, backend: Backend) -> Self:
        on_card = backend.device != "cpu"
        seed = seed % CARD_MODELS if on_card else seed
        draw, (form, tree) = random.Random(f"model {seed}"), FORMS[seed % len(FORMS)]
        rows, drafts = draw.randint(1, 4), draw.randint(1, 7)
        heads = draw.choice([(1, 1), (1, 2), (1, 3), (2, 2), (2, 4)])
        dims = draw.choice([8, 16, 24, 33, 64]), draw.choice([4, 16, 20, 31, 64])
        dtype, layout = draw.choice(FLOAT_DTYPES), draw.choice(["vk", "vk", "kv"])
        if backend.interpreted:
            rows, drafts, heads = 2, 3, (1, 1)
        if on_card:
            rows, drafts, dims = 3, 4, (dims[0], draw.choice([31, 64, 100, 192]))
        if backend.name != "torch" and dtype != torch.float32:
            # Short keys are near-equal by chance, and bf16 products have a limit of their own for those.
            dims = draw.choice([60, 64, 96, 100]), dims[1]
        if backend.is_cuda:  # it serves every call then
            dims = draw.choice([64, 96, 128]), draw.choice([64, 96, 128, 192, 256])
            dtype = draw.choice([torch.bfloat16, torch.float16])
        if (on_card or backend.is_cuda) and seed % CARD_MODELS < len(FORMS):
            dims = 128, 128
        conv = draw.choice([2, 3, 4] if form == "rolling" else [0, 0, 2, 3, 4])
        options = {
            "rule": RULES[seed % len(RULES)],
            "heads": heads,
            "dims": dims,
            "dtype": dtype,
            "gates": draw.choice(list(GATE_FORMS)),
            "gate_dtype": draw.choice(FLOAT_DTYPES),
            "state_dtype": draw.choice([*FLOAT_DTYPES, torch.float32]),
            "layout": layout,
            "null_zero": draw.random() < 0.5,
            "conv": conv,
            "bias": draw.random() < 0.5,
            "history_dtype": draw.choice([dtype, torch.float32]),
            "channels_last": draw.random() < 0.5,
            "norm": draw.choice([None, "silu", "sigmoid"]),
        }
        if form == "rolling":
            options |= {"rolling": True, "entries": conv - 2 + drafts}
        if form == "journal":
            # Rings are short, so that they fill.
            options |= {"journal": drafts + random.Random(seed).randint(0, 5), "max_drafts": drafts}
        packed, margin, wide_indices = draw.random() < 0.75, draw.choice([0, 0, 3, 8]), draw.random() < 0.3
        fusions = Fusions(**{part: draw.random() < 0.8 for part in ("conv", "norm", "snapshots")})
        return cls(form, tree, rows, drafts, packed, margin, wide_indices, draw.choice([16, 32, 48]), fusions, options)


@dataclass
class _Request:
    slots: list[int]  # its row of a slot table
    states: int = 0  # how many of those it may resume from


def check_schedule(kernel: Kernel, seed: int) -> None:
    """An error carries the model, and the calls up to the one that failed, as a note."""
    schedule = _Schedule(kernel, seed)
    try:
        schedule.run()
    except Exception as error:
        error.add_note("\n".join([f"schedule {seed}: {schedule.model}", *schedule.log]))
        raise


class _Schedule:
    def __init__(self, kernel: Kernel, seed: int) -> None:
        self.kernel, self.backend, self.draw = kernel, kernel.backend, random.Random(seed)
        self.model = model = Model.draw(seed, kernel.backend)
        self.log: list[str] = []
        self.is_strong = False  # the latest case
        self.has_table = model.form in ("table", "rolling")
        width, count = model.drafts if self.has_table else 1, model.rows + 1
        size = 1 + count * width + _CACHE_SLOTS
        slots = self.draw.sample(range(1, size), size - 1)
        self.requests = [_Request(slots[n * width : (n + 1) * width]) for n in range(count)]
        self.cache = slots[-_CACHE_SLOTS:]  # checkpoints go here, and new requests may start from them
        self.null_slots = [-1, -(2**31), *([0] if model.options["null_zero"] else [])]
        # Weights stay, because a journal's records and a history outlive the call that made them.
        first = make_case(lengths=[0], pool_slots=size, seed=seed, **model.options)
        self.kept: Case = {name: first[name] for name in ("state", "conv", "gates") if name in first}
        self.pool = pool_of(first["state"])
        self.journal: Any = first["state"] if model.form == "journal" else None

    def run(self) -> None:
        actions = [
            self.prefill,
            self.decode,
            self.verify,
            self.reuse,
            *([self.commit, self.move] if self.journal else []),
        ]
        if self.model.packed and (self.journal or self.has_table):
            actions.append(self.mixed)
        if self.model.form == "side_buffer":
            actions.append(self.own_records)
        if not self.backend.interpreted:
            actions += self.draw.choices([*actions, self.decode, self.verify, self.verify], k=6)
        self.draw.shuffle(actions)
        for action in (self.prefill, *actions, self.decode):
            action()
        if self.journal:
            self.commit()

    def prefill(self) -> None:
        """The next piece of some prompts. A new request starts from nothing or from a checkpoint."""
        draw, every, batch = self.draw, self.model.every, self.batch(self.requests)
        lengths = self.lengths(18 if self.backend.interpreted else draw.choice([5, 5, 40, 40, 70, 140]))
        lengths = self.with_a_run(batch, lengths)
        shared, *spare = draw.sample(self.cache, _CACHE_SLOTS)
        reads, writes, has_state = [], [], []
        for request in batch:
            forks = not request.states and draw.random() < 0.5
            # A rolling history belongs to the first slot alone.
            column = self.accepted(request) - 1 if self.model.form == "table" else 0
            reads.append(shared if forks and self.is_live(request) else request.slots[column])
            writes.append(request.slots[0])
            has_state.append(forks or request.states > 0)
        routing = {"slots": reads, "write_slots": writes, "has_state": has_state}
        if self.journal:
            routing["accepted"] = [self.accepted(request) for request in batch]
        case = self.case("prefill", lengths, **routing)
        if draw.random() < 0.5:
            saved = draw.sample(spare + [-1] * 2 * len(batch), 2 * len(batch))
            slots = [saved[row :: len(batch)] for row in range(len(batch))]
            positions = [[draw.choice([0, 1, 7, every, 2 * every - 1, 3 * every]) for _ in row] for row in slots]
            self.log.append(f"  checkpoints {slots} at {positions}")
            case = with_checkpoints(case, slots, positions=positions)
        self.check("prefill", case)
        for request in batch:
            request.states = 1

    def mixed(self) -> None:
        """Prompts, one-token rows and drafts."""
        draw, model, batch = self.draw, self.model, self.batch(self.requests)
        lengths = self.with_a_run(batch, [draw.choice([0, 1, 1, model.drafts, 18]) for _ in batch])
        is_draft = [length <= model.drafts and draw.random() < 0.6 for length in lengths]
        routing = self.routing(batch) | self.flushes(batch) | {"is_draft": is_draft}
        if model.tree:
            routing["parents"] = self.parents(batch)
        self.check("prefill", self.case("prefill", lengths, **routing))
        for request, length, has_drafts in zip(batch, lengths, is_draft, strict=True):
            request.states = length if length and has_drafts and self.has_table else 1

    def decode(self) -> None:
        batch, longest = self.batch(self.requests), self.draw.choice([1, 1, 2 if self.backend.interpreted else 5])
        lengths = self.paired(batch, self.lengths(longest))
        self.check("decode", self.case("decode", lengths, **self.routing(batch) | self.flushes(batch)))
        for request in batch:
            request.states = 1

    def verify(self) -> None:
        draw, model = self.draw, self.model
        # Only a journal gives a new request a state whatever is accepted.
        batch = self.batch([request for request in self.requests if request.states or self.journal])
        lengths = self.lengths(model.drafts + (model.packed and draw.random() < 0.2))  # at times one too many
        lengths = self.paired(batch, lengths) if model.drafts > 1 else lengths
        routing = self.routing(batch) | self.flushes(batch)
        if model.tree:
            routing["parents"] = self.parents(batch)
        case, newest_first = self.case("verify", lengths, **routing), model.form == "newest_first"
        if not self.has_table and not self.journal:
            rows = draw.sample(range(len(batch) + 1), len(batch))
            case = with_side_buffer(case, len(batch) + 1, model.drafts, rows=rows, newest_first=newest_first)
        self.check("verify", case)
        for row, (request, length) in enumerate(zip(batch, lengths, strict=True)):
            if not self.is_live(request) or not 0 < length <= model.drafts:
                continue
            request.states = length if self.has_table else 1
            if "snapshots" in case:
                snapshots, index = case["snapshots"], (rows[row], draw.randrange(length))
                self.pool.tensor[request.slots[0]] = snapshots.states[index]
                if snapshots.history is not None:
                    self.pool.history[request.slots[0]] = snapshots.history[index]

    def own_records(self) -> None:
        """A step over the caller's rings, from anywhere in them. A tree, or drafts' inputs, cannot stay pending."""
        draw, model, batch = self.draw, self.model, self.batch([request for request in self.requests if request.states])
        capacity, routing = model.drafts + 3, self.routing(batch)
        places, phase = capacity + model.drafts, draw.choice(_STEPS)
        rings: dict[str, Any] = {"rows": draw.sample(range(len(batch)), len(batch)), "shares_keys": not model.tree}
        if phase == "decode" or not (model.tree or model.options["conv"]):
            routing["flush"] = [draw.random() < 0.3 for _ in batch]
            rings["counts"] = [draw.randint(0, capacity) for _ in batch]
            rings |= {"starts": [draw.randrange(places) for _ in batch], "capacity": capacity}
        elif model.tree:
            routing["parents"] = self.parents(batch)
        case = self.case(phase, self.lengths(model.drafts), **routing)
        self.log.append(f"  records {rings}")
        self.check(phase, with_records(case, places, **rings))

    def commit(self) -> None:
        if self.draw.random() < 0.7:  # or else there would seldom be drafts to commit
            self.verify()
        batch = self.batch([request for request in self.requests if request.states])
        lists = {name: values for name, values in self.routing(batch).items() if name != "has_state"}
        # Without counts, every draft must stay pending for the commit that has them.
        for given in ({"slots": lists["slots"]}, lists)[self.draw.random() < 0.7 :]:
            self.log.append(f"commit {given}")
            self.kernel.check_commit(self.journal, tolerance=DECODE_TOLERANCE + replay_slack(self.kept), **given)

    def move(self) -> None:
        """A request is forked, or swapped out and in again, over another one. Its drafts stay pending."""
        if not (ready := [request for request in self.requests if request.states]):
            return
        self.draw.choice([self.decode, self.verify])()  # which leaves records to move
        journal, source, is_copy = self.journal, self.draw.choice(ready), self.draw.random() < 0.5
        destination = self.draw.choice(self.requests)
        (read,), (written,) = source.slots, destination.slots
        self.log.append(f"{'copy' if is_copy else 'export'} {read} to {written}")
        slots, write_slots = torch.tensor([read]), torch.tensor([written])
        flushed = copy.deepcopy(journal)
        expected = Expectation("commit", {"state": flushed, "slots": slots}).writes["pool"].get(read)
        expected = self.pool.tensor[read].double() if expected is None else expected
        if is_copy:
            copy_slots(journal, slots, write_slots)
        else:
            import_slots(journal, write_slots, export_slots(journal, slots))
        assert_close(self.pool.tensor[written], expected, DECODE_TOLERANCE + replay_slack(self.kept), "a moved state")
        group = journal.updates.size(1) // journal.keys.size(1) * bool(flushed.pending[read].drafts or is_copy)
        journal.pending[written] = flushed.pending[read]._replace(start=0, group=group)
        journal.poison_spare_records()
        destination.states = 1

    def reuse(self) -> None:
        """A request ends, with whatever it had pending. What it leaves must never reach the next one."""
        request = self.draw.choice(self.requests)
        self.log.append(f"reuse {request.slots}")
        request.states = 0
        self.draw.shuffle(request.slots)
        for tensor in (self.pool.tensor, self.pool.history):
            if tensor is not None:
                tensor[request.slots] = math.nan

    def batch(self, ready: list[_Request]) -> list[_Request]:
        """Some of these requests, padded with null rows, in any order."""
        draw, rows = self.draw, self.model.rows
        batch = draw.sample(ready, min(len(ready), rows - (draw.random() < 0.25)))
        width = len(self.requests[0].slots)
        batch += [_Request([draw.choice(self.null_slots)] * width) for _ in range(rows - len(batch))]
        return draw.sample(batch, rows)

    def is_live(self, request: _Request) -> bool:
        return request.slots[0] not in self.null_slots

    def lengths(self, longest: int) -> list[int]:
        draw, rows = self.draw, self.model.rows
        if not self.model.packed:
            return [draw.randint(1, longest)] * rows
        return [draw.choice([longest, draw.randint(1, longest), draw.randint(0, longest)]) for _ in range(rows)]

    def with_a_run(self, batch: list[_Request], lengths: list[int]) -> list[int]:
        """The limit for bf16 products is for a run of tokens, so at least one live row of a prefill is made one.

        One token's output may cancel to little more than the rounding errors of its terms.
        """
        if self.backend.name == "torch" or self.model.options["dtype"] == torch.float32:
            return lengths
        live = max(batch, key=self.is_live)
        return [n + _RUN * (r is live or not self.model.packed) for r, n in zip(batch, lengths, strict=True)]

    def parents(self, batch: list[_Request]) -> list[list[int]]:
        return [[self.draw.randint(-1, token - 1) for token in range(self.model.drafts)] for _ in batch]

    def paired(self, batch: list[_Request], lengths: list[int]) -> list[int]:
        """Lengths for a step whose fp32 outputs would all be those of first tokens.

        Such an output is one dot product. If that cancels, its rounding exceeds the limit in any fp32 arithmetic.
        """
        resumes = any(request.states and length for request, length in zip(batch, lengths, strict=True))
        if resumes or self.model.options["dtype"] != torch.float32:
            return lengths
        return [2 if length == 1 else length for length in lengths]

    def accepted(self, request: _Request) -> int:
        if self.journal:
            return self.draw.randint(0, len(self.journal.pending[request.slots[0]].drafts))
        return self.draw.randint(1, max(1, request.states))

    def routing(self, batch: list[_Request]) -> dict[str, Any]:
        routing: dict[str, Any] = {
            "slots": [list(request.slots) if self.has_table else request.slots[0] for request in batch],
            "has_state": [request.states > 0 for request in batch],
        }
        if self.has_table or self.journal:
            routing["accepted"] = [self.accepted(request) for request in batch]
        return routing

    def flushes(self, batch: list[_Request]) -> dict[str, list[bool]]:
        return {"flush": [self.draw.random() < 0.3 for _ in batch]} if self.journal else {}

    def case(self, phase: Phase, lengths: list[int], **routing: Any) -> Case:
        draw, model = self.draw, self.model
        tokens: dict[str, Any] = {"shape": (len(lengths), lengths[0])}
        if model.packed:  # with tokens at both ends that belong to no row
            starts = offsets([draw.choice([0, 0, 2]), *lengths])[1:]
            tokens = {"shape": (starts[-1] + draw.choice([0, 0, 3]),), "cu_seqlens": starts}
        self.log.append(f"{phase} {tokens | routing}")
        case = make_case(**model.options | tokens | routing, seed=draw.getrandbits(32), pool_slots=1) | self.kept
        gates = case.get("gates", ACTIVATED)
        self.is_strong = (gates.allow_neg_eigval or not gates.raw_beta) and draw.random() < 0.4
        if self.is_strong:  # beta then runs up to 2, and half of it is above 1.8
            self.log.append("  strong writes")
            case["beta"] = 2 * case["beta"] + 2.2 if gates.raw_beta else 2 * case["beta"] ** 0.15
        return map_tokens(case, lambda tensor: surrounded(tensor, model.margin)) if model.margin else case

    def check(self, phase: Phase, case: Case) -> None:
        if self.journal:
            self.journal.rotate(self.draw.randrange(self.journal.keys.size(2)))
        kernel = self.kernel.switch(phase)
        case = with_wide_indices(case) if self.model.wide_indices else case
        tolerance = kernel.tolerance(case, half=REPEATED_KEY_TOLERANCE if self.is_strong else HALF_TOLERANCE)
        kernel.check(case, tolerance=tolerance + replay_slack(case), fusions=self.model.fusions)
