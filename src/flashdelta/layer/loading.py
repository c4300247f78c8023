"""Reads a layer of transformers or FLA into the settings and the state dict of a `GatedDeltaLayer`.

It knows classes by name, so it imports neither library.
"""

import operator
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..spec.fusions import ACTIVATIONS
from ..spec.pool import FLOAT_DTYPES
from ..spec.problem import Rule

# The oldest and newest whose layers were read. Another may have an option that nothing here asks about.
_RELEASES = {"transformers": ("5.17", "5.27"), "fla": ("0.6", "0.6")}


class Loaded(NamedTuple):
    settings: dict[str, Any]  # the constructor's arguments
    weights: dict[str, Tensor]  # copies


class _Shape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim


class _Source:
    """A layer whose parts are checked as they are read. It notes them, so that none can be left out unseen."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._read = layer, {""}
        self._check_unhooked(layer, "it")

    def refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot load this {type(self._layer).__name__}: {cause}")

    def get(self, path: str) -> Any:
        try:
            return operator.attrgetter(path)(self._layer)
        except AttributeError:
            raise self.refusal(f"it has no {path}") from None

    def part(self, path: str, package: str, class_ending: str) -> Any:
        """A submodule of the class that its library gave it. Another, even a subclass, may compute anything."""
        kind = type(part := self.get(path))
        if not f"{kind.__module__}.".startswith(f"{package}.") or not kind.__name__.endswith(class_ending):
            raise self.refusal(f"{path} is wrapped, quantised or replaced: it is a {_name(kind)}")
        self._check_unhooked(part, path)
        self._read.add(path)
        return part

    def tensor(self, path: str, *shape: int) -> Tensor:
        tensor = self.get(path)
        if type(tensor) not in (Tensor, nn.Parameter):
            raise self.refusal(f"{path} is a {_name(type(tensor))}, and not an ordinary tensor")
        if tensor.is_meta:
            raise self.refusal(f"{path} is on the meta device: it is offloaded, or was never loaded")
        if tensor.dtype not in FLOAT_DTYPES:
            raise self.refusal(f"{path} is {tensor.dtype}, and not bfloat16, float16 or float32")
        if shape and tensor.shape != shape:
            raise self.refusal(f"{path} has shape {list(tensor.shape)}, and its sizes call for {list(shape)}")
        self._read.add(path)
        return tensor.detach()

    def bias(self, path: str, size: int) -> Tensor | None:
        return None if self.get(path).bias is None else self.tensor(f"{path}.bias", size)

    def linear(self, path: str, outputs: int, inputs: int | None = None) -> Tensor:
        """Its weight. The inputs are by default the hidden states."""
        self.part(path, "torch.nn.modules.linear", "Linear")
        return self.tensor(f"{path}.weight", outputs, inputs or self.get("hidden_size"))

    def check_all_was_read(self) -> None:
        layer = self._layer
        listings = layer.named_parameters, layer.named_buffers, layer.named_modules
        parts = [part for listing in listings for part in listing(remove_duplicate=False)]
        if ignored := [name for name, _ in parts if name not in self._read]:
            raise self.refusal(f"GatedDeltaLayer has no place for its {', '.join(ignored)}")
        if len(devices := {str(part.device) for _, part in parts if isinstance(part, Tensor)}) > 1:
            raise self.refusal(f"its weights are on several devices: {', '.join(sorted(devices))}")
        if len(dtypes := {str(part.weight.dtype) for _, part in parts if isinstance(part, nn.Linear)}) > 1:
            raise self.refusal(f"its projections have several dtypes: {', '.join(sorted(dtypes))}")

    def _check_unhooked(self, module: nn.Module, name: str) -> None:
        if module._forward_hooks or module._forward_pre_hooks:
            raise self.refusal(f"{name} has a forward hook, which would be lost")
        own = vars(module)
        # With a `device_map`, accelerate wraps every forward in one that only moves tensors.
        is_only_moved = type(own.get("_hf_hook")).__name__ == "AlignDevicesHook"
        forward = own.get("_old_forward" if is_only_moved else "forward")
        if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
            raise self.refusal(f"{name} has a replaced forward, which would be lost")


class _Draft:
    """The settings and weights so far. Each method reads one stage of the layer."""

    def __init__(self, source: _Source, rule: Rule, shape: _Shape) -> None:
        self.source, self.shape = source, shape
        self.settings: dict[str, Any] = {"hidden_size": source.get("hidden_size"), "rule": rule, **shape._asdict()}
        self.weights: dict[str, Tensor] = {}

    def inputs(self, *blocks: Tensor) -> None:
        """In the layer's order: q, k, v, the output gate, the decay, beta and any write gate."""
        self.weights["in_proj.weight"] = torch.cat(blocks)

    def qkv(self) -> list[Tensor]:
        sizes = {"q_proj": self.shape.keys, "k_proj": self.shape.keys, "v_proj": self.shape.values}
        return [self.source.linear(path, size) for path, size in sizes.items()]

    def bottleneck(self, ours: str, narrow: str, widen: str, outputs: int) -> Tensor:
        """Keep the second projection, and return the first, which belongs in `in_proj`."""
        rank = self.shape.value_dim
        self.weights[f"{ours}.weight"] = self.source.linear(widen, outputs, rank)
        if ours == "gate_proj" and (bias := self.source.bias(widen, outputs)) is not None:
            self.settings["gate_bias"], self.weights["gate_proj.bias"] = True, bias
        return self.source.linear(narrow, rank)

    def decay(self, prefix: str = "") -> None:
        for name in ("A_log", "dt_bias"):
            self.weights[name] = self.source.tensor(prefix + name).flatten().float()

    def convolution(self, channels: dict[str, int], width: int, activations: list[Any]) -> None:
        if others := [name for name in activations if ACTIVATIONS.get(name) != "silu"]:
            raise self.source.refusal(f"its convolution's activation is {others[0]!r}, and not SiLU")
        taps = [self.source.tensor(f"{path}.weight", size, 1, width)[:, 0] for path, size in channels.items()]
        biases = [self.source.bias(path, size) for path, size in channels.items()]
        self.settings["conv_width"], self.weights["conv_weight"] = width, torch.cat(taps)
        if any(bias is not None for bias in biases):
            filled = [t.new_zeros(len(t)) if bias is None else bias for t, bias in zip(taps, biases, strict=True)]
            self.settings["conv_bias"], self.weights["conv_bias"] = True, torch.cat(filled)

    def output(self, norm: str, eps: str, projection: str) -> None:
        source = self.source
        if (activation := source.get(f"{norm}.activation")) not in ACTIVATIONS:
            raise source.refusal(f"its output gate's activation is {activation!r}, and not SiLU or a sigmoid")
        self.settings |= {"gate_activation": ACTIVATIONS[activation], "norm_eps": source.get(f"{norm}.{eps}")}
        self.weights["norm_weight"] = source.tensor(f"{norm}.weight", self.shape.value_dim)
        self.weights["out_proj.weight"] = source.linear(projection, source.get("hidden_size"), self.shape.values)


def _transformers(source: _Source, rule: Rule, norm: str = "o_norm", out_proj: str = "o_proj") -> _Draft:
    """What every family shares: its sizes, its convolution and its output."""
    gdn, kda = "num_k_heads num_v_heads head_k_dim head_v_dim", "num_heads num_heads head_dim head_dim"
    shape = _Shape(*map(source.get, (gdn if rule == "gdn" else kda).split()))
    draft = _Draft(source, rule, shape)
    source.part("conv1d", "torch.nn.modules.conv", "Conv1d")
    channels = {"conv1d": 2 * shape.keys + shape.values}
    draft.convolution(channels, source.get("conv_kernel_size"), [source.get("activation")])
    source.part(norm, "transformers.models", "RMSNormGated")
    draft.output(norm, "variance_epsilon", out_proj)
    if rule == "kda":
        source.part("forget_gate", "transformers.models", "ForgetGate")
    draft.decay("forget_gate." if rule == "kda" else "")
    return draft


def _qwen3_5(source: _Source) -> _Draft:
    draft = _transformers(source, "gdn", "norm", "out_proj")
    keys, values, heads = draft.shape.keys, draft.shape.values, draft.shape.value_heads
    sizes = {"qkv": 2 * keys + values, "z": values, "a": heads, "b": heads}
    draft.inputs(*(source.linear(f"in_proj_{name}", size) for name, size in sizes.items()))
    return draft


def _qwen3_next(source: _Source) -> _Draft:
    draft = _transformers(source, "gdn", "norm", "out_proj")
    shape = draft.shape

    def gathered(path: str, *sizes: int) -> list[Tensor]:
        """The rows come key head by key head, each with its share of every block."""
        by_head = source.linear(path, sum(sizes)).unflatten(0, (shape.key_heads, -1))
        return [block.flatten(0, 1) for block in by_head.split([size // shape.key_heads for size in sizes], dim=1)]

    beta, decay = gathered("in_proj_ba", shape.value_heads, shape.value_heads)
    draft.inputs(*gathered("in_proj_qkvz", shape.keys, shape.keys, shape.values, shape.values), decay, beta)
    return draft


def _olmo(source: _Source) -> _Draft:
    return _with_gdn_inputs(_transformers(source, "gdn"))


def _with_gdn_inputs(draft: _Draft) -> _Draft:
    """Olmo Hybrid names its projections as FLA does."""
    source, shape = draft.source, draft.shape
    sizes = {"g_proj": shape.values, "a_proj": shape.value_heads, "b_proj": shape.value_heads}
    draft.inputs(*draft.qkv(), *(source.linear(path, size) for path, size in sizes.items()))
    draft.settings["allow_neg_eigval"] = source.get("allow_neg_eigval")
    return draft


def _kimi(source: _Source, lower_bound: str | None = None) -> _Draft:
    draft = _transformers(source, "kda")
    gate = draft.bottleneck("gate_proj", "g_a_proj", "g_b_proj", draft.shape.values)
    decay = draft.bottleneck("decay_proj", "forget_gate.f_a_proj", "forget_gate.f_b_proj", draft.shape.keys)
    draft.inputs(*draft.qkv(), gate, decay, source.linear("b_proj", draft.shape.value_heads))
    draft.settings["lower_bound"] = source.get(lower_bound) if lower_bound else None
    return draft


def _bailing(source: _Source) -> _Draft:
    draft = _transformers(source, "kda")
    sizes = {"g_proj": draft.shape.values, "forget_gate.f_proj": draft.shape.keys, "b_proj": draft.shape.value_heads}
    draft.inputs(*draft.qkv(), *(source.linear(path, size) for path, size in sizes.items()))
    lower_bound = source.get("forget_gate.lower_bound") if source.get("forget_gate.safe_gate") else None
    draft.settings |= {"bottleneck": False, "lower_bound": lower_bound}
    return draft


def _fla(source: _Source, rule: Rule) -> _Draft:
    """What its three layers share: everything but the inputs."""
    if not source.get("use_short_conv"):
        raise source.refusal("it has no short convolution (use_short_conv=False)")
    if rule == "gdn" and not source.get("use_gate"):
        raise source.refusal("it has no output gate (use_gate=False)")
    shape = _Shape(*map(source.get, ("num_heads", "num_v_heads", "head_k_dim", "head_v_dim")))
    draft = _Draft(source, rule, shape)
    channels = {"q_conv1d": shape.keys, "k_conv1d": shape.keys, "v_conv1d": shape.values}
    activations = [source.part(path, "fla", "ShortConvolution").activation for path in channels]
    draft.convolution(channels, source.get("conv_size"), activations)
    source.part("o_norm", "fla", "FusedRMSNormGated")
    draft.output("o_norm", "eps", "o_proj")
    draft.decay()
    draft.settings["allow_neg_eigval"] = source.get("allow_neg_eigval")
    return draft


def _fla_bottlenecks(draft: _Draft, decays: int) -> list[Tensor]:
    for path in ("g_proj", "f_proj"):
        draft.source.part(path, "torch.nn.modules.container", "Sequential")
    gate = draft.bottleneck("gate_proj", "g_proj.0", "g_proj.1", draft.shape.values)
    return [gate, draft.bottleneck("decay_proj", "f_proj.0", "f_proj.1", decays)]


def _fla_gdn(source: _Source) -> _Draft:
    return _with_gdn_inputs(_fla(source, "gdn"))


def _fla_kda(source: _Source) -> _Draft:
    draft = _fla(source, "kda")
    heads = draft.shape.value_heads
    draft.inputs(*draft.qkv(), *_fla_bottlenecks(draft, heads * draft.shape.key_dim), source.linear("b_proj", heads))
    draft.settings["lower_bound"] = source.get("lower_bound")
    return draft


def _fla_gdn2(source: _Source) -> _Draft:
    draft = _fla(source, "gdn2")
    shape = draft.shape

    def per_value_head(rows: Tensor) -> Tensor:
        """FLA has a decay and an erase gate for each key head."""
        by_head = rows.unflatten(0, (shape.key_heads, -1))
        return by_head.repeat_interleave(shape.value_heads // shape.key_heads, dim=0).flatten(0, 1)

    erase, write = per_value_head(source.linear("b_proj", shape.keys)), source.linear("w_proj", shape.values)
    draft.inputs(*draft.qkv(), *_fla_bottlenecks(draft, shape.keys), erase, write)
    for name in ("decay_proj.weight", "A_log", "dt_bias"):
        draft.weights[name] = per_value_head(draft.weights[name])
    return draft


_READERS: dict[str, dict[str, Callable[[_Source], _Draft]]] = {
    "transformers": {
        "Qwen3NextGatedDeltaNet": _qwen3_next,
        "Qwen3_5GatedDeltaNet": _qwen3_5,
        "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
        "Qwen4ExpTextGatedDeltaNet": _qwen3_5,
        "Qwen4TextGatedDeltaNet": _qwen3_5,
        "Qwen4MoeTextGatedDeltaNet": _qwen3_5,
        "LaraMiniGatedDeltaNet": _qwen3_5,
        "OlmoHybridGatedDeltaNet": _olmo,
        "KimiLinearDeltaAttention": _kimi,
        "Glm5NextTextLinearAttention": partial(_kimi, lower_bound="forget_gate.safe_gate_lower_bound"),
        "BailingHybridDeltaAttention": _bailing,
    },
    "fla": {"GatedDeltaNet": _fla_gdn, "KimiDeltaAttention": _fla_kda, "GatedDeltaNet2": _fla_gdn2},
}


def read_layer(module: nn.Module) -> Loaded:
    """Raises an error that names whatever a `GatedDeltaLayer` could not reproduce."""
    kind = type(module)
    library = kind.__module__.partition(".")[0]
    if (read := _READERS.get(library, {}).get(kind.__name__)) is None:
        known = "; ".join(f"{', '.join(readers)} from {name}" for name, readers in _READERS.items())
        raise TypeError(f"cannot load a {_name(kind)}. The known classes, without their subclasses, are {known}")
    _warn_of_unknown_release(library)
    draft = read(source := _Source(module))
    source.check_all_was_read()
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in draft.weights.items()}
    return Loaded(draft.settings, copies)


def _warn_of_unknown_release(library: str) -> None:
    version, (oldest, newest) = getattr(sys.modules.get(library), "__version__", "unknown"), _RELEASES[library]
    if not _release(oldest) <= _release(version) <= _release(newest):
        known = oldest if oldest == newest else f"{oldest} to {newest}"
        warnings.warn(
            f"flashdelta knows the layers of {library} {known}, and this is {version}: compare the two layers' outputs",
            stacklevel=4,
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2] if number.isdigit()]


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
