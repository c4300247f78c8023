"""Runs a case on one back end, and compares everything that it may have touched with the oracle."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import api
from ...api import Result
from ...backends.cuda import CudaBackend
from ...backends.device import Device
from ...runtime.dispatch import BACKENDS
from ...spec.faults import Fault, FaultError, raise_faults
from ...spec.journal import Journal
from ...spec.problem import Phase
from .cases import Case, ModelledJournal, pool_of
from .compare import (
    DECODE_TOLERANCE,
    FP32_TOLERANCE,
    HALF_TOLERANCE,
    Error,
    assert_close,
    require,
    same_bits,
    same_storage,
    same_values,
)
from .faults import faults_of
from .mirror import Mirror
from .oracle import Expectation, buffers

_T = TypeVar("_T")


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def interpreted(self) -> bool:
        return self.name != "torch" and self.device == "cpu"

    @property
    def is_cuda(self) -> bool:
        return isinstance(BACKENDS.get(self.name), CudaBackend)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One call on one back end. `errors` collects what its checks measure."""

    backend: Backend
    phase: Phase
    errors: list[Error] = dataclasses.field(default_factory=list)

    def switch(self, phase: Phase) -> Self:
        return dataclasses.replace(self, phase=phase)

    def tolerance(self, case: Case, *, half: float = HALF_TOLERANCE) -> float:
        if self.phase != "prefill":
            return DECODE_TOLERANCE
        return FP32_TOLERANCE if case["q"].dtype == torch.float32 or self.backend.name == "torch" else half

    def invoke(self, function: Callable[..., Any], arguments: Case) -> Any:
        return function(**arguments, backend=self.backend.name)

    def call(self, case: Case, **options: Any) -> Result:
        result = self.invoke(getattr(api, self.phase), case | options)
        if self.phase != "verify":
            return result
        return Result(result, None if isinstance(case["state"], Journal) else case["state"].tensor)

    def run(self, case: Case, **options: Any) -> Result:
        """`call`, with NaN in every output and scratch buffer that it allocates."""
        with _PoisonedAllocations():
            return self.call(case, **options)

    def check(self, case: Case, *, tolerance: float | None = None, **options: Any) -> Result:
        """`run`, then compare with the reference, and see that no byte changed that should not have.

        A case with bad values must report one of them, and give the results of its other rows.
        """
        tolerance = tolerance or self.tolerance(case)
        read_only, out, pool = _read_only(case), options.get("out"), pool_of(case["state"])
        read_only_before, out_before = {name: t.clone() for name, t in read_only.items()}, copy.deepcopy(out)
        faults, expected = faults_of(self.phase, case), Expectation(self.phase, case)

        with self._writing_only(expected, case, tolerance):
            result = self._reporting(faults, case, functools.partial(self.run, case, **options))
            self.errors.append(assert_close(result.out.flatten(0, -3), expected.out.flatten(0, -3), tolerance, "out"))

        for name, tensor in read_only.items():
            require(same_bits(tensor, read_only_before[name]), f"{name} was modified")
        if out is None or out_before is None:
            require(result.out.dtype == case["v"].dtype, "out does not have the dtype of v")
        else:
            require(result.out is out, "out is not the tensor that was given")
            require(same_storage(out_before.copy_(out), out), "bytes around out were modified")
        require(result.out.shape == expected.out.shape, "out does not have the shape of v")
        require(not result.out[(expected.out == 0).flatten(-2).all(-1)].any(), "null tokens must output zeros")
        if pool is None:
            require(result.state.dtype == torch.float32, "new states are not fp32")
            self.errors.append(assert_close(result.state, expected.states, tolerance, "state"))
        else:
            own = None if isinstance(case["state"], Journal) else pool.tensor
            require(result.state is own, "the state is not the pool's own tensor, or None over a journal")
        return result

    def check_commit(self, journal: ModelledJournal, *, tolerance: float = DECODE_TOLERANCE, **lists: Any) -> None:
        """`commit`, checked likewise. `slots` and `accepted` are lists."""
        arguments = {name: journal.marks.new_tensor(values, dtype=torch.int32) for name, values in lists.items()}
        case = {"state": journal, **arguments}
        faults = faults_of("commit", case)
        with self._writing_only(Expectation("commit", case), case, tolerance), _PoisonedAllocations():
            self._reporting(
                faults, case, lambda **more: self.invoke(api.commit, {"journal": journal} | arguments | more)
            )

    @property
    def refuses_at_once(self) -> bool:
        """Whether a bad value raises in its own call."""
        return self.backend.name == "torch" and Device.of(self.backend.device).arch == "cpu"

    def wait(self) -> None:
        if self.backend.device != "cpu":
            torch.cuda.synchronize(self.backend.device)

    def reported(self) -> FaultError | None:
        """Take what the calls so far have reported."""
        self.wait()
        try:
            raise_faults()
        except FaultError as error:
            return error
        return None

    def _reporting(self, faults: set[tuple[Fault, int]], case: Case, call: Callable[..., _T]) -> _T:
        """A CPU must refuse bad values and change nothing, so there the call is made again with them tolerated."""
        before = copy.deepcopy(buffers(case)) if faults else {}
        try:
            result = call()
        except ValueError:
            if not faults or self.backend.device != "cpu":
                raise
            for name, tensor in buffers(case).items():
                require(same_storage(before[name], tensor), f"a call that was refused changed {name}")
            result, faults = call(tolerate=~Fault.NONE), set()
        require(not (faults and self.refuses_at_once), f"a CPU did not refuse any of {faults}")
        error = self.reported()
        require((error.fault, error.row) in faults if error else not faults, f"reported {error!r}, expected {faults}")
        return result

    @contextlib.contextmanager
    def _writing_only(self, expected: Expectation, case: Case, tolerance: float) -> Iterator[None]:
        """The body must make the expected writes, and keep every other byte of the buffers and around them."""
        actual = buffers(case)
        before = copy.deepcopy(actual)
        yield
        for name, tensor in actual.items():
            writes = expected.writes[name]
            if name in ("pool", "snapshots", "checkpoints"):
                writes = {at: state for at, state in writes.items() if not same_values(before[name][at], state)}
                if writes:
                    states, wanted = torch.stack([tensor[at] for at in writes]), torch.stack(list(writes.values()))
                    self.errors.append(assert_close(states, wanted, tolerance, f"{name}{list(writes)[:20]}"))
            elif name.endswith("history"):
                for at, window in writes.items():
                    before[name][at][:, : window.size(1)] = window
                    require(same_values(before[name][at], tensor[at]), f"{name}[{at}] is wrong")
            elif name == "journal.marks":
                for at, marks in writes.items():
                    require((tensor[at, :, : len(marks)] == marks).all(), f"{name}[{at}] is wrong")
            for at in writes:
                before[name][at] = tensor[at]
        for name, tensor in actual.items():
            require(same_storage(before[name], tensor), f"an idle part of {name}, or its padding, was modified")
        for cursor, offset, is_first, earlier, later in expected.recorded:
            replayed = cursor.applied(earlier, expected.layout, offset, is_first=is_first)
            rounding = torch.finfo(cursor.records.keys.dtype).eps  # half each, for a key and an update
            self.errors.append(assert_close(replayed, later, tolerance + rounding, f"record {cursor.place(offset)}"))
        if isinstance(case["state"], ModelledJournal):
            case["state"].poison_spare_records()


class HostedKernel(Kernel):
    """Its cases live on the CPU, and only the call runs on the back end's device, over copies of them.

    So a seed gives the same inputs everywhere, the reference does not rely on the card that it judges, and many
    processes can share that card.
    """

    def invoke(self, function: Callable[..., Any], arguments: Case) -> Any:
        mirror = Mirror(self.backend.device)
        return mirror.download(super().invoke(function, mirror.upload(arguments)))


def replay_slack(case: Case) -> float:
    """A journal replays records made from an unrounded state on the rounded one, which the oracle starts from."""
    state = case["state"]
    return torch.finfo(state.pool.tensor.dtype).eps / 2 if isinstance(state, ModelledJournal) else 0.0


def _read_only(case: Case) -> dict[str, Tensor]:
    tensors = {name: value for name, value in case.items() if isinstance(value, Tensor) and name != "workspace"}
    if "norm" in case:
        tensors["norm.gate"] = case["norm"].gate
    return {name: tensor.detach() for name, tensor in tensors.items()}


class _PoisonedAllocations(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.empty, torch.empty_like, Tensor.new_empty):
            if result.is_floating_point():
                result.fill_(math.nan)
            elif result.dtype == torch.uint8:
                result.fill_(0xFF)  # NaN as any float, and -1 as any integer
        return result
