"""Seeded inputs. A case is a dict of the keyword arguments that `prefill`, `decode` and `reference` share."""

import dataclasses
import itertools
import math

import torch

import flashdelta as fd

RULES = ("gdn", "kda", "gdn2")
TOKEN_INPUTS = ("q", "k", "v", "g", "beta", "w")

# The `Gates` arguments of each form. True stands for a random parameter tensor.
GATE_FORMS = {
    "activated": None,
    "softplus": {"A_log": True, "dt_bias": True},
    "softplus_no_bias": {"A_log": True, "raw_beta": False},
    "bounded": {"A_log": True, "dt_bias": True, "lower_bound": -5.0},
    "bounded_no_bias": {"A_log": True, "lower_bound": -5.0, "allow_neg_eigval": True},
    "bounded_no_rate": {"dt_bias": True, "lower_bound": -20.0},
    "negative_eigenvalues": {"allow_neg_eigval": True},
}


def make_case(
    rule="gdn",
    *,
    shape=None,
    lengths=None,
    cu_seqlens=None,
    heads=(1, 2),
    dims=(32, 64),
    dtype=torch.bfloat16,
    gates="activated",
    gate_dtype=torch.float32,
    state="pool",
    state_dtype=torch.float32,
    layout="vk",
    pool_slots=None,
    null_zero=False,
    device="cpu",
    seed=0,
    **arguments,
):
    """Random inputs whose state remembers about forty tokens.

    Give `shape` (q's token axes) for a batch, `lengths` for packed rows, or `shape` and `cu_seqlens` for any offsets.
    `state` is "pool", "tensor" or None. A pool has NaN between its slots, and rows take them in reverse order.
    Other `arguments` go to the call, with lists as tensors.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*size):
        return torch.randn(size, generator=generator, device=device)

    def uniform(*size):
        return torch.rand(size, generator=generator, device=device)

    if lengths is not None:
        shape, cu_seqlens = shape or (sum(lengths),), offsets(lengths)
    rows = shape[0] if cu_seqlens is None else len(cu_seqlens) - 1
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims
    q, k = (normal(*shape, key_heads, key_dim) for _ in "qk")
    if not arguments.get("l2norm", True):
        q, k = (0.9 * torch.nn.functional.normalize(t, dim=-1) for t in (q, k))
    case = {"q": q.to(dtype), "k": k.to(dtype), "v": normal(*shape, value_heads, value_dim).to(dtype)}

    form = dict(GATE_FORMS[gates] or {"raw_beta": False})
    decays = (value_heads,) if rule == "gdn" else (value_heads, key_dim)
    raw_g = "A_log" in form or "lower_bound" in form
    strength = normal if form.get("raw_beta", True) else uniform
    case["g"] = (2 * normal(*shape, *decays) - 5 if raw_g else -0.05 * uniform(*shape, *decays)).to(gate_dtype)
    case["beta"] = strength(*shape, *(decays if rule == "gdn2" else decays[:1])).to(gate_dtype)
    if rule == "gdn2":
        case["w"] = strength(*shape, value_heads, value_dim).to(gate_dtype)
    if "A_log" in form:
        form["A_log"] = 0.3 * normal(value_heads)
    if "dt_bias" in form:
        form["dt_bias"] = normal(*decays).to(gate_dtype)
    if gates != "activated":
        case["gates"] = fd.Gates(**form)

    matrix = (value_dim, key_dim) if layout == "vk" else (key_dim, value_dim)
    if state == "pool":
        slots = pool_slots or rows + 2
        tensor = padded_slots((0.25 * normal(slots, value_heads, *matrix)).to(state_dtype))
        case["state"] = fd.StatePool(tensor, layout=layout, null_zero=null_zero)
        arguments.setdefault("slots", list(range(rows, 0, -1)))
    else:
        case["state"] = (0.25 * normal(rows, value_heads, *matrix)).to(state_dtype) if state else None
        case["layout"] = layout
    for name, value in {"cu_seqlens": cu_seqlens, **arguments}.items():
        if isinstance(value, list):
            value = torch.tensor(value, dtype=torch.bool if name == "has_state" else torch.int32, device=device)
        if value is not None:
            case[name] = value
    return case


def offsets(lengths):
    return list(itertools.accumulate(lengths, initial=0))


def token_inputs(case):
    return {name: case[name] for name in TOKEN_INPUTS if name in case}


def take_tokens(case, *index):
    """The case with its per-token inputs indexed. It shares the original's state."""
    return case | {name: tensor[index] for name, tensor in token_inputs(case).items()}


def with_pool(case, tensor):
    return case | {"state": dataclasses.replace(case["state"], tensor=tensor)}


def fork(case):
    """The case with a pool of its own."""
    return with_pool(case, padded_slots(case["state"].tensor))


def set_basis(vectors, channel, value=1.0):
    vectors.zero_()[..., channel] = value


def padded_slots(states, padding=64):
    """A copy of `states` with `padding` NaNs before each slot."""
    pages = states.new_full((len(states), padding + math.prod(states.shape[1:])), math.nan)
    return pages[:, padding:].view(states.shape).copy_(states)


def surrounded(tensor, margin):
    """A copy of `tensor` with `margin` NaNs on both sides of its last axis, and NaNs around its first."""
    buffer = tensor.new_full((len(tensor) + 2, *tensor.shape[1:-1], tensor.shape[-1] + 2 * margin), math.nan)
    return buffer[1:-1, ..., margin:-margin].copy_(tensor)
