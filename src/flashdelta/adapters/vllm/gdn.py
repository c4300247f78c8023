"""The overrides of vLLM's GDN layers. Each runs inside one of vLLM's own custom operations."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs

from ..engine import Core, Tokens
from .batch import run_batch
from .core import Parts
from .plugin import SWITCH
from .replay import Replay, run_replay_batch
from .stock_warm_ups import skip_qwen_warm_ups
from .takeover import Takeover

_CHECKPOINT_ALIGNMENT = 64  # as with vLLM's own kernels, so that it picks the same block size
_INVARIANT_CUT = 32  # a prompt that is cut at multiples of this keeps its bits


class _GDNOverrides(Takeover):
    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self._run(Tokens(mixed_qkv, a, b, None, core_attn_out))

    def _refusal(self) -> str | None:
        if self.activation not in ("silu", "swish"):
            return f"its convolution's activation is {self.activation}, not SiLU"
        return super()._refusal()


class OlmoOverrides(_GDNOverrides):
    """Olmo Hybrid's own layer, up to vLLM 0.34. From 0.35 it is Qwen's."""

    def _parts(self) -> Parts:
        return Parts((self.conv1d,), self.o_norm, self.A_log, self.dt_bias, doubles_beta=self.allow_neg_eigval)


class QwenOverrides(_GDNOverrides):
    _serves_replay = True

    @property
    def enable_fused_gdn_spec_decode(self) -> bool:
        """Despite its name, this sends every bf16 batch to the operation that includes the norm.

        Qwen3-Next's projections must be reordered first, which vLLM does only on its way to the other one.
        """
        return not self.gqa_interleaved_layout

    def _forward_core_fused_norm_packed(self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        channels, (b, a) = len(self.conv1d.weight), self.split_ba(ba)
        output_gate = mixed_qkvz[:, channels:].view_as(core_attn_out)
        self._run(Tokens(mixed_qkvz[:, :channels], a, b, output_gate, core_attn_out))

    def _parts(self) -> Parts:
        return Parts((self.conv1d,), self.norm, self.A_log, self.dt_bias, doubles_beta=self._beta_scale() == 2)

    def _beta_scale(self) -> float:
        return getattr(self, "beta_scale", 1.0)  # from vLLM 0.35

    def _refusal(self) -> str | None:
        if self._beta_scale() not in (1, 2):
            return f"it scales beta by {self._beta_scale()}"
        if self._goes_to_aiter():
            return "vLLM sends it to AITER's kernels, which VLLM_ROCM_USE_AITER=0 switches off"
        if envs.VLLM_BATCH_INVARIANT and (reason := self._why_not_invariant()):
            return f"VLLM_BATCH_INVARIANT=1 needs {reason}"
        return super()._refusal()

    def _goes_to_aiter(self) -> bool:
        has_aiter = sys.modules[self.forward_hip.__module__].GDN_AITER_TRITON_AVAILABLE
        return bool(has_aiter) and self._beta_scale() == 1 and not vars(self)["enable_fused_gdn_spec_decode"]

    def _why_not_invariant(self) -> str | None:
        if self.get_state_dtype()[1] != torch.float32:
            return "--mamba-ssm-cache-dtype float32"
        if not hasattr(self, "get_prefill_chunk_alignment") or self.get_prefill_chunk_alignment() % _INVARIANT_CUT:
            return f"a scheduler that cuts prompts at multiples of {_INVARIANT_CUT} tokens"
        return None

    def _start(self) -> None:
        # vLLM caches compiled graphs under a hash of its variables, and taking the norm changes the graph.
        envs.environment_variables[SWITCH] = lambda: True

    def _replace_stock_setup(self) -> None:
        if self.cache_config.enable_prefix_caching:
            self._checkpoint_alignment = _CHECKPOINT_ALIGNMENT
        takes_norm = self.enable_fused_gdn_spec_decode and self.model_config.dtype == torch.bfloat16
        skip_qwen_warm_ups(keep_norm=not takes_norm)

    def _run_batch(self, core: Core, x: Tokens, batch: Any, cache: Sequence[Tensor]) -> None:
        if not self.cache_config.use_replayssm:
            return run_batch(core, x, batch)
        rings, capacity = cache[2:5], self.replayssm_buffer_len
        if self.num_spec:
            return run_replay_batch(core, x, batch, Replay(rings, capacity, cursors=cache[5]))
        is_serving = cache is getattr(self, "kv_cache", None)
        counts = self._replayssm_ring_start if is_serving and self._plans_replayssm_decode else None
        return run_replay_batch(core, x, batch, Replay(rings, capacity, counts=counts))
