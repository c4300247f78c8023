"""Checks of other cards' Triton tile settings, compiled for this card. They test the tiling, not those compilers."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from ...backends.device import Device
from ...backends.triton.tiling.rule import EVERY_EXTRAS, chain_setting, chunk_length, ruled_setting
from ...backends.triton.tiling.setting import KERNELS, Setting, Use, allowed_settings
from ...backends.triton.tiling.table import forcing, setting_in_force
from ...runtime.plans import planning_afresh
from ...spec.fusions import Fusions
from ...spec.problem import RULES, Phase
from .cases import LAYER, Case, slot_table
from .check import Check, NotApplicable
from .kernel import Backend, Kernel
from .suite import check_repeats, long_case, usual_case

# The settings of the kernels that one call launches.
_Settings = tuple[tuple[Use, Setting], ...]
# A head size and the activations' dtype, for each class of them that has settings of its own.
_PREFILL_SHAPES = ((256, "bfloat16"), (128, "float32"), (128, "bfloat16"), (64, "bfloat16"))
_STEP_SIZES = (256, 128)
_WORKS = [2**power for power in range(17)]
_REPEATS = 5


def card_checks(archs: Iterable[str], device: str) -> Iterator[Check]:
    """One check for each call and setting. Cards that would compile the same kernels share it."""
    sharing: dict[tuple[Any, ...], list[str]] = {}
    for uses, arch in itertools.product(_calls(), archs):
        card, first = Device.named(arch), uses[0]
        rest = (chunk_length(first, card), chain_setting(first.key_dim, card), card.is_amd) if first.is_prefill else ()
        in_force = (tuple((use, setting_in_force(use, work, card)) for use in uses) for work in _WORKS)
        # What a tree, a journal or the lack of a convolution would be given, on the usual call.
        loads = itertools.product(_WORKS, EVERY_EXTRAS)
        ruled = (tuple((use, ruled_setting(use, work, card, extras)) for use in uses) for work, extras in loads)
        for settings in dict.fromkeys((*in_force, *ruled)):
            sharing.setdefault((settings, *rest), []).append(arch)
    for (settings, *_), cards in sharing.items():
        use = settings[0][0]
        call = "prefill" if use.is_prefill else use.kernel
        tiles = " ".join(str(setting) for _, setting in settings)
        name = f"{use.rule}/{call}/d{use.key_dim}/{use.dtype}/{use.layout} {tiles} ({' '.join(cards)})"
        yield Check(name, name, Backend("triton", device), partial(_check_settings, cards[0], settings))


def _calls() -> Iterator[tuple[Use, ...]]:
    for (size, dtype), rule in itertools.product(_PREFILL_SHAPES, RULES):
        yield Use(rule, "prepare", size, size, dtype), Use(rule, "scan", size, size, dtype)
    for size, rule, kernel in itertools.product(_STEP_SIZES, RULES, KERNELS):
        if not (use := Use(rule, kernel, size, size)).is_prefill:
            yield from ((use,), (use._replace(layout="kv"),))


def _check_settings(arch: str, settings: _Settings, kernel: Kernel) -> None:
    here, card = Device.of(kernel.backend.device), Device.named(arch)
    if here.is_amd and not card.is_amd and settings[0][0].is_prefill:
        raise NotApplicable("NVIDIA's prefill needs tf32 products")
    if any(setting not in allowed_settings(use, here) for use, setting in settings):
        raise NotApplicable(f"the setting is one that {here.arch} must not be given")
    phase, case = _case(settings[0][0])
    try:
        with _standing_in(dataclasses.replace(card, interpreted=here.interpreted), settings):
            check_repeats(kernel.switch(phase), case, _REPEATS)
    except Exception as error:
        if type(error).__name__ == "OutOfResources":  # Triton's, which this module must not need to import
            raise NotApplicable(f"it does not fit this card: {error}") from None
        raise


@contextlib.contextmanager
def _standing_in(card: Device, settings: _Settings) -> Iterator[None]:
    """Calls plan for that card, and take these settings however small they are."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Device, "of", return_value=card))
        stack.enter_context(planning_afresh())
        for use, setting in settings:
            stack.enter_context(forcing(use, setting))
        yield


def _case(use: Use) -> tuple[Phase, Case]:
    options = {"dims": (use.key_dim, use.value_dim), "dtype": getattr(torch, use.dtype), "layout": use.layout}
    if use.is_prefill:
        return "prefill", long_case(use.rule, **options)
    options |= LAYER | {"fusions": Fusions(conv=True, norm=True)} if use.kernel.startswith("layer") else {}
    if use.kernel.endswith("decode"):
        return "decode", usual_case(use.rule, shape=(3,), slots=[3, -1, 1], **options)
    table = {"slots": slot_table(2, 4), "accepted": [3, 1], "pool_slots": 10}
    return "verify", usual_case(use.rule, lengths=[4, 2], **table, **options)
