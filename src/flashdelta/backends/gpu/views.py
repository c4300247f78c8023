"""How kernels address a call's tensors: a pointer and strides each, with the batch folded into the token axis."""

import math
from collections import namedtuple
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ...spec.operands import OPERANDS, Operands
from ...spec.pool import memory_layout
from ...spec.problem import Problem
from .launch import MAILBOX, Pointer, Strides

_VECTOR_BYTES = 16
_ABSENT = Strides((0, 0))
_SCRATCH_TENSORS = (
    *("convolved", "exact_k", "unnormed", "staged"),
    *("jobs", "second_pass", "chunks", "token_slots", "claims"),
)

# The pointers or the strides of a call, as one kernel parameter.
Bundle = namedtuple("Bundle", (*Operands._fields, *_SCRATCH_TENSORS, "mailbox"))  # type: ignore[misc]


@dataclass(frozen=True, slots=True)
class Views:
    """Strides are by (token, head) for activations, (slot, head) for states and (slot, channel, entry) for histories.

    Snapshots and their histories then have one more, by column, which is 0 in a pool.
    """

    problem: Problem
    pointer: dict[str, Pointer | None]
    strides: dict[str, Strides]
    slot_count: int
    snapshot_range: tuple[int, int]  # the first live slot of the snapshots' pool, and its size
    key_major: bool  # a state's value axis is the contiguous one
    route: int = 0  # of the rows that are this call's: see `routes.py`
    hands_over_decodes: bool = False

    @property
    def has_conv(self) -> bool:
        """A commit has only its history."""
        return any(self.pointers("conv_weight history"))

    @property
    def unnormed_shape(self) -> tuple[int, int, int]:
        """Of the output before its norm. Rows that a prefill hands over are few of its tokens, so it goes by row."""
        problem = self.problem
        tokens = problem.rows * problem.longest_row if self.route else problem.tokens
        return tokens, problem.value_heads, problem.value_dim

    def of(self, problem: Problem) -> Self:
        """At other counts of rows and tokens."""
        return replace(self, problem=problem, slot_count=self.slot_count if problem.options.pooled else problem.rows)

    def pointers(self, names: str) -> list[Pointer | None]:
        return [self.pointer[name] for name in names.split()]

    def strides_of(self, names: str) -> list[Strides]:
        return [self.strides[name] for name in names.split()]

    def dtype(self, name: str) -> torch.dtype | None:
        pointer = self.pointer[name]
        return None if pointer is None else pointer.dtype

    def tensor(self, name: str) -> tuple[Pointer | None, Strides]:
        return self.pointer[name], self.strides[name]

    def replaced(self, **tensors: tuple[Pointer | None, Strides] | None) -> Self:
        pointer, strides = dict(self.pointer), dict(self.strides)
        for name, tensor in tensors.items():
            pointer[name], strides[name] = tensor or (None, _ABSENT)
        return replace(self, pointer=pointer, strides=strides)

    @property
    def unrounded_keys(self) -> str:
        """The name of the keys for a chunk that reflects. See `exact_keys.py`."""
        return "exact_k" if self.pointer["exact_k"] else "k"

    def bundle(self, names: str | None = None) -> tuple[Any, Any]:
        """The pointers and the strides of these tensors, or of all. The rest are `None`."""
        chosen = {name: self.pointer[name] for name in (self.pointer if names is None else names.split())}
        strides = {name: self.strides[name] for name in chosen if chosen[name]}
        return Bundle._make(map(chosen.get, Bundle._fields)), Bundle._make(map(strides.get, Bundle._fields))


def unloadable(x: Operands, problem: Problem) -> list[str]:
    """The tensors that kernels cannot load with wide accesses."""
    return [name for name, tensor in x._asdict().items() if not _is_loadable(name, tensor, problem)]


def describe(x: Operands, problem: Problem) -> Views:
    pointer: dict[str, Pointer | None] = {**dict.fromkeys(_SCRATCH_TENSORS), "mailbox": MAILBOX}
    strides = {"mailbox": Strides((0,))}
    for index, (name, tensor) in enumerate(x._replace(workspace=None)._asdict().items()):
        strides[name] = _ABSENT if tensor is None else _strides(name, tensor, problem)
        alignment = 0 if tensor is None else strides[name].multiple * tensor.itemsize
        pointer[name] = None if tensor is None else Pointer(index, tensor.dtype, alignment)
    key_major = memory_layout(x.target, problem.options.layout) == "kv"
    snapshot_range = int(problem.options.snapshot_null_zero), 0 if x.snapshots is None else len(x.snapshots)
    return Views(problem, pointer, strides, len(x.target), snapshot_range, key_major)


def _strides(name: str, tensor: Tensor, problem: Problem) -> Strides:
    strides, kind = tensor.stride(), OPERANDS[name].kind
    if kind == "tokens":
        return Strides(_token_strides(tensor, problem), _vector_length(tensor, problem))
    if kind == "parameter":
        return Strides((0,), _VECTOR_BYTES // tensor.itemsize if name.startswith(("conv", "norm")) else 1)
    if kind == "records":
        return _vector_strides(tensor, _own_strides(tensor)[:3]) if tensor.ndim == 4 else Strides(strides)
    if name in ("source", "target"):
        return _vector_strides(tensor, strides[:2])
    if name == "snapshots":
        return _vector_strides(tensor, (strides[0], strides[-3], strides[1] if tensor.ndim == 5 else 0))
    if name == "snapshot_history":
        return Strides((strides[0], *strides[-2:], strides[1] if tensor.ndim == 4 else 0))
    return Strides((*strides, 0) if name in ("slots", "snapshot_slots") and tensor.ndim == 1 else strides)


def _is_loadable(name: str, tensor: Tensor | None, problem: Problem) -> bool:
    if tensor is None or tensor.numel() == 0:
        return True
    if OPERANDS[name].kind == "parameter":
        return (
            tensor.is_contiguous()
            and tensor.data_ptr() % (_strides(name, tensor, problem).multiple * tensor.itemsize) == 0
        )
    if name == "source" and not problem.options.pooled:
        return tensor[0, 0].is_contiguous()
    if OPERANDS[name].kind != "tokens":
        return True
    if problem.token_axes == 2 and min(tensor.shape[:2]) > 1 and tensor.stride(0) != tensor.size(1) * tensor.stride(1):
        return False
    if tensor.ndim == problem.token_axes + 1:
        return True
    multiple = _vector_length(tensor, problem)
    return (
        (tensor.stride(-1) == 1 or tensor.size(-1) == 1)
        and tensor.data_ptr() % (multiple * tensor.itemsize) == 0
        and all(stride > 0 and stride % multiple == 0 for stride in _token_strides(tensor, problem))
    )


def _vector_length(tensor: Tensor, problem: Problem) -> int:
    """The elements in the widest access that a dense tensor of this shape allows."""
    per_head = tensor.ndim == problem.token_axes + 1
    return 1 if per_head else math.gcd(tensor.size(-1), _VECTOR_BYTES // tensor.itemsize)


def _token_strides(tensor: Tensor, problem: Problem) -> tuple[int, int]:
    heads = problem.token_axes
    tokens = heads - 1 if tensor.size(heads - 1) > 1 else 0
    # An axis of one element may carry any stride, so give it an aligned one.
    row = math.prod(tensor.shape[heads + 1 :])
    return (
        tensor.stride(tokens) if tensor.size(tokens) > 1 else row * tensor.size(heads),
        tensor.stride(heads) if tensor.size(heads) > 1 else row,
    )


def _own_strides(tensor: Tensor) -> tuple[int, ...]:
    """An axis of one element may carry any stride, so give it an aligned one."""
    return tuple(stride * (size > 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def _vector_strides(states: Tensor, strides: tuple[int, ...]) -> Strides:
    full = _VECTOR_BYTES // states.itemsize
    aligned = states.data_ptr() % _VECTOR_BYTES == 0 and all(stride % full == 0 for stride in strides)
    return Strides(strides, full if aligned else 1)
