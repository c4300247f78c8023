"""Takes a call that FLA's dispatcher offers: says whether flashdelta serves it, and serves it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api import decode
from ...runtime.arguments import fix, gather
from ...runtime.controls import read_controls
from ...runtime.dispatch import select_backend
from ...runtime.plans import describe
from ...runtime.validation.core import check_no_gradients
from ...spec.faults import Fault
from ...spec.gates import Gates
from ...spec.pool import Layout, StatePool
from ...spec.problem import Phase, Rule
from . import calls
from .gates import make_gates, make_kda_gates

_Arguments = dict[str, Any]
_CHUNK_KEYWORDS = {"use_gate_in_kernel", "A_log", "dt_bias", "chunk_size"}  # they arrive in **kwargs
_LAUNCHER_KEYWORDS = {"inplace_final_state", "out"}  # what a `_fwd` function takes beyond its public one


class Route:
    """Reads the calls of one of FLA's functions, by that function's own signature."""

    def __init__(self, name: str, function: Callable[..., Any], phase: Phase, rule: Rule) -> None:
        self._phase, self._rule = phase, rule
        self._drop_in = getattr(calls, name.removesuffix("_fwd"))
        self._defaults = _parameters(function)
        # An option must be known to both sides: this release of FLA may lack one of ours, or have one more.
        ours = _parameters(self._drop_in).keys() - {"cp_context"}
        if phase == "prefill":
            self._served = (self._defaults.keys() & ours) | _CHUNK_KEYWORDS
        else:
            self._served = self._defaults.keys() & (ours | _LAUNCHER_KEYWORDS)

    def verify(self, *positional: Any, **keywords: Any) -> tuple[bool, str | None]:
        """Put the call through the checks of the one that would serve it."""
        given = self._bind(positional, keywords)
        for name in given.keys() - self._served:
            if name not in self._defaults or given[name] is not self._defaults[name]:
                return False, f"flashdelta does not serve {name}"
        try:
            settings = {"layout": _layout(given), "scale": given["scale"], "l2norm": given["use_qk_l2norm_in_kernel"]}
            fixed = fix(self._phase, _state(given), gates=self._gates(given), **settings)
            x, options = gather(fixed, _inputs(given), out=given.get("out"), cu_seqlens=given["cu_seqlens"])
            problem = describe(x, options, read_controls())
            if torch.is_grad_enabled():
                check_no_gradients(x)
        except (TypeError, ValueError, RuntimeError) as refusal:
            return False, str(refusal)
        if problem.rule != self._rule or problem.token_axes != 2:
            return False, f"the shapes are not those of {self._rule} over [B, T] tokens"
        reason = _why_slow(x.q.device, problem.value_dim) if x.q.device.type != "cpu" else None
        return reason is None, reason

    def serve(self, *positional: Any, **keywords: Any) -> tuple[Tensor | None, ...]:
        given = self._bind(positional, keywords)
        if self._phase == "prefill":
            return self._drop_in(**{name: value for name, value in given.items() if name in self._served})
        return self._decode(given)

    def _decode(self, given: _Arguments) -> tuple[Tensor, Tensor | None]:
        """The launcher under FLA's recurrent function, which can also fill `out` and update its states in place."""
        out, state = decode(
            *_inputs(given),
            gates=self._gates(given),
            state=_state(given),
            layout=_layout(given),
            cu_seqlens=given["cu_seqlens"],
            scale=given["scale"],
            l2norm=given["use_qk_l2norm_in_kernel"],
            out=given["out"],
            tolerate=Fault.POSITIVE_DECAY,
        )
        return out, state if given["output_final_state"] or given["inplace_final_state"] else None

    def _bind(self, positional: tuple[Any, ...], keywords: _Arguments) -> _Arguments:
        return self._defaults | dict(zip(self._defaults, positional, strict=False)) | keywords

    def _gates(self, given: _Arguments) -> Gates:
        raw_decay = given.get("use_gate_in_kernel", False)
        decay = raw_decay, given.get("A_log"), given.get("dt_bias"), given.get("lower_bound")
        strength = given.get("use_beta_sigmoid_in_kernel", False), given.get("allow_neg_eigval", False)
        return make_kda_gates(given["g"], *decay, *strength) if self._rule == "kda" else make_gates(*decay, *strength)


def _parameters(function: Callable[..., Any]) -> _Arguments:
    """The named parameters in order, with their defaults."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _inputs(given: _Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    return given["q"], given["k"], given["v"], given["g"], given["b" if "b" in given else "beta"], given.get("w")


def _layout(given: _Arguments) -> Layout:
    return "vk" if given["state_v_first"] else "kv"


def _state(given: _Arguments) -> StatePool | Tensor | None:
    states = given["initial_state"]
    return StatePool(states, layout=_layout(given)) if given.get("inplace_final_state") else states


@functools.cache
def _why_slow(device: torch.device, value_dim: int) -> str | None:
    """FLA's kernels beat the torch back end, which is all that a card without our Triton kernels would get."""
    return select_backend("decode", device=device, value_dim=value_dim, backend="torch").refusals.get("triton")
