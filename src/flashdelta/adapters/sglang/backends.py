"""SGLang's GDN and KDA back ends, with flashdelta in place of their kernels. The pools and metadata stay SGLang's."""

import functools
from typing import Any, ClassVar

from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from sglang.srt.model_executor.runner_backend_utils.hicache_graph_events import capture_layer_wait
from torch import Tensor

from ...api import decode
from ..engine import Tokens
from .core import CachedCore, core_of
from .drafts import convolve, drafts_of
from .plugin import log
from .prompts import Prompts, eager_prompts, graph_prompts, refresh_positions
from .qwen import run_stock
from .tokens import split_projections, tokens_of, with_offered_norm

# All but the last are for full attention, and SGLang's linear back ends do not read them either.
_KNOWN_KEYWORDS = frozenset({"q", "k", "v", "save_kv_cache", "linear_attn_output"})


class _FlashDelta(MambaAttnBackendBase):
    """The first of a replacement's two bases. `super()` is the second, which runs whatever we do not."""

    is_kda: ClassVar[bool]
    serves_steps: bool

    def core(self, layer: Any) -> CachedCore:
        """Like any read of the pool, this waits for a layer that is still being loaded from the host."""
        return core_of(layer, self.state_layer(layer.layer_id), channels_first=not self.is_kda)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        if forward_batch.logical_forward_mode.is_extend_without_speculative():
            # Between the pieces of a graph, layers get a static batch that lacks the tracked lengths.
            self.forward_metadata.flashdelta_prompts = eager_prompts(self.forward_metadata, forward_batch)

    def init_prefill_graph_metadata(self, forward_batch: Any) -> Any:
        tables = super().init_prefill_graph_metadata(forward_batch)
        self._graph_prompts[id(tables)] = graph_prompts(tables)
        refresh_positions(self._graph_prompts[id(tables)], tables, self.conv_states_shape[-1])
        return tables

    def refresh_prefill_graph_metadata(self, meta: Any, forward_batch: Any) -> None:
        super().refresh_prefill_graph_metadata(meta, forward_batch)
        refresh_positions(self._graph_prompts[id(meta)], meta, self.conv_states_shape[-1])

    @functools.cached_property
    def _graph_prompts(self) -> dict[int, Prompts]:
        """By the `id` of SGLang's tables, which take no attribute and have no hash."""
        return {}

    def forward_extend(self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **kw: Any) -> Any:
        verifies = forward_batch.forward_mode.is_target_verify()
        if (verifies and not self.serves_steps) or self._declines(forward_batch, kw):
            return run_stock(super().forward_extend, layer, forward_batch, mixed_qkv, a, b, **kw)
        x = tokens_of(layer, mixed_qkv, a, b, kw.get("linear_attn_output"), per_channel=self.is_kda)
        if verifies:
            self._verify(self.core(layer), with_offered_norm(layer, x), forward_batch)
        elif self.prefill_graph_metadata is None:
            self.forward_metadata.flashdelta_prompts.run(self.core(layer), x)
        else:
            capture_layer_wait(layer.layer_id)
            self._graph_prompts[id(self.prefill_graph_metadata)].run(self.core(layer), x)
        return x.out[None]

    def _verify(self, core: CachedCore, x: Tokens, batch: Any) -> None:
        drafts = drafts_of(self, batch)
        if drafts.parents is not None:
            x = convolve(core, x, drafts, self.forward_metadata, batch.spec_info.draft_token_num)
        drafts.run(core, x)

    def forward_decode(self, layer: Any, forward_batch: Any, mixed_qkv: Any, a: Tensor, b: Tensor, **kw: Any) -> Any:
        if not self.serves_steps or self._declines(forward_batch, kw):
            return run_stock(super().forward_decode, layer, forward_batch, mixed_qkv, a, b, **kw)
        z = None
        if isinstance(mixed_qkv, tuple):
            mixed_qkv, a, b, z = split_projections(layer, *mixed_qkv)
        x = tokens_of(layer, mixed_qkv, a, b, kw.get("linear_attn_output"), per_channel=self.is_kda)
        core, slots = self.core(layer), self.forward_metadata.mamba_cache_indices
        # A decode that is labelled an extend, for data parallelism, comes without its padding rows' tokens.
        core.run(decode, with_offered_norm(layer, x), slots=slots[: len(x.out)])
        self._track_mamba_state_decode(forward_batch, core.cache.conv[0], core.cache.temporal, slots, layer.layer_id)
        return x.out[None] if z is None else (x.out[None], z)

    def _declines(self, batch: Any, keywords: dict[str, Any]) -> bool:
        if not _KNOWN_KEYWORDS.issuperset(keywords):
            reason = f"the unknown keywords {sorted(keywords.keys() - _KNOWN_KEYWORDS)}"
        elif batch.multi_item_delimiter_indices is not None:
            reason = "multi-item scoring"
        elif batch.forward_mode.is_draft_extend_v2():
            reason = "a draft model's extend"
        elif batch.ragged_verify_layout is not None and self.topk > 1:
            reason = "trees of several sizes"
        else:
            return False
        _warn_once(reason)
        return True


class FlashDeltaGDNBackend(_FlashDelta, GDNAttnBackend):
    is_kda = False

    def extend_on_triton(self) -> None:
        """So SGLang neither compiles nor plans for a prefill kernel that we replace, and may capture ours."""
        self.kernel_dispatcher.extend_kernel = TritonGDNKernel()


class FlashDeltaKDABackend(_FlashDelta, KDAAttnBackend):
    is_kda = True

    def extend_on_triton(self) -> None:
        """As for GDN."""
        self.kernel_dispatcher.extend_kernel = self.kernel_dispatcher.triton_kernel
        self.kernel_dispatcher.prefill_backend = LinearAttnKernelBackend.TRITON


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("flashdelta hands calls with %s to SGLang's own kernels", reason)
