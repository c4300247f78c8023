"""Turns a back end that SGLang has just built into ours, and says in the log what will run."""

from typing import Any

from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

from .backends import FlashDeltaGDNBackend, FlashDeltaKDABackend
from .plugin import log
from .qwen import take_norms
from .refusals import backend_refusal, step_refusal
from .warm_up import warm_up

_REPLACEMENTS = {GDNAttnBackend: FlashDeltaGDNBackend, KDAAttnBackend: FlashDeltaKDABackend}


def take_over(backend: Any, runner: Any) -> None:
    stock = type(backend)
    layers = [module for module in runner.model.modules() if isinstance(module, RadixLinearAttention)]
    if not layers:  # most draft models, and some stages of a pipeline
        log.info("flashdelta finds no layer that uses this %s", stock.__name__)
        return
    refusal = backend_refusal(backend, layers) if stock in _REPLACEMENTS else "it is not SGLang's own for GDN or KDA"
    if refusal:
        log.warning("flashdelta leaves %s alone: %s", stock.__name__, refusal)
        return

    backend.__class__ = _REPLACEMENTS[stock]
    backend.extend_on_triton()
    refusal = step_refusal(backend)
    backend.serves_steps = refusal is None
    if backend.serves_steps:
        take_norms(runner.model)
    warm_up(backend, layers[0], runner.dtype)
    phases = "extend, decode and verify" if backend.serves_steps else "extend"
    log.info("flashdelta runs the %s of %s, in %d layers", phases, stock.__name__, len(layers))
    if refusal:
        log.warning("flashdelta leaves the decode and verify of %s alone: %s", stock.__name__, refusal)
