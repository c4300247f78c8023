"""Checks which operands a call has and where they lie, in code that is written out for each pattern of call.

Loops over the operands would take twice as long, and a step's host time is little else. For q, a pool and out, it is:

    def place(x, matches, spans):
        q, k, ..., out, source, target, ... = x
        if not (k is None and target is source and matches(q, out, source)): return None
        at_q, at_out, at_source = q.data_ptr(), out.data_ptr(), source.data_ptr()
        if (at_q | at_out | at_source) & 15: return None
        span_q, span_out, span_source = spans
        if -span_q < at_q - at_out < span_out: check_apart(x, "q")
        if -span_source < at_source - at_out < span_out: check_apart(x, "source")
        return [at_q, 0, ..., at_out, at_source, at_source, ...]
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..spec.operands import OPERANDS, PUBLIC_NAMES, Operands
from ..support.extents import Extent, share_bytes

# Takes a call, a test of its distinct tensors, and their spans. Gives all its addresses, if it is like the example.
Placement = Callable[[Operands, Callable[..., bool], Sequence[int]], list[int] | None]


def distinct(x: Operands) -> list[int]:
    """Where each tensor first occurs. A pool is two operands, and callers may repeat others."""
    firsts: dict[int, int] = {}
    for index, tensor in enumerate(x):
        if tensor is not None:
            firsts.setdefault(id(tensor), index)
    return list(firsts.values())


def compile_placement(x: Operands) -> Placement:
    tensors: dict[str, Any] = {name: tensor for name, tensor in x._asdict().items() if tensor is not None}
    first_names = {id(x[index]): x._fields[index] for index in distinct(x)}
    names, known_as = list(first_names.values()), {name: first_names[id(tensors[name])] for name in tensors}

    def listed(template: str) -> str:
        return "".join(template.format(name) + ", " for name in names)

    repeats = [f"{name} is {known_as.get(name)}" for name in x._fields if name not in names]
    vectors = {known_as[name]: tensors[name].data_ptr() & 15 for name in tensors if OPERANDS[name].kind != "rows"}
    offsets = [f"at_{name} - {excess}" if excess else f"at_{name}" for name, excess in vectors.items()]
    lines = [
        "def place(x, matches, spans):",
        f"{', '.join(x._fields)} = x",
        f"if not ({' and '.join(repeats)} and matches({listed('{}')})): return None",
        f"{listed('at_{}')} = {listed('{}.data_ptr()')}",
        f"if ({' | '.join(offsets)}) & 15: return None",
        f"{listed('span_{}')} = spans",
    ]
    if x.out is not None and x.out.numel() and not x.out.is_meta:
        out = known_as["out"]
        for name in tensors:
            if name != "out" and tensors[name].numel():
                first = known_as[name]
                lines.append(f"if -span_{first} < at_{first} - at_{out} < span_{out}: check_apart(x, {name!r})")
    lines.append(f"return [{', '.join(f'at_{known_as[name]}' if name in tensors else '0' for name in x._fields)}]")
    scope: dict[str, Any] = {"check_apart": _check_apart}
    exec("\n    ".join(lines), scope)
    return scope["place"]


def _check_apart(x: Operands, name: str) -> None:
    """Kernels read inputs after other programs have written output, so `out` may share no byte with them."""
    other = getattr(x, name)
    if share_bytes(Extent.of(x.out), Extent.of(other), other.data_ptr() - x.out.data_ptr()):
        raise ValueError(f"out must not share memory with {PUBLIC_NAMES[name]}")
