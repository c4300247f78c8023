"""Continuous batching with speculative decoding, on a small stack of randomly initialised layers.

Requests arrive, finish and hand their slots on. Every way of stepping must give the same greedy tokens. On a GPU, a
step is one CUDA graph.

    python examples/continuous_batching.py [--rule gdn|kda|gdn2] [--device cpu|cuda] [--requests N]
"""

import argparse
import itertools
import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import flashdelta as fd

VOCABULARY = 256
HIDDEN_SIZE = 256
LAYERS = 3
BATCH = 8
WIDTH = 4  # of a verify: a request's newest token, then its drafts
NULL = -1


class Method(NamedTuple):
    """A way of stepping."""

    name: str
    width: int = 1
    journal: int | None = None  # its capacity
    fusions: fd.Fusions | None = None

    @property
    def uses_snapshots(self) -> bool:
        return self.width > 1 and self.journal is None


METHODS = (
    Method("plain decode"),
    Method("deferred decode", journal=8),
    Method("replay verify", WIDTH, journal=WIDTH),
    Method("snapshot verify", WIDTH),
    Method("snapshot verify, conv unfused", WIDTH, fusions=fd.Fusions(conv=False)),
    Method("snapshot verify, norm unfused", WIDTH, fusions=fd.Fusions(norm=False)),
    Method("snapshot verify, snapshots unfused", WIDTH, fusions=fd.Fusions(snapshots=False)),
)


class Model(nn.Module):
    def __init__(self, rule: Any, head_size: int) -> None:
        super().__init__()
        heads = {"key_heads": 2, "value_heads": 4, "key_dim": head_size, "value_dim": head_size}
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN_SIZE)
        self.norm = nn.RMSNorm(HIDDEN_SIZE, elementwise_affine=False)
        self.layers = nn.ModuleList(fd.GatedDeltaLayer(HIDDEN_SIZE, rule=rule, **heads) for _ in range(LAYERS))
        self.head = nn.Linear(HIDDEN_SIZE, VOCABULARY, bias=False)

    def forward(self, phase: str, tokens: Tensor, caches: list[fd.StatePool | fd.Journal], **options: Any) -> Tensor:
        """The greedy choice after each token."""
        hidden = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden = hidden + getattr(layer, phase)(self.norm(hidden), cache, **options)
        return self.head(self.norm(hidden)).argmax(-1)

    def guesses(self) -> list[int]:
        """The drafter: what would follow each token if the layers were skipped. Context often proves it wrong."""
        return self.head(self.embedding.weight).argmax(-1).tolist()


@dataclass
class Request:
    arrival: int  # in steps
    prompt: list[int]
    length: int
    output: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    accepted: int = 1  # tokens kept from the last step; after a prefill, 1 points at the first slot


class Engine:
    """Serves up to `BATCH` requests at once. A step always has `BATCH` rows, and the spare ones are null."""

    def __init__(self, model: Model, method: Method) -> None:
        self.model, self.method, self.guesses = model, method, model.guesses()
        self.device = model.head.weight.device
        self.slots_per_request = method.width if method.uses_snapshots else 1
        self.free_slots = deque(range(BATCH * self.slots_per_request))
        self.caches = [layer.new_cache(len(self.free_slots), journal=method.journal) for layer in model.layers]
        self.drafted = self.kept = self.stepped_tokens = 0
        self.step_seconds = 0.0

        # A graph reads fixed addresses, so every step's inputs go through these tensors.
        self.tokens = self._tensor([[0] * method.width] * BATCH)
        self.slots = self._tensor([[NULL] * self.slots_per_request] * BATCH)
        self.accepted = self._tensor([1] * BATCH)
        self.run_step = captured(self._forward) if self.device.type == "cuda" else self._forward

    def serve(self, requests: list[Request]) -> None:
        waiting, running = deque(requests), []
        for step in itertools.count():
            arrivals = []
            while waiting and waiting[0].arrival <= step and self.free_slots:
                arrivals.append(request := waiting.popleft())
                request.slots = [self.free_slots.popleft() for _ in range(self.slots_per_request)]
            if arrivals:
                self._prefill(arrivals)
                running += arrivals
            if running:
                self._step(running)
            for request in running:
                if len(request.output) == request.length:
                    self.free_slots.extend(request.slots)
            running = [request for request in running if len(request.output) < request.length]
            if not waiting and not running:
                return

    def _prefill(self, requests: list[Request]) -> None:
        offsets = list(itertools.accumulate((len(request.prompt) for request in requests), initial=0))
        choices = self.model(
            "prefill",
            self._tensor([token for request in requests for token in request.prompt]),
            self.caches,
            cu_seqlens=self._tensor(offsets),
            slots=self._tensor([request.slots[0] for request in requests]),
            # Whatever a slot's last owner left in it, or in its journal, is ignored.
            has_state=torch.zeros(len(requests), dtype=torch.bool, device=self.device),
        ).tolist()
        for request, end in zip(requests, offsets[1:], strict=True):
            request.output.append(choices[end - 1])

    def _step(self, requests: list[Request]) -> None:
        start, count = time.perf_counter(), len(requests)
        rows = [self._draft(request.output[-1]) for request in requests]
        self.tokens[:count] = self._tensor(rows)
        self.slots[:count] = self._tensor([request.slots for request in requests])
        self.slots[count:] = NULL
        self.accepted[:count] = self._tensor([request.accepted for request in requests])

        for request, (_, *drafts), choices in zip(requests, rows, self.run_step()[:count].tolist(), strict=True):
            kept = 0
            while kept < len(drafts) and drafts[kept] == choices[kept]:
                kept += 1
            request.accepted = 1 + kept
            new = choices[: min(request.accepted, request.length - len(request.output))]
            request.output += new
            self.drafted += len(drafts)
            self.kept += kept
            self.stepped_tokens += len(new)
        self.step_seconds += time.perf_counter() - start

    def _forward(self) -> Tensor:
        method = self.method
        options = {"slots": self.slots if method.uses_snapshots else self.slots[:, 0], "fusions": method.fusions}
        if method.width == 1:
            return self.model("decode", self.tokens, self.caches, **options)
        return self.model("verify", self.tokens, self.caches, accepted=self.accepted, **options)

    def _draft(self, newest: int) -> list[int]:
        tokens = [newest]
        while len(tokens) < self.method.width:
            tokens.append(self.guesses[tokens[-1]])
        return tokens

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def captured(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`forward` as a CUDA graph. It first runs once to compile, which changes no state while every row is null."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        result = forward()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def make_requests(count: int) -> list[Request]:
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCABULARY), k=rng.randint(3, 48)) for _ in range(count)]
    return [Request(index // 2, prompt, rng.randint(8, 32)) for index, prompt in enumerate(prompts)]


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rule", choices=("gdn", "kda", "gdn2"), default="gdn")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--requests", type=int, default=24)
    settings = parser.parse_args(arguments)
    if settings.requests < 1:
        parser.error("--requests must be at least 1")
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")

    torch.manual_seed(0)
    model = Model(settings.rule, head_size=128 if settings.device == "cuda" else 32).to(settings.device)
    print(f"{'method':<36}{'us per token':>12}{'drafts kept':>14}")
    outputs = []
    for method in METHODS:
        engine, requests = Engine(model, method), make_requests(settings.requests)
        engine.serve(requests)
        drafts = f"{engine.kept}/{engine.drafted}" if engine.drafted else "-"
        print(f"{method.name:<36}{1e6 * engine.step_seconds / engine.stepped_tokens:>12.1f}{drafts:>14}")
        outputs.append([request.output for request in requests])
        assert outputs[-1] == outputs[0], f"{method.name} and {METHODS[0].name} gave different tokens"
    print(f"Every method gave the same {sum(map(len, outputs[0]))} tokens for {settings.requests} requests.")


if __name__ == "__main__":
    main()
