"""Kimi-K3's KDA layer. It has a module of its own because importing it loads that whole model."""

from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

from .kda import KDATakeover


class FlashDeltaAttention(KDATakeover, KimiK3DeltaAttention):
    pass
