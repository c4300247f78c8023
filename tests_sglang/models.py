"""Small stacks of SGLang's linear-attention layers, with its own pools and back ends."""

import contextlib
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace

import pytest
import stand_ins
import torch
from place import DEVICE, ON_CARD
from sglang.srt.configs import mamba_utils
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.layers.attention import attention_registry
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool, MHATokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.qwen3_5 import Qwen3_5GatedDeltaNet
from sglang.srt.runtime_context import get_context, get_model, get_parallel, get_server_args
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

LAYER_IDS = [1, 2]  # layer 0 has full attention, so these are not their places in the pool
MAX_REQUESTS, SLOTS = 6, 13
STOCK = {"gdn": GDNAttnBackend, "kda": KDAAttnBackend}
TREES = [[-1, 0, 0, 1, 2], [-1, 0, 1, 1, 0]]
VERIFIES = {
    "gdn-tuples": ("gdn", {"tuples": True}),
    "gdn-snapshots": ("gdn", {}),
    "kda-snapshots": ("kda", {}),
    "gdn-trees": ("gdn", {"topk": 2}),
    "kda-trees": ("kda", {"topk": 2}),
}

each_rule = pytest.mark.parametrize("rule", STOCK)
each_verify = pytest.mark.parametrize(("rule", "form"), VERIFIES.values(), ids=VERIFIES)


@dataclass
class Model:
    """`settings` are SGLang's server arguments, `pool` goes to its pool, and `config` is the model's own.

    With a `qwen_gate`, the activation of their norm, the layers lie within Qwen3.5's.
    """

    rule: str
    _: KW_ONLY
    # A card runs the kernels that real models get. The CPU's tests are tighter and smaller.
    dtype: torch.dtype = torch.bfloat16 if ON_CARD else torch.float32
    head_dim: int = 128 if ON_CARD else 32
    state_dtype: torch.dtype = torch.float32
    conv_width: int = 4
    activation: str = "silu"
    lower_bound: float | None = None
    drafts: int | None = None
    topk: int = 1
    tuples: bool = False
    track_every: int = 64
    offers_norm: bool = False
    qwen_gate: str | None = None
    settings: dict = field(default_factory=dict)
    pool: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)

    def __post_init__(self):
        self.key_heads, self.heads = (1, 2) if self.rule == "gdn" else (2, 2)
        self.channels = (2 * self.key_heads + self.heads) * self.head_dim
        self.trees = TREES if self.topk > 1 else None  # for two requests of five drafts

    @contextlib.contextmanager
    def runner(self):
        """What SGLang's back ends read of its model runner, within the settings that they read."""
        settings = {
            "cuda_graph_config": CudaGraphConfig(prefill=PhaseConfig(backend=Backend.BREAKABLE, bs=[256])),
            "speculative_eagle_topk": self.topk if self.drafts else None,
            "speculative_num_draft_tokens": self.drafts,
            "mamba_radix_cache_strategy": "extra_buffer",
            "_mamba_cache_chunk_size": self.track_every,
        }
        kernels = LinearAttnBackends(*[LinearAttnKernelBackend.TRITON] * 3)
        with (
            get_context().override_server_args(**settings | self.settings),
            get_model().override(linear_attn_backends=kernels),
            get_parallel().override(tp_group=SimpleNamespace(world_size=1, rank_in_group=0)),
        ):
            requests, keys = self._pools()
            config = SimpleNamespace(**self.config)
            with torch.device(DEVICE):
                layers = torch.nn.ModuleList(map(self._layer, LAYER_IDS))
            runner = SimpleNamespace(
                model=layers,
                model_config=SimpleNamespace(hf_config=config, hf_text_config=config),
                server_args=get_server_args(),
                spec_algorithm=SpeculativeAlgorithm.NONE,
                is_draft_worker=False,
                device=DEVICE,
                dtype=self.dtype,
                page_size=1,
                req_to_token_pool=requests,
                token_to_kv_pool=keys,
                token_to_kv_pool_allocator=SimpleNamespace(
                    hands_out_virtual_ids=False,
                    get_kvcache=lambda: keys,
                    page_size=1,
                    state_id_spaces=dict,
                    request_id_spaces=dict,
                ),
            )
            ModelRunner.init_runner_ids(runner)
            yield runner

    def backend(self, runner, *, stock=False):
        """Built as the engine builds it, which is where the plugin steps in, or else behind the plugin's back."""
        kind = STOCK[self.rule]
        linear = kind(runner) if stock else attention_registry._create_linear_attention_backend(runner, kind)
        backend = HybridLinearAttnBackend(stand_ins.full_attention_backend(), linear, full_attn_layers=[0])
        backend.init_cuda_graph_state(MAX_REQUESTS, MAX_REQUESTS * (self.drafts or 1))
        return backend

    def _pools(self):
        sizes = {"tp_world_size": 1, "num_heads": self.heads, "head_dim": self.head_dim}
        if self.rule == "gdn":
            kind = mamba_utils.Mamba2CacheParams
            shape = mamba_utils.Mamba2StateShape.create(
                **sizes,
                intermediate_size=self.heads * self.head_dim,
                n_groups=self.key_heads,
                state_size=self.head_dim,
                conv_kernel=self.conv_width,
            )
        else:
            kind = mamba_utils.KimiLinearCacheParams
            shape = mamba_utils.KimiLinearStateShape.create(**sizes, conv_kernel_size=self.conv_width)
        dtypes = mamba_utils.Mamba2StateDType(conv=self.dtype, temporal=self.state_dtype)
        place = {"device": DEVICE, "enable_memory_saver": False}
        requests = HybridReqToTokenPool(
            **place,
            **self.pool,
            size=MAX_REQUESTS,
            mamba_size=SLOTS,
            mamba_spec_state_size=MAX_REQUESTS,
            row_width=8,
            cache_params=kind(shape=shape, layers=LAYER_IDS, dtype=dtypes),
            mamba_layer_ids=LAYER_IDS,
            enable_mamba_extra_buffer=True,
            speculative_num_draft_tokens=self.drafts,
            speculative_eagle_topk=self.topk if self.drafts else None,
            enable_linear_lossless_verify=self.tuples,
        )
        keys = MHATokenToKVPool(
            **place, size=8, page_size=1, dtype=self.dtype, head_num=1, head_dim=8, layer_num=3, enable_alt_stream=False
        )
        requests.state.bind_routes(keys.layer_router)
        return requests, keys

    def _layer(self, layer_id):
        """With the shapes and dtypes of Qwen's weights for GDN, and of Kimi's for KDA. Its gates forget slowly."""
        is_kda = self.rule == "kda"
        # Triton's interpreter cannot multiply two bf16 values, as SGLang's convolution would.
        taps_dtype = torch.float32 if is_kda or self.tuples or self.topk > 1 else self.dtype
        layer = RadixLinearAttention(
            layer_id,
            *(self.key_heads, self.key_heads, self.heads),
            *[self.head_dim] * 3,
            conv_weights=torch.randn(self.channels, self.conv_width).mul(0.5).to(taps_dtype),
            bias=torch.randn(self.channels) if is_kda and self.lower_bound is None else None,
            activation=self.activation,
            A_log=torch.nn.Parameter(torch.rand((1, 1, self.heads, 1) if is_kda else self.heads) - 0.5),
            dt_bias=torch.nn.Parameter(torch.randn(self.heads * (self.head_dim if is_kda else 1)) - 6),
            lower_bound=self.lower_bound,
        )
        if self.offers_norm:  # the first five are copies of the weights, laid out for SGLang's own kernel
            layer._k3_fused_decode_args = (*[None] * 5, torch.rand(self.head_dim) + 0.5, 1e-3)
        return self._in_qwens_layer(layer) if self.qwen_gate else layer

    def _in_qwens_layer(self, layer):
        """Its projections only copy: from hidden states that are `qkvz` and then `ba`, and to their first channels."""
        width = self.channels + layer.v_dim
        config = Qwen3_5TextConfig(
            hidden_size=width + 2 * self.heads,
            linear_num_key_heads=self.key_heads,
            linear_num_value_heads=self.heads,
            linear_key_head_dim=self.head_dim,
            linear_value_head_dim=self.head_dim,
            output_gate_type=self.qwen_gate,
            rms_norm_eps=1e-3,
        )
        qwen, copy = Qwen3_5GatedDeltaNet(config, layer.layer_id).to(self.dtype), torch.eye(config.hidden_size)
        qwen.attn = layer
        qwen.in_proj_qkvz.weight.copy_(copy[:width])
        qwen.in_proj_ba.weight.copy_(copy[width:])
        qwen.out_proj.weight.copy_(copy[:, : layer.v_dim])
        qwen.norm.weight.uniform_(0.5, 1.5)
        return qwen
