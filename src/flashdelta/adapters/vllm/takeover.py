"""What the replacements of vLLM's layers share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from ...spec.fusions import MAX_CONV_WIDTH
from ...spec.problem import MAX_DRAFTS, MAX_KEY_DIM, MAX_VALUE_DIM
from .batch import run_batch
from .core import Core, Tokens, core_of
from .plugin import LOGGER
from .warm_up import warm_up

_log = init_logger(LOGGER)


class Takeover(GatedDeltaNetAttention):
    """The first of a replacement's two bases. The second, vLLM's layer, keeps its weights, projections and cache."""

    _CHECKPOINT_ALIGNMENT: ClassVar[int]

    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        stock = type(self).__bases__[-1]
        if refusal := self._refusal():
            _log.warning_once("flashdelta leaves %s alone: %s", stock.__name__, refusal)
            self.__class__ = stock  # so far the layer differs from vLLM's only in its methods
            return
        _log.info_once("flashdelta runs the prefill, decode and speculative decode of %s", stock.__name__)
        self._max_rows: int = vllm_config.scheduler_config.max_num_seqs
        self._warm_tokens = 0
        caches_prefixes = self.cache_config.mamba_cache_mode == "align"
        self._checkpoint_alignment = self._CHECKPOINT_ALIGNMENT if caches_prefixes else None

    def _refusal(self) -> str | None:
        *_, value_dim, key_dim = self.get_state_shape()[1]
        if key_dim > MAX_KEY_DIM or value_dim > MAX_VALUE_DIM:
            return f"its heads are larger than {MAX_KEY_DIM} x {MAX_VALUE_DIM}"
        if not 2 <= self.conv1d.weight.size(-1) <= MAX_CONV_WIDTH:
            return f"its convolution's width is not from 2 to {MAX_CONV_WIDTH}"
        if self.num_spec >= MAX_DRAFTS:
            return f"it speculates on more than {MAX_DRAFTS - 1} tokens"
        return "--use-replayssm keeps records in vLLM's own format" if self.cache_config.use_replayssm else None

    def _run(self, x: Tokens, norm: Any, lower_bound: float | None = None) -> None:
        batches = get_forward_context().attn_metadata
        batch = batches.get(self.prefix) if isinstance(batches, dict) else None
        if batch is not None:
            run_batch(self._core(self.kv_cache, norm, lower_bound), x, batch)
            return
        # Other dummy runs have no metadata either, but the profiling pass is the longest.
        if len(x.out) > self._warm_tokens:
            parts = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
            one_slot = [torch.zeros(1, *shape, dtype=dtype, device=x.out.device) for shape, dtype in parts]
            core, saves = self._core(one_slot, norm, lower_bound), self._checkpoint_alignment is not None
            warm_up(core, x, max_rows=self._max_rows, num_spec=self.num_spec, saves_checkpoints=saves)
            self._warm_tokens = len(x.out)
        x.out.zero_()

    def _core(self, cache: Sequence[Tensor], norm: Any, lower_bound: float | None) -> Core:
        return core_of(self, cache, norm, lower_bound=lower_bound, channels_first=is_conv_state_dim_first())
