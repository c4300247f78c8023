"""The overrides of vLLM's KDA layers."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture

from ..engine import Tokens
from .core import Parts
from .stock_warm_ups import skip_kimi_warm_ups
from .takeover import Takeover

_CHECKPOINT_ALIGNMENT = 16


class KimiOverrides(Takeover):
    """Kimi-Linear's layer and Kimi-K3's."""

    @eager_break_during_capture
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        self._run(Tokens(mixed_qkv, g1[0], beta[0], g2, core_attn_out[0]))

    def _parts(self) -> Parts:
        return Parts((self.conv1d,), self.o_norm, self.A_log, self.dt_bias, self.gate_lower_bound)

    def _replace_stock_setup(self) -> None:
        skip_kimi_warm_ups()


class GlmOverrides(Takeover):
    _norm_in_forward = True  # up to vLLM 0.34 nothing asks, and `g2` is not passed

    @eager_break_during_capture
    def _forward(
        self, qkv_proj_states: Tensor, g1: Tensor, beta: Tensor, core_attn_out: Tensor, g2: Tensor | None = None
    ) -> None:
        self._run(Tokens(qkv_proj_states, g1[0], beta[0], g2, core_attn_out[0]))

    def _parts(self) -> Parts:
        convs = (self.conv1d,) if hasattr(self, "conv1d") else (self.q_conv1d, self.k_conv1d, self.v_conv1d)
        return Parts(convs, self.o_norm, self.A_log, self.dt_bias, self.kda_lower_bound)


class CheckpointsInSpec(Takeover):
    """Up to vLLM 0.34 a KDA layer offers checkpoints in its cache's spec, and not with every kernel."""

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        spec = self.stock.get_kv_cache_spec(self, vllm_config)
        if spec.num_prefill_checkpoint_blocks or not self.cache_config.enable_prefix_caching:
            return spec
        return replace(spec, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=_CHECKPOINT_ALIGNMENT)
