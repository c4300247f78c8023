"""Times calls, eagerly and in CUDA graphs, and measures what they allocate."""

import contextlib
import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

MIN_ROUNDS = 2
MIN_PAIRED_ROUNDS = 10
_MAX_ROUNDS = 25
_SPACER_ELEMENTS = 1024


class Timing(NamedTuple):
    """Microseconds per call. `host_us` is the part of an eager call before any sync; a CPU has only `eager_us`."""

    eager_us: float
    host_us: float | None = None
    graph_us: float | None = None

    @property
    def us(self) -> float:
        return self.graph_us or self.eager_us


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Sweep:
    """Calls that run back to back and are timed together. Building one warms them up and captures their graph.

    A kernel may start before the one ahead of it ends, which a model's steps cannot do to each other. In the graph of
    a `spaced` sweep, each call therefore follows a small PyTorch kernel, whose own time is taken off.
    """

    def __init__(self, calls: Sequence[Callable[[], object]], device: torch.device, *, spaced: bool = False) -> None:
        self._calls, self._device = calls, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._spacers: Sweep | None = None
        self._run()
        if device.type == "cuda":
            if spaced:
                spacer = torch.zeros(_SPACER_ELEMENTS, device=device).neg_
                self._spacers = Sweep([spacer] * len(calls), device)
                calls = [each for call in calls for each in (spacer, call)]
            self._graph = _capture(calls)
            self._graph.replay()
            synchronize(device)  # a kernel that faults must do so here, and not while others are being timed

    def sample(self) -> Timing:
        per_call_us = 1e6 / len(self._calls)
        synchronize(self._device)
        start = time.perf_counter()
        self._run()
        queued = time.perf_counter()
        synchronize(self._device)
        eager_us = (time.perf_counter() - start) * per_call_us
        if self._graph is None:
            return Timing(eager_us)
        graph_us = _replay_seconds(self._graph) * per_call_us - (self._spacers.sample().us if self._spacers else 0)
        return Timing(eager_us, (queued - start) * per_call_us, graph_us)

    def stages(self) -> dict[str, float]:
        """Microseconds per call in each kernel, in launch order; on a CPU, in each torch operation."""
        on_gpu = self._graph is not None
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        with profile(activities=activities, acc_events=True) as trace:
            self._run()
            synchronize(self._device)
        stages: dict[str, float] = defaultdict(float)
        for event in sorted(trace.events() or [], key=lambda event: event.time_range.start):
            if (event.device_type == DeviceType.CUDA) if on_gpu else (event.cpu_parent is None):
                stages[event.name] += event.time_range.elapsed_us() / len(self._calls)
        return dict(stages)

    def allocation(self) -> tuple[int, int] | None:
        """The most bytes that one call holds on a GPU, and the part of them that is not its result."""
        if self._graph is None:
            return None
        with _keeping_garbage():  # freeing an earlier case's tensors would look like scratch
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            _result = self._calls[0]()
            peak = torch.cuda.max_memory_allocated()
            return peak - before, peak - torch.cuda.memory_allocated()

    def _run(self) -> None:
        for call in self._calls:
            call()


def interleave(sweeps: Sequence[Sweep], seconds: float, min_rounds: int = MIN_ROUNDS) -> list[list[Timing]]:
    """Each sweep's samples over about `seconds` of rounds in the order A B B A, which cancels drift in the clocks."""
    deadline = time.perf_counter() + seconds
    samples: dict[Sweep, list[Timing]] = {sweep: [] for sweep in sweeps}
    for finished in range(_MAX_ROUNDS):
        if finished >= min_rounds and time.perf_counter() > deadline:
            break
        for sweep in (*sweeps, *reversed(sweeps)):
            samples[sweep].append(sweep.sample())
    return list(samples.values())


def median(samples: Sequence[Timing]) -> Timing:
    return Timing._make(None if None in times else statistics.median(times) for times in zip(*samples, strict=True))


def time_alone(call: Callable[[], object], device: torch.device) -> Timing:
    return median(interleave([Sweep([call], device)], seconds=0.1, min_rounds=1)[0])


def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written per microsecond, by an elementwise kernel over buffers far beyond any cache."""
    size = min(2**31, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else 2**27
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / time_alone(lambda: torch.neg(source, out=target), device).us


def wins_and_losses(samples: Sequence[Timing], others: Sequence[Timing]) -> tuple[int, int]:
    """The rounds of one `interleave` in which a sweep was faster than another, and those in which it was slower."""
    leads = [other.us - own.us for own, other in zip(samples, others, strict=True)]
    rounds = [forth + back for forth, back in zip(leads[::2], leads[1::2], strict=True)]
    return sum(lead > 0 for lead in rounds), sum(lead < 0 for lead in rounds)


@contextlib.contextmanager
def _keeping_garbage() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this keeps the allocator's cache, and restores the stream after any failure."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), _keeping_garbage():  # freeing an earlier graph would spoil this one
        graph.capture_begin()
        try:
            for call in calls:
                call()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # it would only hide the cause
                graph.capture_end()
            raise
        graph.capture_end()
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the card busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
