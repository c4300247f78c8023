"""The GDN layer of Qwen3-Next, Qwen3.5 and their kin.

Both overrides run inside vLLM's own custom operations, so the graph that it compiles and caches does not change.
"""

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from .core import Tokens
from .takeover import Takeover


class FlashDeltaAttention(Takeover, QwenGatedDeltaNetAttention):
    # As with FlashInfer, so that vLLM picks the same block size. Its layer offers checkpoints once it has an alignment.
    _CHECKPOINT_ALIGNMENT = 64

    def _refusal(self) -> str | None:
        if self.activation not in ("silu", "swish"):
            return f"its convolution's activation is {self.activation}, not SiLU"
        return super()._refusal()

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self._run(Tokens(mixed_qkv, a, b, None, core_attn_out), self.norm)

    def _forward_core_fused_norm_packed(self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        channels, (b, a) = len(self.conv1d.weight), self.split_ba(ba)
        output_gate = mixed_qkvz[:, channels:].view_as(core_attn_out)
        self._run(Tokens(mixed_qkvz[:, :channels], a, b, output_gate, core_attn_out), self.norm)
