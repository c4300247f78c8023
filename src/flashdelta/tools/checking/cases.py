"""Seeded inputs for every tool. A case is a dict of the keyword arguments of a call."""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.journal import START, Journal
from ...spec.journal import pool_of as _pool_of
from ...spec.pool import Layout, StatePool
from ...spec.problem import Rule
from ...spec.snapshots import Checkpoints, Snapshots

Case = dict[str, Any]
SlotTable = list[list[int]]

TOKEN_INPUTS = ("q", "k", "v", "g", "beta", "w")
# Everything that a call can fuse. Checks share this one choice where they can, as each other costs a compile.
LAYER: dict[str, Any] = {"conv": 4, "norm": "silu", "gates": "softplus"}

# The `Gates` arguments of each form. True stands for a random parameter tensor.
GATE_FORMS: dict[str, dict[str, Any] | None] = {
    "activated": None,
    "softplus": {"A_log": True, "dt_bias": True},
    "softplus_no_bias": {"A_log": True, "raw_beta": False},
    "bounded": {"A_log": True, "dt_bias": True, "lower_bound": -5.0},
    "bounded_no_bias": {"A_log": True, "lower_bound": -5.0, "allow_neg_eigval": True},
    "bounded_no_rate": {"dt_bias": True, "lower_bound": -20.0},
    "negative_eigenvalues": {"allow_neg_eigval": True},
    "softplus_doubled": {"A_log": True, "dt_bias": True, "allow_neg_eigval": True},
    "trained": {"A_log": True, "dt_bias": True},
}
LOWER_BOUND = -5.0
# The forms of a layer before training, whose parameters are in fp32.
_INITIAL_FORMS: dict[str, dict[str, Any]] = {"initial": {}, "initial_bounded": {"lower_bound": LOWER_BOUND}}
# The least, the median and the most over the heads of a trained Qwen3.6.
_TRAINED_RATES = (0.019, 0.76, 105.0)
_TRAINED_BIASES = (-7.7, -3.1, 15.6)


class Pending(NamedTuple):
    """What a journal holds for one slot, as plain lists, and where its ring has that."""

    kept: Sequence[Case] = ()
    window: Tensor | None = None  # of the convolution, before the first of those
    start: int = 0
    places: int = 0  # a bit for each kept token, counted from `start`
    group: int = 0
    drafts: Sequence[list[Case]] = ()  # the path to each
    lineages: Sequence[int] = ()

    def settled(self, accepted: int | None) -> "Pending | None":
        """None if drafts are pending, and the count is absent or out of range."""
        if not self.drafts:
            return self
        if accepted is None or not 0 <= accepted <= len(self.drafts):
            return None
        kept = [*self.kept, *[[], *self.drafts][accepted]]
        places = self.places | [0, *self.lineages][accepted] << self.places.bit_length()
        return self._replace(kept=kept, places=places, drafts=(), lineages=())

    def flushed(self, ring: int) -> "Pending":
        return self._replace(kept=(), window=None, start=(self.start + self.places.bit_length()) % ring, places=0)

    def marks(self) -> list[int]:
        words = [self.start, self.places, self.group, len(self.drafts), *self.lineages]
        return [word - (word >> 63 << 64) for word in words]


class ModelledJournal(Journal):
    """A journal, and what it stands for."""

    def __init__(self, pool: StatePool, **options: Any) -> None:
        super().__init__(pool, **options)
        self.pending: dict[int, Pending] = collections.defaultdict(Pending)

    def forget(self, slot: int) -> None:
        self.pending.pop(slot, None)

    def rotate(self, by: int) -> None:
        """Move every ring's contents round it, which changes only where they wrap."""
        ring = self.keys.size(2)
        for records in (self.keys, self.updates, self.decays):
            records.copy_(records.roll(by, 2))
        self.marks[:, :, START] = (self.marks[:, :, START] + by) % ring
        for slot in range(len(self.pool)):
            self.pending[slot] = self.pending[slot]._replace(start=(self.pending[slot].start + by) % ring)

    def poison_spare_records(self) -> None:
        ring = self.keys.size(2)
        for slot in range(len(self.pool)):
            own = self.pending[slot]
            in_use = own.places | (2 ** len(own.drafts) - 1) << own.places.bit_length()
            spare = [(own.start + offset) % ring for offset in range(ring) if not in_use >> offset & 1]
            self.keys[slot, :, spare] = self.updates[slot, :, spare] = self.decays[slot, :, spare] = math.nan
            self.keys[slot, self.updates.size(1) // max(own.group, 1) :] = math.nan
            if self.inputs is not None:
                self.inputs[slot, len(own.drafts) :] = math.nan


pool_of: Callable[[object], Any] = _pool_of  # most callers know that their case has a pool


def make_case(
    rule: Rule = "gdn",
    *,
    shape: tuple[int, ...] = (),
    lengths: Sequence[int] | None = None,
    cu_seqlens: list[int] | None = None,
    heads: tuple[int, int] = (1, 2),
    dims: tuple[int, int] = (32, 64),
    dtype: torch.dtype = torch.bfloat16,
    gates: str = "activated",
    gate_dtype: torch.dtype = torch.float32,
    state: Literal["pool", "tensor"] | None = "pool",
    state_dtype: torch.dtype = torch.float32,
    state_scale: float = 0.25,
    layout: Layout = "vk",
    pool_slots: int | None = None,
    null_zero: bool = False,
    conv: int = 0,
    bias: bool = True,
    entries: int | None = None,
    history_dtype: torch.dtype | None = None,
    channels_last: bool = True,
    rolling: bool = False,
    norm: Literal["silu", "sigmoid"] | None = None,
    journal: int = 0,
    max_drafts: int | None = None,
    dense: bool = False,
    device: str = "cpu",
    seed: int = 0,
    **arguments: Any,
) -> Case:
    """Random inputs whose state remembers about forty tokens.

    Give `shape` (q's token axes) for a batch, `lengths` for packed rows, or `shape` and `cu_seqlens` for any offsets.
    `gates` is one of `GATE_FORMS`, or "initial" or "initial_bounded" for parameters as the models initialise them.
    `state` is "pool", "tensor" or None. A pool has NaN between its slots, and rows take them in reverse order.
    `conv` is a convolution's width: q, k and v then come from one buffer, and a pool gets a history of `entries`.
    `norm` is a gated norm's activation, and `journal` the capacity of a journal around the pool.
    `dense` leaves out the NaN, and keeps q, k and v apart. On the "meta" device the tensors take no memory.
    Other `arguments` go to the call, with lists as tensors.
    """
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    def uniform(*size: int, low: float = 0, high: float = 1) -> Tensor:
        return torch.empty(size, device=device).uniform_(low, high, generator=generator)

    if lengths is not None:
        shape, cu_seqlens = shape or (sum(lengths),), offsets(lengths)
    rows = shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims
    q, k = (normal(*shape, key_heads, key_dim) for _ in "qk")
    if not arguments.get("l2norm", True):
        q, k = (0.9 * torch.nn.functional.normalize(t, dim=-1) for t in (q, k))
    case: Case = {"q": q.to(dtype), "k": k.to(dtype), "v": normal(*shape, value_heads, value_dim).to(dtype)}

    is_initial = gates in _INITIAL_FORMS
    form = dict(_INITIAL_FORMS[gates] if is_initial else GATE_FORMS[gates] or {"raw_beta": False})
    decays = (value_heads,) if rule == "gdn" else (value_heads, key_dim)
    raw_g = "A_log" in form or "lower_bound" in form
    strength = normal if form.get("raw_beta", True) else uniform
    if is_initial:
        case["g"] = normal(*shape, *decays).to(gate_dtype)
    else:
        case["g"] = (2 * normal(*shape, *decays) - 5 if raw_g else -0.05 * uniform(*shape, *decays)).to(gate_dtype)
    case["beta"] = strength(*shape, *(decays if rule == "gdn2" else decays[:1])).to(gate_dtype)
    if rule == "gdn2":
        case["w"] = strength(*shape, value_heads, value_dim).to(gate_dtype)
    if "A_log" in form:
        form["A_log"] = 0.3 * normal(value_heads)
    if "dt_bias" in form:
        form["dt_bias"] = normal(*decays).to(gate_dtype)
    if gates == "trained":
        case["g"] = normal(*shape, *decays).to(gate_dtype)
        form["A_log"] = _spread([math.log(rate) for rate in _TRAINED_RATES], uniform(value_heads))
        form["dt_bias"] = _spread(_TRAINED_BIASES, uniform(*decays)).to(gate_dtype)
    if is_initial:
        form["A_log"] = uniform(value_heads, low=1, high=2 if "lower_bound" in form else 16).log()
        time_step = uniform(*decays, low=math.log(1e-3), high=math.log(1e-1)).exp()
        form["dt_bias"] = time_step.expm1().log()
    if gates != "activated":
        case["gates"] = Gates(**form)

    channels = 2 * key_heads * key_dim + value_heads * value_dim
    matrix = (value_dim, key_dim) if layout == "vk" else (key_dim, value_dim)
    if state == "pool":
        slots = pool_slots or rows + 2
        paged: Callable[[Tensor], Tensor] = Tensor.contiguous if dense else padded_slots
        tensor = paged(normal(slots, value_heads, *matrix).mul_(state_scale).to(state_dtype))
        history = None
        if conv:
            inputs = normal(slots, channels, entries or conv - 1).to(history_dtype or dtype)
            history = paged(inputs.mT).mT if channels_last else paged(inputs)
        pool = StatePool(tensor, layout=layout, null_zero=null_zero, history=history, rolling=rolling)
        case["state"] = ModelledJournal(pool, rule=rule, capacity=journal, max_drafts=max_drafts) if journal else pool
        arguments.setdefault("slots", list(range(rows, 0, -1)))
    else:
        case["state"] = normal(rows, value_heads, *matrix).mul_(state_scale).to(state_dtype) if state else None
        case["layout"] = layout
    if conv and not dense:
        case["q"], case["k"], case["v"] = side_by_side([case[name] for name in "qkv"], token_axes=len(shape))
    if conv:
        weight = 0.5 * normal(channels, conv)
        case["conv"] = ShortConv(weight.to(dtype), (0.2 * normal(channels)).to(dtype) if bias else None)
    if norm:
        weight, gate = 1 + 0.2 * normal(value_dim), normal(*case["v"].shape)
        case["norm"] = GatedNorm(weight.to(dtype), gate.to(dtype), eps=1e-5, activation=norm)
    for name, value in {"cu_seqlens": cu_seqlens, **arguments}.items():
        if isinstance(value, list):
            value = torch.tensor(
                value, dtype=torch.bool if name in ("has_state", "is_draft", "flush") else torch.int32, device=device
            )
        if value is not None:
            case[name] = value
    return case


def _spread(quantiles: Sequence[float], uniform: Tensor) -> Tensor:
    least, median, most = quantiles
    return median + (2 * uniform - 1) * torch.where(uniform < 0.5, median - least, most - median)


def cycled(case: Case, period: int) -> Case:
    """A packed case whose tokens repeat its first few."""
    return take_tokens(case, torch.arange(len(case["q"]), device=case["q"].device) % period)


def with_strength(case: Case, beta: float) -> Case:
    """A case with activated gates, in which every token erases this much."""
    return case | {"beta": torch.full_like(case["beta"], beta)}


def offsets(lengths: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def token_inputs(case: Case) -> dict[str, Tensor]:
    return {name: case[name] for name in TOKEN_INPUTS if name in case}


def take_tokens(case: Case, *index: Any) -> Case:
    """The case with its per-token inputs indexed. It shares the original's state."""
    return map_tokens(case, lambda tensor: tensor[index])


def map_tokens(case: Case, function: Callable[[Tensor], Tensor]) -> Case:
    case = case | {name: function(tensor) for name, tensor in token_inputs(case).items()}
    if "norm" in case:
        case["norm"] = dataclasses.replace(case["norm"], gate=function(case["norm"].gate))
    return case


def fork(case: Case) -> Case:
    """The case with its own copy of all that a call may write, strides and padding included."""
    return case | copy.deepcopy(
        {name: case[name] for name in ("state", "snapshots", "checkpoints", "records") if name in case}
    )


def indices(case: Case, values: Sequence[Any] | None) -> Any:
    return None if values is None else torch.tensor(values, dtype=torch.int32, device=case["q"].device)


def index_tensors(case: Case) -> dict[str, Tensor]:
    """A case's offsets, slots, counts and parents, by the names of their arguments."""
    found = {name: case.get(name) for name in ("cu_seqlens", "slots", "write_slots", "accepted", "parents")}
    for owner, fields in (("snapshots", "rows"), ("checkpoints", "slots positions"), ("records", "rows starts counts")):
        found |= {f"{owner}.{field}": getattr(case.get(owner), field, None) for field in fields.split()}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def with_wide_indices(case: Case) -> Case:
    """The case with its indices in int64, each a strided slice as of an engine's block table."""
    case = dict(case)
    for name, tensor in index_tensors(case).items():
        wide = torch.stack([tensor, torch.full_like(tensor, -7)], dim=-1).long()[..., 0]
        owner, _, field = name.partition(".")
        case[owner] = dataclasses.replace(case[owner], **{field: wide}) if field else wide
    return case


def rolled_drafts(case: Case) -> int:
    """Those that a rolling history has room for beside the caller's records, or else 0."""
    pool = pool_of(case.get("state"))
    is_rolled = "records" in case and "conv" in case and pool.rolling
    return pool.history.size(-1) - case["conv"].weight.size(-1) + 2 if is_rolled else 0


def slot_table(rows: int, width: int, first: int = 1) -> SlotTable:
    """Distinct slots from `first` on, in descending order."""
    return torch.arange(first, first + rows * width).flip(0).view(rows, width).tolist()


def blank_like(case: Case, *leading: int, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor | None]:
    """States like the case's, and a history if it has a convolution, with other leading axes. Both hold junk."""
    q, v, pool = case["q"], case["v"], pool_of(case["state"])
    sizes = {"k": q.size(-1), "v": v.size(-1)}
    matrix = [sizes[axis] for axis in (case["layout"] if pool is None else pool.layout)]
    dtype = dtype or (torch.float32 if pool is None else pool.tensor.dtype)
    states = padded_slots(q.new_full((*leading, v.size(-2), *matrix), 7.0, dtype=dtype))
    if "conv" not in case:
        return states, None
    channels, width = case["conv"].weight.shape
    if pool is not None and pool.history is not None and pool.history.stride(1) > 1:
        return states, padded_slots(q.new_full((*leading, channels, width - 1), 7.0))
    return states, padded_slots(q.new_full((*leading, width - 1, channels), 7.0)).mT


def with_side_buffer(
    case: Case,
    size: int,
    columns: int,
    *,
    rows: list[int] | None = None,
    dtype: torch.dtype | None = None,
    newest_first: bool = False,
) -> Case:
    states, history = blank_like(case, size, columns, dtype=dtype)
    return case | {"snapshots": Snapshots(states, history=history, rows=indices(case, rows), newest_first=newest_first)}


def with_checkpoints(
    case: Case,
    slots: SlotTable,
    *,
    every: int = 16,
    positions: SlotTable | None = None,
    pool_slots: int = 0,
    dtype: torch.dtype | None = None,
    null_zero: bool = False,
) -> Case:
    """`pool_slots` gives them a pool of their own."""
    pool = None
    if pool_slots:
        states, history = blank_like(case, pool_slots, dtype=dtype)
        layout = case.get("layout") or pool_of(case["state"]).layout
        pool = StatePool(states, layout=layout, null_zero=null_zero, history=history)
    checkpoints = Checkpoints(indices(case, slots), every=every, positions=indices(case, positions), pool=pool)
    return case | {"checkpoints": checkpoints}


def due_checkpoints(checkpoints: Checkpoints, row: int, length: int) -> list[tuple[int, int]]:
    """The position and the slot of each that a row of this length reaches."""
    spaced = itertools.count(checkpoints.every, checkpoints.every)
    positions = spaced if checkpoints.positions is None else checkpoints.positions[row].tolist()
    saves = zip(positions, checkpoints.slots[row].tolist(), strict=False)
    return [(position, slot) for position, slot in saves if 0 < position <= length]


def side_by_side(tensors: Sequence[Tensor], token_axes: int = 1) -> list[Tensor]:
    """Copies of per-token tensors as column ranges of one buffer, as a fused projection gives them."""
    columns = [t.flatten(token_axes) for t in tensors]
    slices = torch.cat(columns, dim=-1).split([t.size(-1) for t in columns], dim=-1)
    return [piece.view(t.shape) for piece, t in zip(slices, tensors, strict=True)]


def padded_slots(states: Tensor, padding: int = 64) -> Tensor:
    """A copy of `states` with `padding` NaNs before each slot."""
    pages = states.new_full((len(states), padding + math.prod(states.shape[1:])), math.nan)
    return pages[:, padding:].view(states.shape).copy_(states)


def surrounded(tensor: Tensor, margin: int) -> Tensor:
    """A copy of `tensor` with `margin` NaNs on both sides of its last axis, and NaNs around its first."""
    buffer = tensor.new_full((len(tensor) + 2, *tensor.shape[1:-1], tensor.shape[-1] + 2 * margin), math.nan)
    return buffer[1:-1, ..., margin:-margin].copy_(tensor)
