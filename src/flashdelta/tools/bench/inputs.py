"""Random inputs for a case: raw projections, with gate parameters as the models initialise them."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.journal import Journal
from ...spec.pool import StatePool
from .workloads import CONV_WIDTH, DTYPES, LOWER_BOUND, Workload

# Steps rotate through this much state, so that no step finds its own in a cache.
_ROTATION_BYTES = {"cuda": 400_000_000, "cpu": 64_000_000}
_ACTIVATIONS = ("q", "k", "v", "g", "beta", "w")
_BIAS_SHIFT = {"normal": 0, "strong": 6, "nodecay": -12, "repeated": -12}


@dataclass(frozen=True)
class Inputs:
    """A case's tensors. Activations are `[tokens, heads, ...]` and states are `[rows, HV, V, K]`.

    Attributes:
        beta: Logits, except for GDN-2, whose `beta` and `w` are activated.
        state: The initial states, or a step's pool, whose slot 0 is spare because some engines reserve it.
        rotation: The int32 slots of successive steps: `[rows]` for decode, and a table `[rows, width]` for verify,
            which resumes from its last column. No two steps share a slot.
        history: The pool's convolution inputs, laid out as vLLM's are, and rolling where there are snapshots.
    """

    workload: Workload
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    w: Tensor | None
    A_log: Tensor
    dt_bias: Tensor
    state: Tensor
    rotation: list[Tensor] = field(default_factory=list)
    conv: ShortConv | None = None
    norm: GatedNorm | None = None
    history: Tensor | None = None
    journal: Journal | None = None

    @classmethod
    def draw(cls, workload: Workload, device: torch.device, *, rotate: bool = True) -> Self:
        """Without `rotate`, the pool has room for one step, which is enough for a check."""
        generator = torch.Generator(device).manual_seed(0)
        heads, key_dim, value_dim = workload.value_heads, workload.key_dim, workload.value_dim

        def normal(*shape: int, dtype: str = workload.dtype) -> Tensor:
            return torch.randn(shape, dtype=DTYPES[dtype], device=device, generator=generator)

        def uniform(low: float, high: float, *shape: int) -> Tensor:
            return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

        q, k = (normal(workload.tokens, workload.key_heads, key_dim) for _ in "qk")
        v = normal(workload.tokens, heads, value_dim)
        decays = (heads,) if workload.rule == "gdn" else (heads, key_dim)
        g = normal(workload.tokens, *decays)
        if workload.rule == "gdn2":
            beta, w = normal(*g.shape).sigmoid(), normal(*v.shape).sigmoid()
        else:
            beta, w = normal(workload.tokens, heads), None
        A_log = uniform(1, 2 if workload.bounded else 16, heads).log()
        time_step = uniform(math.log(1e-3), math.log(1e-1), *decays).exp()
        dt_bias = time_step.expm1().log() + _BIAS_SHIFT[workload.flavour]
        if workload.flavour == "strong":
            g *= 4
        if workload.flavour == "repeated":
            k = k[0] + 0.02 * k
            beta.fill_(0.98 if workload.rule == "gdn2" else 4.0)  # the same strength, activated or as a logit

        if not workload.is_step:
            state = 0.1 * normal(workload.rows, heads, value_dim, key_dim, dtype="float32")
            return cls(workload, q, k, v, g, beta, w, A_log, dt_bias, state)

        steps = _rotation_length(workload, device) if rotate else 1
        order = 1 + torch.randperm(steps * workload.tokens, dtype=torch.int32, device=device, generator=generator)
        table = (workload.rows, workload.width) if workload.kind == "verify" else (workload.rows,)
        # Each step gets its own allocation: views at differing alignments would compile differing kernels.
        rotation = [slots.clone() for slots in order.view(steps, *table)]
        state = normal(1 + len(order), heads, value_dim, key_dim, dtype=workload.state_dtype)
        x = cls(workload, q, k, v, g, beta, w, A_log, dt_bias, state, rotation)
        if workload.conv:
            channels = 2 * q[0].numel() + v[0].numel()
            entries = CONV_WIDTH - 2 + (workload.width if workload.snapshots else 1)
            conv = ShortConv(0.3 * normal(channels, CONV_WIDTH))
            x = replace(x, conv=conv, history=normal(len(state), entries, channels).mT)
        if workload.norm:
            x = replace(x, norm=GatedNorm(uniform(0.5, 1.5, value_dim), normal(*v.shape)))
        return (
            replace(x, journal=Journal(x.pool, rule=workload.rule, capacity=workload.journal))
            if workload.journal
            else x
        )

    def shuffled(self, turn: int) -> Self:
        """Other tokens for the same layer and pool."""
        tensors = {name: getattr(self, name) for name in _ACTIVATIONS}
        return replace(self, **{name: t.roll(turn, -1) for name, t in tensors.items() if t is not None})

    @property
    def activations(self) -> list[Tensor]:
        return [t for name in _ACTIVATIONS if (t := getattr(self, name)) is not None]

    @property
    def pool(self) -> StatePool:
        return StatePool(self.state, history=self.history, rolling=self.workload.conv and self.workload.snapshots)

    def mixed_qkv(self) -> Tensor:
        return torch.cat([t.flatten(1) for t in (self.q, self.k, self.v)], dim=1)

    def accepted(self) -> Tensor:
        """Every draft of each row."""
        return self.q.new_full((self.workload.rows,), self.workload.width, dtype=torch.int32)

    @property
    def batched(self) -> list[Tensor]:
        """The activations as `[1, T, ...]` if the case is packed, and otherwise as `[B, T, ...]`."""
        return [t.unflatten(0, (1 if self.workload.packed else self.workload.rows, -1)) for t in self.activations]

    @property
    def gates(self) -> Gates:
        return Gates(
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            lower_bound=LOWER_BOUND if self.workload.bounded else None,
            raw_beta=self.w is None,
            allow_neg_eigval=self.workload.neg_eigval,
        )

    def offsets(self, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.workload.lengths)], dtype=dtype, device=self.q.device)

    def log_decay(self) -> Tensor:
        """The activated `g` in fp32, for rivals that cannot activate it themselves."""
        rate = self.A_log.exp() if self.workload.rule == "gdn" else self.A_log.exp()[:, None]
        biased = self.g.float() + self.dt_bias
        if self.workload.bounded:
            return LOWER_BOUND * (rate * biased).sigmoid()
        return -rate * torch.nn.functional.softplus(biased)

    def strength(self) -> Tensor:
        """The activated `beta` of GDN or KDA in fp32, for the same rivals."""
        return self.beta.float().sigmoid() * (2 if self.workload.neg_eigval else 1)


def _rotation_length(workload: Workload, device: torch.device) -> int:
    touched = workload.state_bytes * (workload.width if workload.snapshots else 1)
    return min(max(_ROTATION_BYTES[device.type] // touched, 4), 128)
