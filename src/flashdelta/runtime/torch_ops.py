"""Runs a call: directly in eager mode, and as an operation of `torch.ops.flashdelta` in a traced graph.

The operations only mutate. Their results are allocated in the graph, and validation and dispatch happen when they run,
so no shape is ever specialised and a compiled call fails as an eager one does.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..spec.journal import Journal, is_wrapped, journal_over
from ..spec.operands import PUBLIC_NAMES, WRITTEN, Operands
from ..spec.pool import Layout, StatePool
from ..spec.problem import Options, Phase, Rule, replace
from .arguments import gather_commit
from .controls import read_controls
from .execute import execute
from .validation.core import check_no_gradients, check_tensors

_TENSORS = len(Operands._fields)
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    bool | None: "bool?",
    int: "SymInt",
    float: "float",
}
_SCHEMA_TYPES |= {float | None: "float?"}
# A graph loses track of which arguments were one tensor, and may copy one that is passed twice. So each of these
# operands is left out where it is the pool's own, and a flag says so.
_ALIASES = {"source": "target", "snapshots": "target", "snapshot_history": "history"}
# A schema has at most 64 arguments, so those flags and the options that are bools go as the bits of one.
_SETTINGS = tuple(name for name in Options._fields[1:] if Options.__annotations__[name] is not bool)
_SWITCHES = tuple(name for name in Options._fields[1:] if name not in _SETTINGS)

_library = torch.library.Library("flashdelta", "DEF")


def run(x: Operands, options: Options, backend: str, check: bool) -> Operands:
    """Run a prefill, decode or verify, and return its operands with the results allocated."""
    if not is_compiling():
        return execute(x, options, read_controls(backend, check))
    if (x.marks is None and is_wrapped(x.target)) or (x.snapshots is not x.target and is_wrapped(x.snapshots)):
        from .untraced import run_untraced

        return run_untraced(x, options, backend, check)
    return _trace(x, options, backend, check)


def run_commit(
    journal: Journal, slots: Tensor, accepted: Tensor | None, tolerated: int, backend: str, check: bool
) -> None:
    if not is_compiling():
        execute(*gather_commit(journal, slots, accepted, tolerated), read_controls(backend, check))
        return
    pool = journal.pool
    tensors = pool.tensor, pool.history, pool.rounding_seed, *journal.tensors, slots, accepted
    torch.ops.flashdelta.commit.default(*tensors, pool.layout, pool.null_zero, journal.rule, tolerated, backend, check)


def _trace(x: Operands, options: Options, backend: str, check: bool) -> Operands:
    check_tensors(x)
    if torch.is_grad_enabled():
        check_no_gradients(x)
    if x.out is None:
        x = replace(x, out=torch.empty_like(x.v, memory_format=torch.contiguous_format))
    if x.target is None:
        x = replace(x, target=_new_states(x, options))
    is_alias = {name: getattr(x, name) is getattr(x, original) for name, original in _ALIASES.items()}
    tensors = replace(x, **{name: None for name in _ALIASES if is_alias[name]})
    flags = [*(getattr(options, name) for name in _SWITCHES), *is_alias.values()]
    switches = sum([1 << bit for bit, flag in enumerate(flags) if flag])
    settings = [getattr(options, name) for name in _SETTINGS]
    getattr(torch.ops.flashdelta, options.phase).default(*tensors, *settings, switches, backend, check)
    return x


def _new_states(x: Operands, options: Options) -> Tensor:
    """This takes inputs of any rank, and leaves it to the operation to name a wrong one."""
    rows = x.q.shape[:1] if x.cu_seqlens is None else (torch.sym_max(x.cu_seqlens.numel() - 1, 0),)
    heads, values, keys = x.v.shape[-2:-1], x.v.shape[-1:], x.q.shape[-1:]
    matrix = (*values, *keys) if options.layout == "vk" else (*keys, *values)
    return x.v.new_empty((*rows, *heads, *matrix), dtype=torch.float32)


def _operation(phase: Phase, *arguments: Any) -> None:
    """Undoes the flattening of `_trace`."""
    x, (*values, switches, backend, check) = Operands._make(arguments[:_TENSORS]), arguments[_TENSORS:]
    flags = [bool(switches >> bit & 1) for bit in range(len(_SWITCHES) + len(_ALIASES))]
    options = Options(phase, **dict(zip(_SETTINGS + _SWITCHES, values + flags, strict=False)))
    aliases = zip(_ALIASES.items(), flags[len(_SWITCHES) :], strict=True)
    x = replace(x, **{name: getattr(x, original) for (name, original), is_alias in aliases if is_alias})
    execute(x, options, read_controls(backend, check))


def _commit_operation(
    target: Tensor,
    history: Tensor | None,
    rounding_seed: Tensor | None,
    record_keys: Tensor,
    record_updates: Tensor,
    record_decays: Tensor,
    marks: Tensor,
    journal_inputs: Tensor | None,
    slots: Tensor,
    accepted: Tensor | None,
    layout: Layout,
    null_zero: bool,
    rule: Rule,
    tolerated: int,
    backend: str,
    check: bool,
) -> None:
    pool = StatePool(target, layout=layout, null_zero=null_zero, history=history, rounding_seed=rounding_seed)
    journal = journal_over(pool, rule, record_keys, record_updates, record_decays, marks, journal_inputs)
    execute(*gather_commit(journal, slots, accepted, tolerated), read_controls(backend, check))


def _functionalize(mode: Any, operation: Any, types: Any, arguments: Any, keywords: Any) -> Any:
    """Refuse the one kind of view that the compiler cannot follow back to its buffer.

    It would copy the whole buffer on every call, and Inductor's copy is wrong if the view starts past its first byte.
    """
    from torch._higher_order_ops.auto_functionalize import get_base  # eager calls do not depend on this

    for parameter, tensor in zip(operation._schema.arguments, arguments, strict=False):
        if parameter.name in WRITTEN and tensor is not None:
            base = get_base(tensor)
            if not torch._is_functional_tensor_base((tensor if base is None else base).elem):
                raise ValueError(
                    f"{PUBLIC_NAMES[parameter.name]} is a view that changes dtype or detaches "
                    "inside the compiled function: make the view, and any StatePool of it, outside"
                )
    return mode.__torch_dispatch__(operation, types, arguments, keywords)


@functools.cache
def _watch_views(name: str) -> None:
    """An operation's first trace calls this, so that importing depends on nothing private to torch."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    torch.library.register_torch_dispatch(f"flashdelta::{name}", FunctionalTensorMode, _functionalize, lib=_library)


def _define(name: str, parameters: dict[str, Any], body: Callable[..., None]) -> None:
    declared: list[str] = []
    for parameter, annotation in parameters.items():
        kind = _SCHEMA_TYPES.get(annotation, "str")
        if parameter in WRITTEN:
            kind = kind.replace("Tensor", f"Tensor(a{len(declared)}!)")
        declared.append(f"{kind} {parameter}")
    tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
    _library.define(f"{name}({', '.join(declared)}) -> ()", tags=tags)
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flashdelta::{name}", lambda *_: _watch_views(name), lib=_library)


def _define_all() -> None:
    controls = {"switches": int, "backend": str, "check": bool}
    settings = {name: Options.__annotations__[name] for name in _SETTINGS}
    phase: Phase
    for phase in ("prefill", "decode", "verify"):
        _define(phase, get_type_hints(Operands) | settings | controls, functools.partial(_operation, phase))
    parameters = inspect.signature(_commit_operation).parameters
    _define("commit", {name: parameter.annotation for name, parameter in parameters.items()}, _commit_operation)


_define_all()
