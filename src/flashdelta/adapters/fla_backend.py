"""Registers flashdelta with the dispatcher of flash-linear-attention (FLA) 0.6, so that FLA's own functions run on it.

The dispatcher asks a verifier before each call. One that is refused goes to FLA's next back end, or to its own kernels.
"""

import functools
import importlib
import importlib.util
import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import decode
from ..call import Phase, Rule
from ..dispatch import select_backend
from ..gates import Gates
from ..gather import gather
from ..plans import describe
from ..pool import Layout, StatePool
from ..validation.core import check_no_gradients
from ..validation.overlap import overlap_check
from . import fla as drop_ins

__all__ = ["register"]

_VERSION = "0.6."
_PRIORITY = 2  # lower wins, and the optional GPU back ends that FLA ships have 3
_UNSERVED = ("cp_context", "return_intermediate_states", "ssm_state_indices", "num_accepted_tokens")
_CHUNK_KEYWORDS = ("use_gate_in_kernel", "A_log", "dt_bias", "chunk_size")  # they arrive in **kwargs

_Arguments = dict[str, Any]
_log = logging.getLogger(__name__)


class _Hook(NamedTuple):
    module: str
    registry: str | None  # None where the function has a registry of its own
    phase: Phase
    rule: Rule


_HOOKS = {
    "chunk_gated_delta_rule": _Hook("fla.ops.gated_delta_rule.chunk", "gated_delta_rule", "prefill", "gdn"),
    "chunk_kda": _Hook("fla.ops.kda.chunk", None, "prefill", "kda"),
    "fused_recurrent_kda_fwd": _Hook("fla.ops.kda.fused_recurrent", "kda", "decode", "kda"),
    "fused_recurrent_gdn2_fwd": _Hook("fla.ops.gdn2.fused_recurrent", "gdn2", "decode", "gdn2"),
}

_registered: list[str] = []


def register() -> list[str]:
    """Take over the delta-rule functions that FLA's dispatcher exposes, and return their names.

    Calls that need gradients, or that flashdelta does not serve, stay FLA's. So does every call while
    `FLA_FLASHDELTA=0`. Registering again changes nothing.
    """
    if _registered:
        return list(_registered)
    if importlib.util.find_spec("fla") is None:
        raise ModuleNotFoundError("FLA is not installed: pip install fla-core")
    version = getattr(importlib.import_module("fla"), "__version__", "unknown")
    if not version.startswith(_VERSION):
        warnings.warn(f"flashdelta leaves FLA {version} as it is: it knows {_VERSION}x only", stacklevel=2)
        return []
    functions = {name: getattr(importlib.import_module(hook.module), name) for name, hook in _HOOKS.items()}
    if not hasattr(functions["fused_recurrent_kda_fwd"], "__wrapped__"):
        warnings.warn("flashdelta leaves FLA as it is: FLA_DISABLE_BACKEND_DISPATCH is set", stacklevel=2)
        return []

    dispatcher = importlib.import_module("fla.backends")
    identity = {"backend_type": "flashdelta", "env_var": "FLA_FLASHDELTA", "priority": _PRIORITY}
    for name, hook in _HOOKS.items():
        route = _Route(hook, functions[name])
        serve = getattr(drop_ins, name) if hook.phase == "prefill" else route.decode
        methods = {name: staticmethod(serve), f"{name}_verifier": staticmethod(route.verify)}
        backend = type("FlashdeltaBackend", (dispatcher.BaseBackend,), identity | methods)
        dispatcher.register(hook.registry or functions[name])(backend)
    _registered[:] = _HOOKS
    _log.info("flashdelta took over %s in FLA %s", ", ".join(_HOOKS), version)
    return list(_registered)


class _Route:
    """Reads the calls of one of FLA's functions, by that function's own signature."""

    def __init__(self, hook: _Hook, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._hook = hook
        self._defaults = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
        self._known = {*self._defaults, *(_CHUNK_KEYWORDS if hook.phase == "prefill" else ())}

    def verify(self, *positional: Any, **keywords: Any) -> tuple[bool, str | None]:
        """Put the call through the checks of the one that would serve it."""
        if unknown := keywords.keys() - self._known:
            return False, f"flashdelta does not know the option {', '.join(sorted(unknown))}"
        given = self._bind(positional, keywords)
        for name in _UNSERVED:
            if given.get(name) is not None and given[name] is not False:
                return False, f"flashdelta does not serve {name}"
        try:
            tensors, indices = (*_inputs(given), given.get("out")), (given["cu_seqlens"], None, None, None)
            settings = _gates(given), _state(given), _layout(given), given["scale"], given["use_qk_l2norm_in_kernel"]
            x, options = gather(self._hook.phase, tensors, indices, *settings)
            problem = describe(x, options)
            if x.out is not None:
                overlap_check(x)(x)
            if torch.is_grad_enabled():
                check_no_gradients(x)
        except (TypeError, ValueError, RuntimeError) as refusal:
            return False, str(refusal)
        if problem.rule != self._hook.rule or problem.token_axes != 2:
            return False, f"the shapes are not those of {self._hook.rule} over [B, T] tokens"
        reason = _why_slow(x.q.device) if x.q.device.type != "cpu" else None
        return reason is None, reason

    def decode(self, *positional: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
        """The launcher under FLA's recurrent function, which can also fill `out` and update its states in place."""
        given = self._bind(positional, keywords)
        out, state = decode(
            *_inputs(given),
            gates=_gates(given),
            state=_state(given),
            layout=_layout(given),
            cu_seqlens=given["cu_seqlens"],
            scale=given["scale"],
            l2norm=given["use_qk_l2norm_in_kernel"],
            out=given["out"],
        )
        return out, state if given["output_final_state"] or given["inplace_final_state"] else None

    def _bind(self, positional: tuple[Any, ...], keywords: _Arguments) -> _Arguments:
        return self._defaults | dict(zip(self._defaults, positional, strict=False)) | keywords


def _inputs(given: _Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    return given["q"], given["k"], given["v"], given["g"], given["b" if "b" in given else "beta"], given.get("w")


def _gates(given: _Arguments) -> Gates:
    decay = given.get("use_gate_in_kernel", False), given.get("A_log"), given.get("dt_bias"), given.get("lower_bound")
    strength = given.get("use_beta_sigmoid_in_kernel", False), given.get("allow_neg_eigval", False)
    return drop_ins.make_gates(*decay, *strength)


def _layout(given: _Arguments) -> Layout:
    return "vk" if given["state_v_first"] else "kv"


def _state(given: _Arguments) -> StatePool | Tensor | None:
    states = given["initial_state"]
    return StatePool(states, layout=_layout(given)) if given.get("inplace_final_state") else states


@functools.cache
def _why_slow(device: torch.device) -> str | None:
    """FLA's kernels beat the torch back end, which is all that a card without our Triton kernels would get."""
    return select_backend("decode", device=device, backend="torch").refusals.get("triton")
