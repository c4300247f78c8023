"""What a case's results should be, and how far a contender's are from them."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from ..api import decode
from ..dispatch import select_backend
from ..reference import reference
from .contenders import Call
from .inputs import Inputs

_AUDITED_TOKENS = 32
_RECURRENT_TOLERANCE = 1e-4


def relative_error(got: Tensor, want: Tensor) -> float:
    """The L2 norm of the difference over that of `want`."""
    return _worst_error([got], [want])


class Check:
    """Holds a case's right answer.

    That comes from the float64 reference, except for timed prefills, where a Python loop over every token would take
    far longer than the timing. There it comes from the fp32 recurrent path, which does no chunking.
    """

    def __init__(self, x: Inputs) -> None:
        self._x = x
        if x.case.kind == "prefill":
            self._out, self._state = _recurrent_answer(x)
            return
        self._initial = x.state[x.rotation[0]] if x.rotation else x.state
        self._out, self._state = reference(*x.activations, gates=x.gates, state=self._initial, cu_seqlens=x.offsets())

    def errors(self, call: Call) -> tuple[float, float]:
        """Make one call, and return the relative errors of its output and its state, each in the worst sequence."""
        x, lengths = self._x, list(self._x.case.lengths)
        if x.rotation:
            slots = x.rotation[0]
            x.state[slots] = self._initial  # contenders share the pool
            out, state = call(slots)[0], x.state[slots]
        else:
            out, state = call()
        out_error = _worst_error(out.reshape(self._out.shape).split(lengths), self._out.split(lengths))
        return out_error, _worst_error(state.reshape(self._state.shape), self._state)


def _recurrent_answer(x: Inputs) -> tuple[Tensor, Tensor]:
    # Naming the back end keeps FLASHDELTA_BACKEND, which is meant for the contender, away from its judge.
    refusals = select_backend("decode", device=x.q.device, backend="torch").refusals
    backend = "triton" if x.q.is_cuda and "triton" not in refusals else "torch"
    out = torch.empty_like(x.v, dtype=torch.float32)
    _, state = decode(*x.activations, gates=x.gates, state=x.state, cu_seqlens=x.offsets(), out=out, backend=backend)

    # The judge is itself held to float64, on the first tokens of the first and last sequences.
    offsets = [0, *itertools.accumulate(x.case.lengths)]
    for row in {0, x.case.rows - 1}:
        prefix = slice(offsets[row], min(offsets[row] + _AUDITED_TOKENS, offsets[row + 1]))
        want, _ = reference(*(t[None, prefix] for t in x.activations), gates=x.gates, state=x.state[row, None])
        if not (error := relative_error(out[prefix], want[0])) <= _RECURRENT_TOLERANCE:
            raise ArithmeticError(f"the recurrent path that checks results is itself {error:.1e} from float64")
    return out, state


def _worst_error(got: Iterable[Tensor], want: Iterable[Tensor]) -> float:
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN
