"""Checks a call's operands, its counts and where they lie, in code that is written out for each pattern of call.

Loops over the operands would take twice as long, and a step's host time is little else. For q, a pool and out, it is:

    def place(x, fit):
        q, k, ..., out, source, target, ... = x
        if not (k is None and target is source and resembles(q, out, source)): return None
        batch = q.numel() // 2048; length = 1; rows = batch
        if not (out.numel() // 4096 == batch): return None
        counts = batch, length, rows
        if not (fit := fit if fit and fit.counts == counts else fit_to(counts)): return None
        at_q, at_out, at_source = q.data_ptr(), out.data_ptr(), source.data_ptr()
        if (at_q | at_out | at_source) & 15: return None
        span_q, span_out, span_source = fit.spans
        if -span_q < at_q - at_out < span_out: check_apart(x, "q")
        if -span_source < at_source - at_out < span_out: check_apart(x, "source")
        return fit, [at_q, 0, ..., at_out, at_source, at_source, ...]
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..spec.operands import OPERANDS, PUBLIC_NAMES, Operands
from ..spec.problem import Problem
from ..support.extents import Extent, share_bytes

Counts = tuple[int, int, int]  # the two axes of the tokens, and the rows


class Fit(NamedTuple):
    """A pattern at one size."""

    counts: Counts
    problem: Problem
    spans: Sequence[int]  # of each distinct tensor, in bytes


class Counting(NamedTuple):
    """Expressions for each count, which must all agree, and what must hold of the strides of a batch of two or more."""

    batch: list[str]
    length: list[str]
    rows: list[str]
    folds: list[str]


# Takes a call, and the fit that it is likely to have. Gives its own and all its addresses, if it is like the example.
Placement = Callable[[Operands, Fit | None], tuple[Fit, list[int]] | None]


def distinct(x: Operands) -> list[str]:
    """Where each tensor first occurs. A pool is two operands, and callers may repeat others."""
    firsts: dict[int, str] = {}
    for name, tensor in x._asdict().items():
        if tensor is not None:
            firsts.setdefault(id(tensor), name)
    return list(firsts.values())


def compile_placement(
    x: Operands, resembles: Callable[..., bool], counting: Counting, fit_to: Callable[[Counts], Fit | None]
) -> Placement:
    tensors: dict[str, Any] = {name: tensor for name, tensor in x._asdict().items() if tensor is not None}
    first_names = {id(tensors[name]): name for name in distinct(x)}
    names, known_as = list(first_names.values()), {name: first_names[id(tensors[name])] for name in tensors}

    def listed(template: str) -> str:
        return "".join(template.format(name) + ", " for name in names)

    repeats = [f"{name} is {known_as.get(name)}" for name in x._fields if name not in names]
    vectors = {known_as[name]: tensors[name].data_ptr() & 15 for name in tensors if OPERANDS[name].kind != "rows"}
    offsets = [f"at_{name} - {excess}" if excess else f"at_{name}" for name, excess in vectors.items()]
    counts = {name: list(dict.fromkeys(getattr(counting, name))) for name in ("batch", "length", "rows")}
    agreements = [f"{other} == {name}" for name, (_, *others) in counts.items() for other in others]
    agreements.append(f"(batch < 2 or {' and '.join(counting.folds) or True})")
    lines = [
        "def place(x, fit):",
        f"{', '.join(x._fields)} = x",
        f"if not ({' and '.join(repeats)} and resembles({listed('{}')})): return None",
        *(f"{name} = {first}" for name, (first, *_) in counts.items()),
        f"if not ({' and '.join(agreements)}): return None",
        "counts = batch, length, rows",
        "if not (fit := fit if fit and fit.counts == counts else fit_to(counts)): return None",
        f"{listed('at_{}')} = {listed('{}.data_ptr()')}",
        f"if ({' | '.join(offsets)}) & 15: return None",
        f"{listed('span_{}')} = fit.spans",
    ]
    if x.out is not None and x.out.numel() and not x.out.is_meta:
        out = known_as["out"]
        for name in tensors:
            if name != "out" and tensors[name].numel():
                first = known_as[name]
                lines.append(f"if -span_{first} < at_{first} - at_{out} < span_{out}: check_apart(x, {name!r})")
    addresses = (f"at_{known_as[name]}" if name in tensors else "0" for name in x._fields)
    lines.append(f"return fit, [{', '.join(addresses)}]")
    scope: dict[str, Any] = {"resembles": resembles, "fit_to": fit_to, "check_apart": _check_apart}
    exec("\n    ".join(lines), scope)
    return scope["place"]


def _check_apart(x: Operands, name: str) -> None:
    """Kernels read inputs after other programs have written output, so `out` may share no byte with them."""
    other = getattr(x, name)
    if share_bytes(Extent.of(x.out), Extent.of(other), other.data_ptr() - x.out.data_ptr()):
        raise ValueError(f"out must not share memory with {PUBLIC_NAMES[name]}")
