"""What the replacements of vLLM's two KDA layers share."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture

from .core import Tokens
from .takeover import Takeover


class KDATakeover(Takeover):
    _CHECKPOINT_ALIGNMENT = 16

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        alignment = self._checkpoint_alignment
        return replace(
            super().get_kv_cache_spec(vllm_config),
            num_prefill_checkpoint_blocks=int(alignment is not None),
            prefill_checkpoint_alignment=alignment,
        )

    @eager_break_during_capture
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        self._run(Tokens(mixed_qkv, g1[0], beta[0], g2, core_attn_out[0]), self.o_norm, self.gate_lower_bound)
