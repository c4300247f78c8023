"""What a case's results should be, and how far a contender's are from them."""

import dataclasses
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from ...api import commit, decode
from ...reference import reference
from ...runtime.dispatch import select_backend
from ...spec.pool import StatePool
from .contenders import Call, Contender
from .inputs import Inputs
from .workloads import CONV_WIDTH

_AUDITED_TOKENS = 32
_RECURRENT_TOLERANCE = 1e-4


def relative_error(got: Tensor, want: Tensor) -> float:
    """The L2 norm of the difference over that of `want`."""
    return _worst_error([got], [want])


class PrefillAnswer:
    """Holds a prefill's right answer.

    An accuracy case's comes from the float64 reference. A timed case's comes from the fp32 recurrent path, which does
    no chunking: a Python loop over every token would take far longer than the timing.
    """

    def __init__(self, x: Inputs) -> None:
        self._lengths = list(x.workload.lengths)
        if x.workload.kind == "accuracy":
            self._out, self._state = reference(*x.activations, gates=x.gates, state=x.state, cu_seqlens=x.offsets())
        else:
            self._out, self._state = _recurrent_answer(x)

    def errors(self, contender: Contender, call: Call) -> tuple[float, float]:
        """Make the call, and return the relative errors of its output and its state, each in the worst sequence."""
        out, state = call()
        out_error = _worst_error(out.reshape(self._out.shape).split(self._lengths), self._out.split(self._lengths))
        return out_error, _worst_error(state.reshape(self._state.shape), self._state)


class StepAnswer:
    """Holds a step's right answer, from the float64 reference.

    Steps with other tokens come first wherever one step leaves more than a state for the next: one for a convolution's
    history or a journal's drafts, and for deferred writes enough to pass a flush.
    """

    def __init__(self, x: Inputs) -> None:
        workload, slots = x.workload, x.rotation[0]
        self._x, self._table = x, slots.view(workload.rows, -1)
        earlier = workload.period + 1 if workload.period > 1 else int(workload.conv or workload.journal > 0)
        self._earlier = [x.shuffled(1 + turn) for turn in range(earlier)]
        self._initial = x.state[self._table[:, -1]]
        self._history_slots = self._table[:, 0 if workload.snapshots else -1]
        self._history = None if x.history is None else x.history[self._history_slots]

        self._plain_out, final = self._reference(workload.width, with_norm=False)
        self._out = self._reference(workload.width, with_norm=True)[0] if workload.norm else self._plain_out
        drafts = range(1, workload.width) if workload.snapshots else ()
        self._states = [*(self._reference(count, with_norm=False)[1] for count in drafts), final]

    def errors(self, contender: Contender, call: Call) -> tuple[float, float]:
        """Make the steps, and return the relative errors of the last output and of its states, in the worst row."""
        x, slots, homes = self._x, self._x.rotation[0], self._table[:, -1]
        self._restore()
        for earlier in self._earlier:
            contender.prepare(earlier)(slots)
        out = call(slots)[0].reshape(self._out.shape)
        if x.journal is not None and contender.backend is not None:
            commit(x.journal, slots=homes, accepted=x.accepted(), backend=contender.backend)
        states = x.state[self._table[:, -len(self._states) :].T].flatten(0, 1)
        out_error = _worst_error(out, self._plain_out if contender.omits_norm else self._out)
        return out_error, _worst_error(states, itertools.chain(*self._states))

    def _restore(self) -> None:
        """Contenders share the pool, so each must find it without the answers of the one before."""
        x = self._x
        x.state[self._table] = self._initial[:, None]
        if x.history is not None and self._history is not None:
            x.history[self._history_slots] = self._history
        if x.journal is not None:
            x.journal.reset()

    def _reference(self, count: int, *, with_norm: bool) -> tuple[Tensor, Tensor]:
        """The outputs of the last step's first `count` tokens, and the states after them."""
        x, steps = self._x, [*self._earlier, self._x]
        length = len(self._earlier) * x.workload.width + count

        def joined(tensors: Iterable[Tensor]) -> Tensor:
            return torch.cat([t.unflatten(0, (x.workload.rows, -1)) for t in tensors], dim=1)[:, :length]

        inputs = map(joined, zip(*(step.activations for step in steps), strict=True))
        norm = dataclasses.replace(x.norm, gate=joined([x.norm.gate] * len(steps))) if x.norm and with_norm else None
        window = None if self._history is None else self._history[:, :, 1 - CONV_WIDTH :]
        pool = StatePool(self._initial, history=window)
        out, state = reference(*inputs, gates=x.gates, state=pool, conv=x.conv, norm=norm)
        return out[:, -count:], state


def _recurrent_answer(x: Inputs) -> tuple[Tensor, Tensor]:
    # Naming the back end keeps FLASHDELTA_BACKEND, which is meant for the contender, away from its judge.
    refusals = select_backend("decode", device=x.q.device, backend="torch").refusals
    backend = "triton" if x.q.is_cuda and "triton" not in refusals else "torch"
    out = torch.empty_like(x.v, dtype=torch.float32)
    _, state = decode(*x.activations, gates=x.gates, state=x.state, cu_seqlens=x.offsets(), out=out, backend=backend)

    # The judge is itself held to float64, on the first tokens of the first and last sequences.
    offsets = [0, *itertools.accumulate(x.workload.lengths)]
    for row in {0, x.workload.rows - 1}:
        prefix = slice(offsets[row], min(offsets[row] + _AUDITED_TOKENS, offsets[row + 1]))
        want, _ = reference(*(t[None, prefix] for t in x.activations), gates=x.gates, state=x.state[row, None])
        if not (error := relative_error(out[prefix], want[0])) <= _RECURRENT_TOLERANCE:
            raise ArithmeticError(f"the recurrent path that checks results is itself {error:.1e} from float64")
    return out, state


def _worst_error(got: Iterable[Tensor], want: Iterable[Tensor]) -> float:
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN
