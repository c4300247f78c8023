"""Gets ready to serve: compiles ahead of time, and says how much memory calls will need.

Both functions learn from the caller's own calls. A description of a model would have to repeat every dtype and
optional argument, and a warm-up that gets one wrong compiles the wrong kernel without a word.
"""

from collections.abc import Callable
from typing import Any

from ..spec.operands import Operands
from ..spec.problem import Problem, Sizer, replace
from .controls import Controls
from .plans import Observer, choose, rehearsing


def warmup(calls: Callable[[], object]) -> None:
    """Compile every kernel that the calls made by `calls()` can need, at any length, batch size and pool size.

    One call of each kind is enough, of any size: the same geometry, dtypes and arguments as in service. They may come
    through a layer, a drop-in or a whole model. Here they are checked but not run, so they return zeros and change no
    state.
    """

    def prepare(x: Operands, problem: Problem, controls: Controls, build: Callable[[], Sizer]) -> None:
        runner_for, (backend, device) = build(), choose(x, problem, controls)
        for resized in backend.sizes_to_warm(problem, device):
            runner_for(replace(x, workspace=None), resized)

    _rehearse(calls, prepare)


def workspace_size(calls: Callable[[], object], *, max_tokens: int, max_rows: int) -> int:
    """The bytes of a `workspace` that serves the calls made by `calls()`, at any size up to these limits.

    `calls` is as in `warmup`, but give it at least two rows of two tokens, and the widest drafts: smaller examples hide
    which views must be copied. Nothing is compiled.

    Args:
        max_tokens: The most tokens in one call, padding included.
        max_rows: The most sequences in one call, null ones included.
    """
    for name, limit in (("max_tokens", max_tokens), ("max_rows", max_rows)):
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"{name} must be a positive integer, got {limit!r}")
    sizes = [0]

    def measure(x: Operands, problem: Problem, controls: Controls, _: object) -> None:
        backend, device = choose(x, problem, controls)
        sizes.append(backend.workspace_size(x, problem, device, max_tokens=max_tokens, max_rows=max_rows))

    _rehearse(calls, measure)
    return max(sizes)


def _rehearse(calls: Callable[[], object], observe: Observer) -> None:
    if not callable(calls):
        raise TypeError(f"calls must be a function that takes no arguments, got {type(calls).__name__}")
    seen = []

    def note(*call: Any) -> None:
        seen.append(True)
        observe(*call)

    with rehearsing(note):
        calls()
    if not seen:
        raise ValueError("calls made no call of flashdelta on this thread")
