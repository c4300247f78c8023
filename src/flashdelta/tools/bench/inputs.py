"""A workload's tensors, in the forms that the contenders take."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from ...spec.fusions import GatedNorm, ShortConv
from ...spec.gates import Gates
from ...spec.journal import Journal
from ...spec.pool import StatePool
from ..checking.cases import LOWER_BOUND, TOKEN_INPUTS, Case, make_case, offsets
from .workloads import CONV_WIDTH, DTYPES, Workload

# Steps rotate through this much state, so that no step finds its own in a cache.
_ROTATION_BYTES = {"cuda": 400_000_000, "cpu": 64_000_000}
_BIAS_SHIFT = {"normal": 0, "strong": 6, "nodecay": -12, "repeated": -12}
# Fitted to Qwen3.6-35B-A3B, whose heads' decay rates span four orders of magnitude.
_TRAINED_A_LOG_MEAN, _TRAINED_A_LOG_DEVIATION, _TRAINED_DT_BIAS = 0.4, 2.3, -3.1


@dataclass(frozen=True)
class Inputs:
    """Activations are `[tokens, heads, ...]` and states are `[rows, HV, V, K]`.

    Attributes:
        beta: Logits, except for GDN-2, whose `beta` and `w` are activated.
        state: The initial states, or a pool, whose slot 0 is spare because some engines reserve it.
        rotation: The int32 slots of successive steps: `[rows]` for decode, and a table `[rows, width]` for verify,
            which resumes from its last column. No two steps share a slot. A layer's prefill has one entry.
        history: The pool's convolution inputs, laid out as vLLM's are, and rolling for a chain of snapshots.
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
    rotation: list[Tensor]
    conv: ShortConv | None
    norm: GatedNorm | None
    history: Tensor | None
    journal: Journal | None = None

    @classmethod
    def draw(cls, workload: Workload, device: torch.device, *, rotate: bool = True) -> Self:
        """Without `rotate`, the pool has room for one step, which is enough for a check."""
        rotation = _rotation(workload, device, rotate) if workload.pooled else []
        activation: Literal["silu", "sigmoid"] = "sigmoid" if workload.layer and workload.rule != "gdn" else "silu"
        case = make_case(
            workload.rule,
            shape=(workload.tokens + workload.spare_tokens,),
            lengths=workload.lengths,
            heads=(workload.key_heads, workload.value_heads),
            dims=(workload.key_dim, workload.value_dim),
            dtype=DTYPES[workload.dtype],
            gates="initial_bounded" if workload.bounded else "initial",
            gate_dtype=DTYPES[workload.dtype],
            state_dtype=DTYPES[workload.state_dtype] if workload.is_step else torch.float32,
            state_scale=1 if workload.is_step else 0.1,
            layout=workload.layout,
            pool_slots=1 + sum(map(torch.numel, rotation)) if workload.pooled else workload.rows,
            conv=CONV_WIDTH * workload.conv,
            bias=False,
            entries=CONV_WIDTH - 2 + (workload.width if workload.rolling else 1),
            norm=activation if workload.norm else None,
            dense=True,
            device=str(device),
        )
        q, k, v, g, beta = (case[name] for name in TOKEN_INPUTS[:5])
        if (w := case.get("w")) is not None:
            beta, w = beta.sigmoid(), w.sigmoid()
        if workload.flavour == "strong":
            g *= 4
        if workload.flavour == "repeated":
            k = k[0] + 0.02 * k
            beta.fill_(4.0 if w is None else 0.98)  # the same strength, as a logit or activated
        parameters = _decay_parameters(case["gates"].A_log, case["gates"].dt_bias, workload.flavour)
        pool = case["state"]
        state = pool.tensor if workload.layout == "vk" else pool.tensor.mT
        norm = (
            GatedNorm(case["norm"].weight.float(), case["norm"].gate, activation=activation) if workload.norm else None
        )
        x = cls(workload, q, k, v, g, beta, w, *parameters, state, rotation, case.get("conv"), norm, pool.history)
        if not workload.journal:
            return x
        drafts = min(workload.width, workload.journal)
        return replace(x, journal=Journal(x.pool, rule=workload.rule, capacity=workload.journal, max_drafts=drafts))

    def shuffled(self, turn: int) -> Self:
        """Other tokens for the same layer and pool."""
        tensors = {name: getattr(self, name) for name in TOKEN_INPUTS}
        return replace(self, **{name: t.roll(turn, -1) for name, t in tensors.items() if t is not None})

    @property
    def activations(self) -> list[Tensor]:
        return [t for name in TOKEN_INPUTS if (t := getattr(self, name)) is not None]

    def case(self) -> Case:
        """The arguments that do not depend on where the states are."""
        found = {name: getattr(self, name) for name in (*TOKEN_INPUTS, "gates", "conv", "norm")}
        return {name: value for name, value in found.items() if value is not None} | {"cu_seqlens": self.offsets()}

    @property
    def pool(self) -> StatePool:
        return StatePool(self.state, history=self.history, rolling=self.workload.rolling, null_zero=self.workload.layer)

    def mixed_qkv(self) -> Tensor:
        return torch.cat([t.flatten(1) for t in (self.q, self.k, self.v)], dim=1)

    def accepted(self) -> Tensor:
        """Every draft of each row."""
        return self.q.new_full((self.workload.rows,), self.workload.width, dtype=torch.int32)

    def parents(self) -> Tensor | None:
        token = torch.arange(self.workload.width, dtype=torch.int32, device=self.q.device)
        return ((token - 1) // 2).repeat(self.workload.rows, 1) if self.workload.tree else None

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
        lengths = self.workload.lengths + (0,) * self.workload.spare_rows
        return torch.tensor(offsets(lengths), dtype=dtype, device=self.q.device)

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


def _decay_parameters(A_log: Tensor, dt_bias: Tensor, flavour: str) -> tuple[Tensor, Tensor]:
    if flavour != "trained":
        return A_log, dt_bias + _BIAS_SHIFT[flavour]
    # Even quantiles, in the order of the random draw, give even a few heads the whole spread.
    deviations = torch.special.ndtri((A_log.argsort() + 0.5) / len(A_log))
    return _TRAINED_A_LOG_MEAN + _TRAINED_A_LOG_DEVIATION * deviations, torch.full_like(dt_bias, _TRAINED_DT_BIAS)


def _rotation(workload: Workload, device: torch.device, rotate: bool) -> list[Tensor]:
    touched = workload.state_bytes * (workload.width if workload.snapshots else 1)
    steps = min(max(_ROTATION_BYTES[device.type] // touched, 4), 128) if rotate and workload.is_step else 1
    table = (workload.rows, workload.width) if workload.kind == "verify" else (workload.rows,)
    order = 1 + torch.randperm(steps * math.prod(table), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    # Each step gets its own allocation: views at differing alignments would compile differing kernels.
    return [slots.to(device, copy=True) for slots in order.view(steps, *table)]
