"""Kimi-Linear's KDA layer."""

from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention

from .kda import KDATakeover


class FlashDeltaAttention(KDATakeover, KimiGatedDeltaNetAttention):
    pass
