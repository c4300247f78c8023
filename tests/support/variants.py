"""Calls that between them reach every compile-time option of the kernels, with every other."""

import dataclasses
import itertools

import numpy
import pytest
import torch
from cases import (
    LAYER,
    RULES,
    indices,
    make_case,
    map_tokens,
    pool_of,
    short_id,
    slot_table,
    with_checkpoints,
    with_records,
    with_side_buffer,
)

import flashdelta as fd
from flashdelta.tools.checking.kernel import Backend, Kernel, replay_slack

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GATES = ("activated", "softplus", "softplus_no_bias", "bounded")
FUSED = fd.Fusions(conv=True, norm=True, snapshots=True)
UNFUSED = fd.Fusions(conv=False, norm=False, snapshots=False)
FORMS = ("decode", "table", "rolling", "side", "deferred", "replay", "commit", "pages", "tuples")
SPLIT = 4096  # tokens enough to cut a row of two heads across any card


def prefill(*, tokens=100, rows=1, checkpoint_every=0, **options):
    case = make_case(lengths=[tokens] * rows, pool_slots=2 * rows + 1, **{"dims": (128, 128)} | options)
    spare_slots = [[rows + 1 + row] for row in range(rows)]
    return "prefill", with_checkpoints(case, spare_slots, every=checkpoint_every) if checkpoint_every else case


def mixed(*, form="rolling", **options):
    """A prefill with drafts, a one-token row and a prompt."""
    routing = {"journal": 4} if form == "replay" else {"slots": slot_table(3, 4)}
    if form == "rolling":
        routing |= {"conv": 4, "entries": 6, "rolling": True}
    options = {"dims": (128, 128), "pool_slots": 13, "accepted": [1, 2, 1]} | options | routing
    return "prefill", make_case(lengths=[3, 1, 40], is_draft=[True, False, False], **options)


def many_rows(**options):
    """A packed decode whose rows get claims."""
    return "decode", make_case(lengths=[1, 0, 2] + [0] * 297, slots=[0, 1, 2] + [-1] * 297, pool_slots=3, **options)


def step(*, form="decode", width=4, tree=False, seeded=False, capacity=None, **options):
    options = {"dims": (128, 128), "pool_slots": 2 * width + 1, "fusions": FUSED} | options
    if form in ("deferred", "replay", "commit"):
        options["journal"] = capacity or width
    if form in ("pages", "tuples"):
        return "verify", _over_records(form, width, tree, seeded, options)
    if form in ("decode", "deferred"):
        return "decode", _seeded(make_case(shape=(2,), **options), seeded)
    if form in ("table", "rolling"):
        options["slots"] = slot_table(2, width)
    if form == "rolling":
        options.update(conv=4, entries=2 + width, rolling=True)
    if form != "side":
        options["accepted"] = [1, 2]
    if tree and form != "rolling":
        options["parents"] = [[-1] + [0] * (width - 1)] * 2
    case = _seeded(make_case(lengths=[width, 2], **options), seeded)
    if form == "commit":
        return "commit", {"journal": case["state"], "slots": case["slots"], "accepted": case["accepted"]}
    return "verify", with_side_buffer(case, 2, width) if form == "side" else case


def give_a_past(case):
    """Leave the journal of a `step` nearly full, wrapped round its end, and with drafts if the case accepts some.

    Returns whether the case has such a journal.
    """
    if not isinstance(journal := case["state"], fd.Journal) or "is_draft" in case:
        return False

    def run(phase, length):
        earlier = map_tokens(case, lambda tensor: tensor[torch.arange(2 * length) % len(tensor)])
        earlier = {name: value for name, value in earlier.items() if name not in ("flush", "has_state", "parents")}
        kernel = Kernel(Backend("torch", case["q"].device.type), phase)
        tolerance = kernel.tolerance(case) + 2 * replay_slack(case)
        kernel.check(earlier | {"cu_seqlens": indices(case, [0, length, 2 * length])}, tolerance=tolerance)

    run("decode", journal.capacity - 3)
    if "accepted" in case:
        run("verify", 2)
    journal.rotate(-1)
    return True


def _over_records(form, width, tree, seeded, options):
    """A verify over the caller's records, which are laid out and used as in vLLM, or else as in SGLang."""
    if form == "tuples":
        parents = [[-1] + [0] * (width - 1)] * 2 if tree else None
        return with_records(
            make_case(lengths=[width, 2], parents=parents, **options), width, rows=[1, 0], shares_keys=False
        )
    if options.get("conv"):
        options |= {"entries": options["conv"] - 2 + width, "rolling": True, "accepted": [1, 2]}
    case = _seeded(make_case(lengths=[width, 2], **options), seeded)
    kind = {"dtype": case["state"].tensor.dtype, "cumulative": options.get("rule", "gdn") == "gdn"}
    return with_records(case, 17 + width, capacity=16, counts=[14, 5], starts=[9, 2], **kind)


def _seeded(case, seeded):
    """With stochastic rounding, if it is wanted and the pool has 16 bits."""
    state, pool = case["state"], pool_of(case["state"])
    if not seeded or pool.tensor.dtype == FP32:
        return case
    pool = dataclasses.replace(pool, rounding_seed=torch.tensor(1, device=pool.tensor.device))
    is_journal = isinstance(state, fd.Journal)
    return case | {"state": type(state)(pool, rule=state.rule, capacity=state.capacity) if is_journal else pool}


def pairwise(**axes):
    """A few combinations in which every two axes meet in every pair of their values."""
    sizes = [len(values) for values in axes.values()]
    missing = {
        pair: numpy.ones([size if axis in pair else 1 for axis, size in enumerate(sizes)], int)
        for pair in itertools.combinations(range(len(sizes)), 2)
    }
    while (gains := sum(missing.values())).any():
        best = numpy.unravel_index(gains.argmax(), sizes)
        for pair, grid in missing.items():
            grid[tuple(index if axis in pair else 0 for axis, index in enumerate(best))] = 0
        yield {name: values[index] for (name, values), index in zip(axes.items(), best, strict=True)}


def product(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _usual_calls():
    for rule in RULES:
        raw = {"rule": rule, "gates": "bounded" if rule == "kda" else "softplus", "gate_dtype": BF16}
        yield f"{rule} prefill", (prefill, raw | {"tokens": SPLIT})
        yield f"{rule} decode", (step, raw)
        yield f"{rule} layer-verify", (step, LAYER | raw | {"form": "rolling"})
    yield "gdn mixed", (mixed, LAYER)
    unfused = LAYER | {"form": "table", "fusions": UNFUSED, "state_dtype": BF16, "seeded": True}
    yield "gdn unfused verify", (step, unfused)


USUAL_CALLS = dict(_usual_calls())
CUDA_PREFILLS = list(
    pairwise(
        rule=RULES,
        gates=GATES,
        dtype=(BF16, FP16),
        gate_dtype=(BF16, FP32),
        state_dtype=(FP32, BF16, FP16),
        layout=("vk", "kv"),
        checkpoint_every=(0, 16, 64),
        conv=(0, 2, 3, 4),
        norm=(None, "silu", "sigmoid"),
    )
)
CUDA_STEPS = list(
    pairwise(
        form=FORMS,
        rule=RULES,
        gates=("activated", "softplus", "bounded"),
        dtype=(BF16, FP16, FP32),
        state_dtype=(FP32, BF16, FP16),
        conv=(0, 2, 3, 4),
        norm=(None, "silu", "sigmoid"),
        width=(4, 11),
        heads=((1, 1), (1, 3), (1, 8), (36, 72)),  # they set the blocks that share a head
    )
)
CUDA_STEPS += pairwise(
    form=("table", "side", "replay", "tuples"),
    tree=(True,),
    width=(4, 11),
    rule=RULES,
    state_dtype=(FP32, BF16),
    conv=(0, 4),
    norm=(None, "silu"),
    heads=((1, 1), (1, 8), (36, 72)),
)
CUDA_STEPS += pairwise(  # windows whose entries are innermost, as SGLang's are for GDN
    form=("table", "side", "tuples"),
    channels_last=(False,),
    tree=(False, True),
    width=(4, 11),
    conv=(3, 4),
    dims=((128, 128), (96, 96)),
    norm=(None, "silu"),
    heads=((1, 1), (1, 8), (36, 72)),
)
CUDA_STEPS += pairwise(  # more records than a tile holds
    form=("deferred", "replay", "commit"), capacity=(32,), rule=RULES, state_dtype=(FP32, FP16), conv=(0, 4)
)


# The CUDA kernels at other head sizes, and the step in the other layout and with groups too large for a cluster.
_PARTS = {"conv": (0, 4), "norm": (None, "silu")}
SHAPED_PREFILLS = list(
    pairwise(
        dims=((64, 64), (96, 192), (96, 96), (64, 256), (128, 64)),
        rule=RULES,
        gates=("activated", "softplus"),
        state_dtype=(FP32, BF16),
        layout=("vk", "kv"),
        checkpoint_every=(0, 16),
        **_PARTS,
    )
)
_STEP_SHAPES = {
    "dims": ((128, 128), (64, 64), (96, 192), (128, 96), (192, 128), (64, 256), (256, 256)),
    "layout": ("vk", "kv"),
    "rule": RULES,
    "state_dtype": (FP32, BF16),
    "heads": ((1, 1), (2, 6), (1, 9)),
    **_PARTS,
}
SHAPED_STEPS = [
    *pairwise(**_STEP_SHAPES, form=FORMS, width=(4, 11), gates=("softplus",)),
    *pairwise(**_STEP_SHAPES | {"dims": ((96, 192), (256, 256))}, form=("table", "replay"), tree=(True,), width=(11,)),
    *pairwise(dims=((256, 256),), dtype=(FP32,), rule=("gdn2",), form=("rolling", "replay"), norm=("silu",), conv=(4,)),
    *pairwise(dims=((192, 192),), capacity=(32,), rule=RULES, form=("deferred", "replay"), state_dtype=(FP16,)),
]


def every_triton_call():
    """Every combination of what chooses tiles, and every pair of the other options.

    The pairs come twice: at head size 128 with bf16, where no kernel may spill, and at other sizes and dtypes.
    """
    sizes, layouts = ((64, 64), (128, 128), (256, 256)), ("vk", "kv")
    shared = {
        "rule": RULES,
        "gates": ("activated", "softplus", "bounded"),
        "gate_dtype": (BF16, FP32),
        "layout": layouts,
    }
    shared |= {"state_dtype": (FP32, BF16), "conv": (0, 4), "norm": (None, "silu")}
    unusual = {"dims": ((8, 8), (96, 192), (256, 32), (32, 256), (256, 256)), "dtype": (BF16, FP16, FP32)}
    prefills = [
        *pairwise(**shared, checkpoint_every=(0, 7, 16, 64), batch_invariant=(False, True)),
        *product(rule=RULES, dims=sizes, dtype=(BF16, FP32), checkpoint_every=(0, 64)),
        *pairwise(**shared, **unusual, allow_tf32=(False, True)),
    ]
    steps = [
        *pairwise(**shared, form=FORMS, tree=(False, True), seeded=(False, True)),
        *product(rule=RULES, dims=sizes[1:], layout=layouts, form=("decode", "table"), norm=(None, "silu")),
        *pairwise(**shared, **unusual, form=FORMS),
    ]
    return [(prefill, options) for options in prefills] + [(step, options) for options in steps]


def variants(make, listed):
    names = ("-".join(f"{name}={short_id(value)}" for name, value in options.items()) for options in listed)
    return [
        pytest.param(make, options, id=f"{make.__name__}:{name}") for options, name in zip(listed, names, strict=True)
    ]
