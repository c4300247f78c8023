"""Every setting that the rule or a shipped table gives this card's Triton kernels: right, and the same on 30 runs.

Compilers' races need a few hundred blocks to show, so each setting runs on a full card, whatever work it is meant for.
"""

import itertools

import pytest
import torch
from cases import LAYER, RULES, make_case, slot_table
from harness import Backend, Kernel
from variants import FUSED

import flashdelta as fd
from flashdelta.backends.triton.tiling.rule import EVERY_EXTRAS, ruled_setting
from flashdelta.backends.triton.tiling.setting import KERNELS, Use
from flashdelta.backends.triton.tiling.table import forcing, shipped_entries
from flashdelta.tools.checking.suite import check_repeats

pytestmark = [pytest.mark.gpu, pytest.mark.sweep]

CARD = fd.Device.of("cuda") if torch.cuda.is_available() else fd.Device.named("sm_90")
PREFILL_SHAPES = [(64, 64, "bfloat16"), (128, 128, "bfloat16"), (256, 256, "bfloat16"), (128, 128, "float32")]


def shipped_settings():
    uses = [Use(rule, kernel, *shape) for rule in RULES for kernel in KERNELS[:2] for shape in PREFILL_SHAPES]
    steps = itertools.product(RULES, KERNELS[2:], (128, 256), ("vk", "kv"))
    uses += [Use(rule, kernel, size, size, layout=layout) for rule, kernel, size, layout in steps]
    works = [2**power for power in range(17)]
    pairs = {(use, ruled_setting(use, work, CARD, extras)) for use in uses for work in works for extras in EVERY_EXTRAS}
    # The rule's prepare runs with the rule's scan.
    pairs = {(use, setting) for use, setting in pairs if use.kernel != "prepare" or use in shipped_entries(CARD)}
    return sorted(pairs | {(use, s) for use, settings in shipped_entries(CARD).items() for s in settings})


def full_case(use, *, device="cuda", rows=4, tokens=1024, heads=(32, 64)):
    options = {"dims": (use.key_dim, use.value_dim), "dtype": getattr(torch, use.dtype), "layout": use.layout}
    layer = LAYER | {"fusions": FUSED}  # or a batch this small would run the bare step's setting
    options |= {"heads": heads, "device": device} | (layer if use.kernel.startswith("layer") else {"gates": "softplus"})
    if use.is_prefill:
        return "prefill", make_case(use.rule, shape=(rows, tokens), **options)
    rows *= 3  # a layer's step has one block for each key head
    if use.kernel.endswith("decode"):
        return "decode", make_case(use.rule, shape=(rows,), **options)
    table = {"slots": slot_table(rows, 2), "accepted": [2] * rows, "pool_slots": 2 * rows + 1}
    return "verify", make_case(use.rule, lengths=[2] * rows, **table, **options)


@pytest.mark.parametrize(("use", "setting"), shipped_settings(), ids=lambda part: "-".join(map(str, part)))
def test_a_setting_gives_the_same_right_bits_on_every_run(use, setting, monkeypatch, tmp_path):
    monkeypatch.setenv("FLASHDELTA_TILES_DIR", str(tmp_path))
    phase, case = full_case(use)
    with forcing(use, setting):
        check_repeats(Kernel(Backend("triton", "cuda"), phase), case, 30)
